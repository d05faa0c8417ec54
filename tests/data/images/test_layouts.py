import json
import os
import tarfile
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import perfnb
from perfnb.data.images import catalog
from tests.support.pictures import (
    RAW,
    epoch,
    numbered,
    numbers,
    write,
    write_files,
    write_parquet,
    write_tar,
)


def read(path, train=False, **options):
    """Each image's class, by its number; and the classes."""
    loader = perfnb.images(path, batch_size=3, image_size=2, train=train, **RAW, **options)
    inputs, labels = epoch(loader)
    found = [(n, loader.classes[label]) for n, label in zip(numbers(inputs), labels, strict=True)]
    assert len(dict(found)) == len(found)
    return dict(found), loader.classes


def folders(root, *names):
    return write_files(root, {name: numbered(n) for n, name in enumerate(names)})


def test_litter_beside_and_among_the_class_folders_shifts_no_label(tmp_path):
    litter = ".ipynb_checkpoints/x.png cat/.ipynb_checkpoints/x.png cat/._a.png __MACOSX/cat/a.png"
    litter += " cover.png cat/Thumbs.db notes/a.txt photos.tar.gz"
    folders(tmp_path, "cat/a.png", "dog/old/b.PNG", "e\u0301lan/c.png", *litter.split())
    (tmp_path / "aaa").mkdir()
    with pytest.warns(UserWarning, match="1 of 4 images .* no label"):
        assert read(tmp_path) == ({0: "cat", 1: "dog", 2: "élan"}, ["cat", "dog", "élan"])


def test_links_are_followed_but_not_in_circles(tmp_path):
    folders(tmp_path, "set/cat/a.png", "elsewhere/b.png", "c.png")
    (tmp_path / "set/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/cat/c.png").symlink_to(tmp_path / "c.png")
    (tmp_path / "set/cat/up").symlink_to(tmp_path)
    (tmp_path / "set/cat/self").symlink_to(".")
    assert read(tmp_path / "set")[0] == {0: "cat", 2: "cat", 1: "dog"}


def test_a_home_path_and_a_name_that_is_not_utf8(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(folders(tmp_path, os.fsdecode(b"set/a/caf\xe9.png"))))
    assert read("~/set")[0] == {0: "a"}


@pytest.mark.parametrize("top", ["", "unpacked/"])
@pytest.mark.parametrize("val", ["val", "Validation", "test"])
def test_train_picks_the_split_and_both_have_one_class_list(tmp_path, top, val):
    names = "train/b/0.png", "train/c/1.png", f"{val}/c/2.png"
    folders(tmp_path, *(top + name for name in names))
    assert read(tmp_path, train=True) == read(tmp_path, split="train")
    assert read(tmp_path, train=True) == ({0: "b", 1: "c"}, ["b", "c"])
    assert read(tmp_path) == read(tmp_path / top / val) == ({2: "c"}, ["b", "c"])


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [("Dog", "dog"), ("sea_lion", "Sea Lion"), ("SeaLion", "sea-lion "), ("É", "e\u0301")],
)
def test_a_class_that_is_spelt_another_way_in_val_is_the_same_class(tmp_path, trained, held_out):
    names = f"train/{trained}/0.png", "train/cat/1.png", f"val/{held_out}/2.png", "val/CAT/3.png"
    classes = sorted([trained, "cat"])
    assert read(folders(tmp_path / "a", *names)) == ({2: trained, 3: "cat"}, classes)
    for split, labels in (("train", (trained, "cat")), ("val", (held_out, "CAT"))):
        write_parquet(tmp_path / f"b/{split}.parquet", [(numbered(n), labels[n]) for n in (0, 1)])
    assert read(tmp_path / "b") == ({0: trained, 1: "cat"}, classes)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/cat train/dog val/cat val/fox", "lacks: 'fox'"),
        ("train/cat train/dog val/n01 val/n02", "lacks: 'n01', 'n02'"),
        ("train/A train/a train/B val/a val/b", "lacks: 'b'"),
        ("train/A train/B val/A val/a", "lacks: 'a'"),
        ("train/1-2 train/x val/12 val/x", "lacks: '12'"),
        ("cat Dog dog", "'Dog' and 'dog', which differ only in case"),
        ("train/cat train/dog", "no validation split"),
    ],
)
def test_classes_and_splits_that_do_not_match_are_named(tmp_path, names, message):
    folders(tmp_path, *(f"{name}/0.png" for name in names.split()))
    with pytest.raises(perfnb.PerfnbError, match=message):
        read(tmp_path)


