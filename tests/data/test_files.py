import gzip
import struct

import numpy as np
import pytest
import torch

from perfnb import PerfnbError
from perfnb.data import arrays
from perfnb.data.arrays import array_batches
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
        ({"X": PIXELS / 2, "Y": LABELS * 1.0, "notes": np.array([{}])}, PIXELS[:, None] / 2),
        ({"images": COLOUR.transpose(0, 2, 3, 1), "labels": LABELS[:, None]}, COLOUR),
        ({"arr_0": COLOUR, "arr_1": np.eye(3)[LABELS]}, COLOUR),
        (
            {"data": PIXELS[:, 0].astype(">i4"), "target": np.array(["a", "b", "é"])[LABELS]},
            PIXELS[:, 0],
        ),
        ({"x_train": PIXELS, "y_train": LABELS.astype(int) - 1}, PIXELS[:, None]),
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
    (tmp_path / "a.csv").write_text("1,2")
    for path, message in (("a.csv", "not a whole .npz"), ("", "no IDX files"), ("gone", "no file")):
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
    monkeypatch.setattr(arrays, "memory", lambda: Memory(10**9, 10**9))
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
