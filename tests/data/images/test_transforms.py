import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import perfnb
from perfnb.data.images import transforms
from perfnb.data.randomness import random_state
from tests.support.pictures import RAW, epoch, noise, numbered, numbers, write


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    samples = [(noise(n, format="PNG"), n % 2) for n in range(6)]
    return write(tmp_path_factory.mktemp("photos"), "folders", samples)


def by_pillow(root, change):
    images = (change(Image.open(path)) for path in sorted(root.glob("*/*")))
    small = [np.asarray(image.resize((8, 8), Image.Resampling.BILINEAR)) for image in images]
    return torch.tensor(np.stack(small)).permute(0, 3, 1, 2).float()


def test_without_augment_the_images_are_whole_and_still_shuffled(photos):
    expected = by_pillow(photos, lambda image: image)
    options = {"batch_size": 4, "image_size": 8, "augment": False, **RAW}
    stored = epoch(perfnb.images(photos, train=False, **options))[0]
    assert (stored - expected).abs().max() <= 1.01
    shuffled = epoch(perfnb.images(photos, seed=0, **options))[0]
    assert not torch.equal(shuffled, stored)
    assert torch.equal(shuffled.unique(dim=0), stored.unique(dim=0))


@pytest.mark.parametrize(
    "form", [lambda x: x, np.array, lambda x: torch.tensor(np.array(x)).permute(2, 0, 1)]
)
def test_pixels_from_a_transform_are_resized_whole_and_normalised(photos, form):
    options = {"image_size": 8, "mean": 10, "std": 2, "train": False}
    loader = perfnb.images(
        photos, batch_size=4, transform=lambda image: form(ImageOps.flip(image)), **options
    )
    assert torch.equal(epoch(loader)[0], (by_pillow(photos, ImageOps.flip) - 10) / 2)


def draws(image):
    return torch.tensor(
        [image.getpixel((0, 0))[0], random.random(), np.random.rand(), torch.rand(())]
    )


@pytest.mark.parametrize("layout", ["folders", "parquet"])
def test_a_transforms_draws_depend_on_the_seed_and_the_epoch_alone(tmp_path, layout):
    write(tmp_path, layout, [(numbered(n), 0) for n in range(6)])
    before = random_state()
    loader = perfnb.images(tmp_path, batch_size=4, transform=draws, seed=0)
    first, second = epoch(loader)[0], epoch(loader)[0]
    np.testing.assert_equal(random_state()[:2], before[:2])
    assert torch.equal(random_state()[2], before[2])
    assert sorted(first[:, 0].tolist()) == list(range(6))
    assert len(torch.cat([first, second])[:, 1:].unique(dim=0)) == 12
    other = perfnb.images(tmp_path, batch_size=1, transform=draws, seed=0, workers=1)
    assert torch.equal(epoch(other)[0], first)


def test_by_default_a_transform_runs_on_the_callers_thread(tmp_path):
    write(tmp_path, "folders", [(numbered(n), 0) for n in range(3)])
    threads = set()

    def noting(image):
        threads.add(threading.get_ident())
        return image

    loader = perfnb.images(tmp_path, batch_size=2, image_size=2, transform=noting, **RAW)
    assert sorted(numbers(epoch(loader)[0])) == [0, 1, 2]
    assert threads == {threading.get_ident()}


def test_on_a_prefetch_thread_it_leaves_the_loops_generator_alone(photos):
    seeds = []

    def noting(image):
        seeds.append(torch.initial_seed())
        return image

    batches = iter(perfnb.images(photos, batch_size=6, image_size=2, transform=noting))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, batches).result()
    assert seeds[1:] == [torch.initial_seed()] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": lambda image: {"image": image}}, "returned a dict"),
        ({"transform": draws, "mean": 9, "augment": True}, "leave mean and augment out"),
        ({"transform": draws, "image_size": 8}, "leave image_size out"),
        ({"transform": lambda image: torch.ones(1 + image.getpixel((0, 0))[0])}, "one shape"),
    ],
)
def test_a_transform_that_does_not_fit_is_named(photos, options, message):
    with pytest.raises(perfnb.PerfnbError, match=message):
        epoch(perfnb.images(photos, batch_size=2, **options))


def test_an_error_in_a_transform_is_not_skipped_as_a_bad_file(photos):
    with pytest.raises(ValueError, match="invalid literal"):
        perfnb.images(photos, batch_size=2, transform=lambda _: int("x"), skip_errors=True)


def test_a_composed_transform_is_named_by_its_steps():
    compose = type("Compose", (), {"transforms": [ImageOps.flip, random.Random()]})
    assert transforms.name(compose()) == "Compose(flip, Random)"