def test_without_a_training_split_val_is_not_passed_over_for_test(tmp_path):
    assert read(folders(tmp_path, "val/a/0.png", "test/a/1.png"))[0] == {0: "a"}


def test_a_class_may_be_named_train(tmp_path):
    folders(tmp_path, "car/0.png", "train/1.png")
    assert read(tmp_path)[0] == {0: "car", 1: "train"}


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("train/train", "test/test"), ("a_train/a_train", "a_test")],
)
def test_split_folders_with_longer_names_are_no_classes(tmp_path, train, test):
    folders(tmp_path, *(f"{split}/{name}/0.png" for split in (train, test) for name in "ab"))
    assert read(tmp_path, train=True) == ({0: "a", 1: "b"}, ["a", "b"])
    assert read(tmp_path)[0] == {2: "a", 3: "b"}


def test_classes_that_sound_like_splits_are_classes(tmp_path):
    folders(tmp_path, "bullet_train/images/0.png", "test_tube/images/1.png", "x/images/2.png")
    assert read(tmp_path)[0] == {0: "bullet_train", 1: "test_tube", 2: "x"}


@pytest.mark.parametrize(
    "names",
    [
        "train_images/a/0.png train_images/b/1.png test_images/2.png",
        "Final_Training/Images/a/0.png Final_Training/Images/b/1.png Final_Test/Images/2.png",
        "train.X1/a/0.png train.X2/b/1.png val.X/a/2.png val.X/b/3.png",
        "TrainData/a/0.png TrainData/b/1.png TestData/a/2.png",
        "train_val/a/0.png train_val/b/1.png test/a/2.png",
    ],
)
def test_the_training_split_of_published_layouts(tmp_path, names):
    assert read(folders(tmp_path, *names.split()), train=True) == ({0: "a", 1: "b"}, ["a", "b"])


def test_parquet_files_that_are_passed_over_for_folders_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="taken for classes: 00.parquet and 1 more") as caught:
        read(folders(tmp_path, "00/0.png", "01/1.png", "00.parquet", "01.parquet"))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        ("a/abbey/0 b/bakery/shop/1 b/beach/2", ["abbey", "bakery/shop", "beach"]),
        ("train/A/Ant/0 train/B/Bee/1", ["Ant", "Bee"]),
        ("a/a_1/0 a/a_2/1 b/b_1/2", ["a", "a", "b"]),
        ("images/gull/0 images/wren/1 segmentations/gull/0", ["gull", "wren"]),
        ("ill/images/0 well/images/1 ill/Masks/0 well/Masks/1", ["ill", "well"]),
        ("train/imgs/a/0 train/imgs/b/1 train/ground_truth/a/0", ["a", "b"]),
        ("ill/x well/y ill/x_mask well/y_mask_1", ["ill", "well"]),
        ("mask/0 no_mask/0", ["mask", "no_mask"]),
        ("masks/x hats/y", ["masks", "hats"]),
        ("cat_images/0 dog_images/0", ["cat_images", "dog_images"]),
        ("valid/0 invalid/0", ["valid", "invalid"]),
        ("run/clip1/0 run/clip2/0 walk/clip3/0", ["run", "run", "walk"]),
    ],
)
def test_the_folders_that_name_the_classes(tmp_path, names, classes):
    folders(tmp_path, *(f"{name}.png" for name in names.split()))
    assert read(tmp_path, train=True)[0] == dict(enumerate(classes))


