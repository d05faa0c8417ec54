import gzip
import struct

import numpy as np
import pytest
import torch

from perfnb import PerfnbError
from perfnb.data.arrays import array_batches
from perfnb.memory import limits
from perfnb.memory.limits import Memory
from tests.support import jobs

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 10, 12), np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 3


def write_idx(folder, packed=False, suffix=""):
    folder.mkdir(exist_ok=True, parents=True)
    for split, count in (("train", 20), ("t10k", 6)):
        for part, array in (("images-idx3", PIXELS[:count]), ("labels-idx1", LABELS[:count])):
            data = (
                struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            )
            (folder / f"{split}-{part}-ubyte{suffix}").write_bytes(
                gzip.compress(data) if packed else data
            )


@pytest.mark.parametrize(
    ("inside", "packed", "suffix"),
    [("", False, ""), ("", True, ".gz"), ("", False, ".gz"), ("raw", True, ".gz")],
)
def test_idx_folders(tmp_path, inside, packed, suffix):
    write_idx(tmp_path / inside, packed, suffix)
    (tmp_path / "._train-images-idx3-ubyte").write_text("left by macOS")
    train, val, classes = array_batches(tmp_path, True, 8, None)
    assert np.array_equal(train.inputs[:, 0], PIXELS) and (len(train), classes) == (3, 3)
    ((x, y),) = val
    expected = (PIXELS[:6, None] - PIXELS.mean()) / PIXELS.std()
    torch.testing.assert_close(x, torch.tensor(expected).float())
    assert y.tolist() == LABELS[:6].tolist()


@pytest.mark.parametrize("packed", [True, False])
def test_a_truncated_idx_file_is_named(tmp_path, packed):
    write_idx(tmp_path, packed)
    file = tmp_path / "train-images-idx3-ubyte"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(PerfnbError, match="train-images-idx3-ubyte"):
        array_batches(tmp_path, True, 8, None)