def test_the_classes_in_images_beside_a_data_sets_other_folders(tmp_path):
    folders(tmp_path, "images/gull/0.png", "images/wren/1.png", "docs/teaser.png")
    with pytest.warns(UserWarning, match="classes are in images: docs"):
        assert read(tmp_path)[0] == {0: "gull", 1: "wren"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("images/0 masks/0", "'images' in .* does not look like a class"),
        ("train/images/0 valid/images/1", "'images' in"),
        ("JPEGImages/0 SegmentationClass/0", "'JPEGImages' in"),
        ("train_images/0 train_masks/0", "'train_images' in"),
        ("scans/x Labels/x_label", "'Labels' in"),
        ("input/0 target/1", "'input' in"),
        ("cat/0 dog/1 val/cat/2", "'val' in"),
        ("animals/cat/0 animals/dog/1 vehicles/car/2", "could be 'animals' or 'cat'"),
        ("cat/train/0 cat/test/1 dog/train/2 dog/test/3", "could be 'cat' or 'test'"),
        ("birds/1.gull/0 birds/2.wren/1 fish/3.cod/2 pets/4.cat/3", "could be 'birds' or '1.gull'"),
        ("p1/0/x p1/1/x p2/0/x p2/1/x", "could be 'p1' or '0'"),
        ("data/gull/0 data/wren/1 docs/teaser", "could be 'data' or 'gull'"),
    ],
)
def test_a_tree_whose_classes_are_unclear_is_refused(tmp_path, names, message):
    folders(tmp_path, *(f"{name}.png" for name in names.split()))
    with pytest.raises(perfnb.PerfnbError, match=message):
        read(tmp_path, train=True)


def test_class_of_settles_which_folder_is_the_class(tmp_path):
    folders(tmp_path, "animals/cat/0.png", "animals/dog/1.png", "vehicles/car/2.png")
    assert read(tmp_path, class_of=lambda path: path.parts[0])[1] == ["animals", "vehicles"]
    assert read(tmp_path, class_of=lambda path: path.parts[1])[0] == {0: "cat", 1: "dog", 2: "car"}


def test_shards_beside_tables_pictures_and_smaller_splits(tmp_path):
    write_tar(tmp_path / "a/00.tar", {"0.png": numbered(0), "0.cls": b"0"})
    pq.write_table(pa.table({"url": ["x"]}), tmp_path / "a/00.parquet")
    assert read(tmp_path / "a")[0] == {0: "0"}
    folders(tmp_path, "b/assets/0.png", "b/figures/1.png")
    for n, name in enumerate(("train", "train_mini"), 2):
        write_parquet(tmp_path / f"b/data/{name}-00000-of-00001.parquet", [(numbered(n), 0)])
    with pytest.warns(UserWarning, match="train_mini"):
        assert read(tmp_path / "b", train=True)[0] == {2: "0"}


@pytest.mark.parametrize(
    ("others", "warning"),
    [
        ("val/images/2.png test/3.png", "val split .* none of the training classes"),
        ("test/x/2.png test/y/3.png", "test split .* none of the training classes"),
        ("val/2.png", "folder of class folders: val"),
        ("train_val/a/2.png train_val/b/3.png", "class folders: train_val"),
        ("bus/red/2.png car/red/3.png", "class folders: bus and 1 more"),
    ],
)
def test_folders_that_cannot_be_used_are_left_out_with_a_warning(tmp_path, others, warning):
    folders(tmp_path, "train/a/0.png", "train/b/1.png", *others.split())
    with pytest.warns(UserWarning, match=warning):
        assert read(tmp_path, train=True) == ({0: "a", 1: "b"}, ["a", "b"])


def shards(root, *names):
    for n, name in enumerate(names):
        write_tar(root / f"{name}.tar", {"0.png": numbered(n), "0.cls": b"0"})
    return [sorted(read(root, train)[0]) for train in (True, False)]


def test_a_shards_folder_or_else_its_name_gives_its_split(tmp_path):
    names = "train/dev-board", "train/street", "train/test-track", "val/train-station"
    assert shards(tmp_path / "a", *names) == [[0, 1, 2], [3]]
    assert shards(tmp_path / "b", "train/train-0", "train/val-0") == [[0], [1]]
    with pytest.warns(UserWarning, match="its splits: extra-0.tar"):
        assert shards(tmp_path / "c", "train-0", "extra-0", "val-0") == [[0], [2]]


def test_a_hugging_face_repository(tmp_path):
    names = ["zebra", "ant", "unused"]
    for file, labels in {
        "train-00000-of-00002": {0: 0, 1: 1},
        "train-00001-of-00002": {2: 1, 3: -1},
        "validation-00000-of-00001": {4: 0},
        "test-00000-of-00001": {5: -1},
    }.items():
        samples = [(numbered(n), label) for n, label in labels.items()]
        write_parquet(tmp_path / f"data/{file}.parquet", samples, names)
    folders(tmp_path, "assets/banner.png")
    with pytest.warns(UserWarning, match="1 of 4 images .* no label"):
        assert read(tmp_path, train=True) == ({0: "zebra", 1: "ant", 2: "ant"}, names)
        assert read(tmp_path) == ({4: "zebra"}, names)
    with pytest.raises(perfnb.PerfnbError, match="no labelled images"):
        read(tmp_path / "data/test-00000-of-00001.parquet")


def test_parquet_with_other_column_names_bare_bytes_or_text_labels(tmp_path):
    write_parquet(tmp_path / "a.parquet", [(numbered(0), 1)], ["x", "y"], columns=("img", "kind"))
    assert read(tmp_path / "a.parquet")[0] == {0: "y"}
    labels = pa.array(["dog", "cat"]).dictionary_encode()
    table = pa.table({"id": [7, 8], "jpeg": [numbered(0), numbered(1)], "Label": labels})
    pq.write_table(table, tmp_path / "b.parquet")
    assert read(tmp_path / "b.parquet") == ({0: "dog", 1: "cat"}, ["cat", "dog"])


@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
@pytest.mark.parametrize(
    ("suffix", "labels", "classes"),
    [
        ("cls", [b"10", b"2\r\n"], ["10", "2"]),
        ("txt", ["\ufeffé\n".encode(), b"a b"], ["é", "a b"]),
        ("json", [json.dumps({"width": 9, "label": n}).encode() for n in (1, 0)], ["1", "0"]),
        ("json", [b'"dog"', b'{"class": "cat"}'], ["dog", "cat"]),
    ],
)
def test_webdataset_labels(tmp_path, ending, suffix, labels, classes):
    files = {f"./s/0.{suffix}": labels[0], "./s/0.png": numbered(0), "./s/0.mask.png": numbered(9)}
    files |= {"./s/._0.png": b"litter", "1.rgb.JPG": numbered(1), f"1.{suffix}": labels[1]}
    assert read(write_tar(tmp_path / f"0.{ending}", files))[0] == dict(enumerate(classes))


def test_a_class_comes_before_a_caption(tmp_path):
    files = {"0.txt": b"a photo", "0.json": b"{}", "0.png": numbered(0), "0.cls": b"1"}
    assert read(write_tar(tmp_path / "0.tar", files)) == ({0: "1"}, ["0", "1"])


def test_marks_for_no_label_are_no_classes_among_text(tmp_path):
    labels = "cat", "", "-1", None
    write_parquet(tmp_path / "0.parquet", [(numbered(n), text) for n, text in enumerate(labels)])
    files = {f"{n}.png": numbered(n) for n in range(4)} | {"0.cls": b"cat", "1.cls": b"-1"}
    write_tar(tmp_path / "0.tar", files | {"2.json": b'{"label": null}', "2.txt": b"a photo"})
    for name in ("0.parquet", "0.tar"):
        with pytest.warns(UserWarning, match="3 of 4"):
            assert read(tmp_path / name) == ({0: "cat"}, ["cat"])


def test_a_small_validation_split_of_many_classes_is_not_taken_for_captions(tmp_path):
    for name, count in (("train", 3003), ("val", 1001)):
        samples = [(b"", f"c{n % 1001}") for n in range(count)]
        write_parquet(tmp_path / f"{name}.parquet", samples, group=count)
    assert len(perfnb.images(tmp_path, batch_size=1, train=False)) == 1001


def tar_of(root, names):
    """Each file's place in `names` is its image's number, or its label."""
    files = {
        name: numbered(n) if name.endswith(("png", "jpg")) else b"%d" % n
        for n, name in enumerate(names.split())
    }
    return write_tar(root / "0.tar", files)


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("x.cls x.depth.png x.rgb.png", {2: "0"}),
        ("x.input.jpg x.output.cls y.input.jpg y.output.cls", {0: "1", 2: "3"}),
        ("v1.0/x.jpg v1.0/x.class v1.0/y.jpg v1.0/y.CLS", {0: "1", 2: "3"}),
        ("x.output.png x.input.png x.input.txt x.output2.cls", {1: "3"}),
        ("x.jpg x.coarse.cls x.cls", {0: "2"}),
        ("cat.1.jpg cat.1.cls cat.2.jpg cat.2.cls dog.1.jpg dog.1.cls", {0: "1", 2: "3", 4: "5"}),
    ],
)
def test_a_samples_key_ends_at_the_first_dot(tmp_path, names, labels):
    assert read(tar_of(tmp_path, names))[0] == labels