COLOUR = np.stack([PIXELS, PIXELS // 2, PIXELS // 3], 1)


@pytest.mark.parametrize(
    ("content", "inputs"),
    [
        ({"x": PIXELS, "y": LABELS}, PIXELS[:, None]),
        ({"X": PIXELS / 2, "Y": LABELS * 1.0}, PIXELS[:, None] / 2),
        ({"images": COLOUR.transpose(0, 2, 3, 1), "labels": LABELS[:, None]}, COLOUR),
        ({"arr_0": COLOUR, "arr_1": np.eye(3)[LABELS]}, COLOUR),
        (
            {"data": PIXELS[:, 0].astype(">i4"), "target": np.array(["a", "b", "é"])[LABELS]},
            PIXELS[:, 0],
        ),
        ({"x_train": PIXELS, "y_train": LABELS.astype(int)}, PIXELS[:, None]),
    ],
)
def test_npz_files_as_people_save_them(tmp_path, content, inputs):
    np.savez(tmp_path / "d.npz", **content)
    train, val, classes = array_batches(tmp_path / "d.npz", False, 8, None)
    assert np.array_equal(train.inputs, inputs) and train.labels.tolist() == LABELS.tolist()
    assert (val, classes) == (None, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": PIXELS, "b": LABELS}, "Cannot pair.*a, b"),
        ({"x": PIXELS, "y": LABELS, "x_test": PIXELS}, "Cannot pair"),
        ({"x": PIXELS, "images": PIXELS, "y": LABELS}, "two arrays"),
        ({f"arr_{n}": LABELS if n % 2 else PIXELS for n in range(4)}, "Cannot pair.*arr_3"),
        ({"x": PIXELS, "y": LABELS[:5]}, "20 inputs"),
        ({"x": PIXELS[:0], "y": LABELS[:0]}, "no examples"),
        ({"x": PIXELS * np.nan, "y": LABELS}, "NaN"),
        ({"x": np.array([{}, {}]), "y": LABELS[:2]}, "Cannot read"),
        ({"x": PIXELS, "y": LABELS + 0.5}, "not classes"),
        ({"x": PIXELS[:, 0], "y": LABELS}, "use mlp"),
    ],
)
def test_bad_npz_files_are_explained(tmp_path, content, message):
    np.savez(tmp_path / "d.npz", **content)
    with pytest.raises(PerfnbError, match=message):
        jobs.train("convnet", tmp_path / "d.npz")


def test_other_paths_are_explained(tmp_path):
    for name in ("a.csv", "cut.npz", "one-images-idx3-ubyte"):
        (tmp_path / name).write_text("1,2")
    torch.save(torch.ones(2), tmp_path / "a.pt")  # a zip file, like an .npz
    (tmp_path / "empty").mkdir()
    for path, message in {
        "a.csv": "give an .npz file, a folder of IDX.*For a table.*savez",
        "a.pt": "not a kind of file that is read",
        "cut.npz": "not a whole .npz",
        "one-images-idx3-ubyte": "give its folder",
        "empty": "no IDX files.*For a table",
        "gone": "no file",
    }.items():
        with pytest.raises(PerfnbError, match=message):
            jobs.train("mlp", str(tmp_path / path))


def test_a_validation_file_is_normalised_and_numbered_like_the_training_file(tmp_path):
    np.savez(tmp_path / "a.npz", x=PIXELS, y=np.array(["a", "b", "c"])[LABELS])
    np.savez(tmp_path / "b.npz", x=PIXELS[:2] // 4, y=np.array(["c", "b"]))
    train, val, _ = array_batches(tmp_path / "a.npz", tmp_path / "b.npz", 8, None)
    assert (len(train.labels), val.labels.tolist(), val.mean) == (20, [2, 1], train.mean)


def test_digits_hold_out_a_fixed_fifth_and_shift_only_the_rest():
    train, val, classes = array_batches("digits", True, 2000, None)
    assert (train.inputs.shape, len(val.labels), classes) == ((1438, 1, 32, 32), 359, 10)
    assert not {x.numpy().tobytes() for x in train.inputs} & {
        x.numpy().tobytes() for x in val.inputs
    }
    assert torch.equal(val.inputs, array_batches("digits", True, 2000, None)[1].inputs)
    ((first, labels),), ((second, _),) = train, train
    assert torch.equal(labels.bincount(), train.labels.bincount())
    assert not torch.allclose(first.mean(0), second.mean(0), atol=1e-3)
    assert torch.equal(next(iter(val))[0], next(iter(val))[0])


def test_a_size_that_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "memory", lambda: Memory(10**9, 10**9))
    with pytest.raises(PerfnbError, match="smaller image_size"):
        array_batches("digits", True, 8, 4096)


@pytest.mark.parametrize("labels", [LABELS[:, None] - np.float32(1), LABELS.astype(int) - 1])
def test_labels_reach_the_users_own_loss_as_they_are(tmp_path, labels):
    np.savez(tmp_path / "d.npz", x=PIXELS[:, 0], y=labels)
    seen = []
    model = torch.nn.Linear(12, 1)
    jobs.train(
        model, tmp_path / "d.npz", val=False, loss=lambda out, y: seen.append(y) or out.sum()
    )
    torch.testing.assert_close(seen[0].sort(0).values, torch.tensor(np.sort(labels, 0)))


def test_an_ignored_label_is_not_a_class(tmp_path):
    np.savez(tmp_path / "d.npz", x=PIXELS[:4], y=[0, -100, 2, 1])
    train, _, classes = array_batches(tmp_path / "d.npz", False, 8, None)
    assert (train.labels.tolist(), classes) == ([0, -100, 2, 1], 3)


@pytest.fixture
def load(tmp_path):
    def load(val=False, size=None, **content):
        content.setdefault("x", np.zeros((len(content.get("y", LABELS)), 2)))
        np.savez(tmp_path / "d.npz", **{"y": LABELS, **content})
        return array_batches(tmp_path / "d.npz", val, 10**6, size)

    return load


@pytest.mark.parametrize("shape", [(20, 3), (20, 3, 8, 8)])
@pytest.mark.parametrize(
    ("offset", "scale"),
    [(1.7e9, 1), (1_700_000_000_000_000_000, 1), (np.int32(2e9), 1), (0, 1e60), (0, 1e-60)],
)
def test_values_that_float32_cannot_hold_keep_their_detail(load, shape, offset, scale):
    small = np.random.default_rng(0).integers(-9, 9, shape, np.int32)
    x = offset + (small if type(offset) is np.int32 else small.astype(int)) * scale
    train, val, _ = load(True, x=x, x_val=x[:4] - scale, y_val=LABELS[:4])
    axes = (0, *range(2, len(shape)))
    mean, std = small.mean(axes, keepdims=True), small.std(axes, keepdims=True)
    np.testing.assert_allclose(next(iter(val))[0], (small[:4] - 1 - mean) / std, atol=1e-5)
    np.testing.assert_allclose(train.mean, offset + mean.ravel() * scale, 1e-14, 1e-5 * scale)
    np.testing.assert_allclose(train.std, std.ravel() * scale, 1e-5)


@pytest.mark.parametrize(
    ("stored", "layout", "read"),
    [
        ((40, 8, 8), None, (40, 8, 8)),
        ((8, 8, 40), None, (40, 8, 8)),
        ((6, 9, 3), None, (3, 6, 9)),
        ((1, 6, 9), None, (1, 6, 9)),
        ((4, 4, 3), None, (3, 4, 4)),
        ((8, 8, 8), None, None),
        ((6, 8, 10), None, None),
        ((40, 3, 3), None, None),
        ((6, 8, 10), "NCHW", (6, 8, 10)),
        ((6, 8, 10), "nhwc", (10, 6, 8)),
        ((6, 8, 10), "up", None),
    ],
)
def test_the_channel_axis_is_evident_stated_or_asked_for(load, stored, layout, read):
    content = {"x": np.zeros((20, *stored)), **({"layout": layout} if layout else {})}
    if read:
        assert load(**content)[0].inputs.shape[1:] == read
    else:
        with pytest.raises(PerfnbError, match="layout='NCHW'"):
            load(**content)


@pytest.mark.parametrize(
    "names", ["x_dev y_dev", "X_VALID Y_VALID", "testX testY", "Xte yte", "eval_imgs eval_labels"]
)
def test_usual_names_for_validation_data(load, names):
    held_out = dict(zip(names.split(), (PIXELS[:3], LABELS[:3]), strict=True))
    train, val, _ = load(True, x=PIXELS, **held_out)
    assert (len(train.labels), len(val.labels)) == (20, 3)


def test_what_is_not_read_is_named(load, tmp_path):
    with pytest.warns(UserWarning, match="x_extra, notes"):
        load(x_extra=PIXELS, notes=np.array([{}]))
    write_idx(tmp_path)
    write_idx(tmp_path, True, ".gz")
    for file in list(tmp_path.glob("t10k-*")):
        file.rename(tmp_path / file.name.replace("t10k", "Dev"))
    (tmp_path / "extra-images-idx3-ubyte").touch()
    with pytest.warns(UserWarning, match=": extra-images-idx3-ubyte.$"):
        assert len(array_batches(tmp_path, True, 8, None)[1].labels) == 6


def draw(kind, *parameters):
    return getattr(np.random.default_rng(0), kind)(*parameters).round().astype(int)


@pytest.mark.parametrize(
    "labels",
    [
        draw("normal", 1000, 100, 500) * 1.0,
        draw("normal", 1000, 100, 100_000),
        draw("lognormal", 5, 1, 20_000) * 1000,
        draw("uniform", 5e4, 5e5, 12),
        draw("uniform", 18, 90, 500),
        draw("exponential", 30, 2000),
        draw("normal", 0, 2, 100),
        np.array([1e30, 2e30]),
    ],
)
def test_quantities_are_not_taken_for_classes(load, labels):
    with pytest.raises(PerfnbError, match="for a regression"):
        load(y=labels)


@pytest.mark.parametrize(
    "labels",
    [
        np.arange(3000) // 2,
        draw("integers", 0, 1000, 1000),
        np.repeat(np.arange(500), 500 // np.arange(1, 501)),
        np.arange(200) % 102 + 1.0,
        np.tile([10, 20, 5000], 4),
        np.tile(np.arange(1000, 1010), 4),
        np.tile(draw("integers", 0, 20_000, 100), 3),
    ],
)
def test_many_one_based_and_sparse_classes_keep_their_numbers(load, labels):
    train, _, classes = load(y=labels)
    assert (train.labels.tolist(), classes) == (labels.tolist(), labels.max() + 1)


def test_huge_ids_are_renumbered(load):
    with pytest.warns(UserWarning, match="sorted order"):
        train, _, classes = load(y=[10**12, 7, 7, 10**12])
    assert (train.labels.tolist(), classes) == ([1, 0, 0, 1], 2)


@pytest.mark.parametrize("labels", [[1, -1, 0, -1], ["b", "", "a", "-1"]])
def test_unlabelled_examples_are_left_out(load, labels):
    with pytest.warns(UserWarning, match="2 of 4 examples"):
        train, _, classes = load(x=np.arange(4)[:, None], y=labels)
    assert (train.inputs.tolist(), train.labels.tolist(), classes) == ([[0], [2]], [1, 0], 2)


def test_an_unlabelled_test_split_is_not_validated_on(load):
    with pytest.warns(UserWarning, match="3 of 23"):
        train, val, _ = load(True, x_test=np.zeros((3, 2)), y_test=[-1] * 3)
    assert (len(train.labels), len(val.labels)) == (16, 4)


@pytest.mark.parametrize("labels", [[1, -1, 1], [1.0, -1.0, 1.0], ["1", "-1", "1"]])
def test_plus_and_minus_one_are_two_classes(load, labels):
    train, _, classes = load(y=labels)
    assert (train.labels.tolist(), classes) == ([1, 0, 1], 2)


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, -1], "fewer than two"), ([0, 1, -999], "-999"), (np.uint8([0, 1, 255]), "its sign")],
)
def test_doubtful_marks_for_unlabelled_are_refused(load, labels, message):
    with pytest.raises(PerfnbError, match=message):
        load(y=labels)


@pytest.mark.parametrize(("known", "other"), [([0, 2], 1), (["cat", "dog"], "Dog")])
def test_a_class_that_is_only_in_validation_is_named(load, known, other):
    with pytest.raises(PerfnbError, match=f"the class {other!r}, which"):
        load(True, y=known, x_val=np.zeros((2, 2)), y_val=[known[0], other])