@pytest.mark.parametrize("names", ["x.left.jpg x.right.jpg x.cls", "x.fine.cls x.coarse.cls x.jpg"])
def test_a_sample_with_two_images_or_two_labels_is_refused(tmp_path, names):
    with pytest.raises(perfnb.PerfnbError, match=" and ".join(names.split()[:2])):
        read(tar_of(tmp_path, names))


def with_texts(root, texts):
    files = {f"{n}.txt": text.encode() for n, text in enumerate(texts)}
    return write_tar(root / "0.tar", files | {f"{n}.png": numbered(n) for n in range(len(texts))})


@pytest.mark.parametrize(
    ("texts", "kind"),
    [
        ([f"a photo of thing {n % 4} on a table" for n in range(40)], "captions"),
        ([f"red car number {n // 2}" for n in range(6)], "captions"),
        ([f"第{n}张照片" for n in range(12)], "captions"),
        (["0 0.5 0.5 0.2 0.2", "1 0.5 0.5 0.2 0.2"] * 9, "boxes"),
        (["car 10 20 30 40"] * 9, "boxes"),
        (["cat\ndog", "cat"] * 9, "lists"),
        (["1,7", "2"] * 9, "lists"),
        (["0.25", "0.5"] * 9, "measurements"),
    ],
)
def test_text_that_is_no_class_is_refused(tmp_path, texts, kind):
    with pytest.raises(perfnb.PerfnbError, match=f"look like .*{kind}"):
        read(with_texts(tmp_path, texts))


def test_long_class_names_are_not_taken_for_captions(tmp_path):
    names = ["18-25", "Ford F-450 Super Duty Crew Cab 2012", "bird of paradise", "tench, Tinca"]
    assert read(with_texts(tmp_path, names * 3))[1] == names


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_repeated_keys_and_hard_links_in_a_tar_are_samples(tmp_path, mode):
    files = {"0.png": numbered(0), "1.png": numbered(1), "0.cls": b"0", "1.cls": b"1"}
    write_files(tmp_path, files)
    for ending in (".png", ".cls"):
        os.link(tmp_path / f"1{ending}", tmp_path / f"b{ending}")
    with tarfile.open(tmp_path / "0.tar", mode) as tar:
        for stem, name in (("0", "a"), ("1", "a"), ("b", "b")):
            for ending in (".png", ".cls"):
                tar.add(tmp_path / (stem + ending), name + ending)
        assert tar.getmember("b.png").islnk()
    loader = perfnb.images(tmp_path / "0.tar", batch_size=3, image_size=2, train=False, **RAW)
    inputs, labels = epoch(loader)
    assert (numbers(inputs), labels.tolist()) == ([0, 1, 1], [0, 1, 1])


@pytest.mark.parametrize("layout", ["parquet", "tar", "tar.gz"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_shard_that_is_written_again_does_not_get_the_old_labels(tmp_path, layout, workers):
    samples = [(numbered(n), n) for n in range(4)]
    os.utime(write(tmp_path, layout, samples) / f"part-00000.{layout}", (0, 0))
    loader = perfnb.images(tmp_path, batch_size=4, image_size=2, workers=workers)
    write(tmp_path, layout, samples[::-1])
    with pytest.raises(perfnb.PerfnbError, match="has changed since it was opened"):
        epoch(loader)


def test_shuffled_shards_of_a_few_classes_each_are_mixed_with_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "MIXED_WINDOW", 100)
    for shard in range(4):
        samples = [(numbered(0), 20 * shard + n % 20) for n in range(200)]
        write_parquet(tmp_path / f"{shard}.parquet", samples, group=200)
    _, labels = next(iter(perfnb.images(tmp_path, batch_size=50, image_size=2, seed=0)))
    assert set((labels // 20).tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize("layout", ["parquet", "tar", "tar.gz"])
@pytest.mark.parametrize("per_shard", [50, 200])
def test_shards_sorted_by_class_are_mixed_whatever_the_budget(
    tmp_path, monkeypatch, layout, per_shard
):
    monkeypatch.setattr(catalog, "MIXED_WINDOW", 20)
    write(tmp_path, layout, [(numbered(n), n // 50) for n in range(200)], per_shard)
    loader = perfnb.images(tmp_path, batch_size=40, image_size=2, seed=0, max_bytes=1)
    assert [len(set(labels.tolist())) for _, labels in loader] == [4] * 5


@pytest.mark.parametrize("layout", ["parquet", "tar.gz"])
def test_mixed_shards_stream_through_a_window(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(catalog, "MIXED_WINDOW", 20)
    write(tmp_path, layout, [(numbered(n), n % 4) for n in range(200)], 100)
    loader = perfnb.images(tmp_path, batch_size=5, image_size=2, seed=0, **RAW)
    assert sorted(numbers(epoch(loader)[0])) == list(range(200))
    store, read_so_far = type(loader.catalog.store), []
    stream = store.stream
    monkeypatch.setattr(
        store, "stream", lambda *args: (read_so_far.append(0) or item for item in stream(*args))
    )
    next(loader.encoded(1))
    assert 5 <= len(read_so_far) <= 25


@pytest.mark.parametrize("layout", ["parquet", "tar", "tar.gz"])
def test_a_shard_that_is_cut_short_is_named(tmp_path, layout):
    shard = write(tmp_path, layout, [(numbered(n), 0) for n in range(12)]) / f"part-00000.{layout}"
    whole = shard.read_bytes()
    for length in (0, len(whole) // 2, *[2048, 2100, 2600] * (layout == "tar")):
        shard.write_bytes(whole[:length])
        with pytest.raises(perfnb.PerfnbError, match=f"Cannot read .*{shard.name}"):
            read(tmp_path)


@pytest.mark.parametrize("layout", ["parquet", "tar", "tar.gz"])
def test_a_damaged_image_is_named_with_its_shard(tmp_path, layout):
    write(tmp_path, layout, [(numbered(0), 0), (b"junk", 1)])
    with pytest.raises(perfnb.PerfnbError, match=rf"1\.png.* .*part-00000\.{layout}"):
        read(tmp_path, train=True)


def test_no_room_to_shuffle_is_explained(tmp_path, monkeypatch):
    write(tmp_path, "parquet", [(numbered(n), n) for n in range(4)])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(perfnb.PerfnbError, match="TMPDIR"):
        read(tmp_path, train=True)


def test_paths_that_cannot_be_used_say_why(tmp_path):
    one = [(numbered(0), 0)]
    write_parquet(tmp_path / "sets/a/train-00000-of-00001.parquet", one)
    write_parquet(tmp_path / "sets/b/train-00000-of-00001.parquet", one)
    write_parquet(tmp_path / "lists/0.parquet", one, ["a"])
    write_parquet(tmp_path / "lists/1.parquet", one, ["b"])
    write_parquet(tmp_path / "high.parquet", [(numbered(0), 2**40)])
    write_parquet(
        tmp_path / "captions.parquet", [(b"", f"photo {n}") for n in range(1001)], group=999
    )
    pq.write_table(pa.table({"x": np.zeros(1)}), tmp_path / "table.parquet")
    write_tar(tmp_path / "archive.tar", {"cat/0.png": numbered(0)})
    for name in "ab":
        write_parquet(tmp_path / f"configs/{name}/train/0000.parquet", one)
    folders(tmp_path, "coco/train2017/0.png", "coco/val2017/1.png")
    folders(tmp_path, "flat/0.png", "split/train/0.png", "split/val/1.png")
    for path, message in {
        "absent": "no file or folder",
        "flat": "subfolder for each class",
        "flat/0.png": "is no folder",
        "split": "directly in train and val",
        "sets": "more than one data set",
        "configs": "more than one data set",
        "coco": "directly in train2017 and val2017",
        "lists": "different classes",
        "high.parquet": "number them from 0",
        "captions.parquet": "captions",
        "table.parquet": "columns x",
        "archive.tar": "x.cls beside",
    }.items():
        with pytest.raises(perfnb.PerfnbError, match=message):
            read(tmp_path / path)
