import json
import time
from copy import copy

import numpy as np
import pytest
import torch
from torch import nn

import perfnb
from perfnb.data.images.codecs import Picture
from perfnb.data.images.image_files import Folder
from perfnb.training import models
from tests.support.pictures import encoded, noise, numbered, write, write_files

QUICK = {"kernels": False, "cache": False, "display": False, "device": "cpu"}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write(
        tmp_path_factory.mktemp("photos"), "folders", [(noise(n), n % 2) for n in range(40)]
    )


def seen_by_train(data, model=None, **options):
    """The run, and the inputs and labels of training and of validation."""
    seen = {True: [], False: []}

    def step(model, batch):
        seen[model.training].append(batch)
        return model(batch[0].mean((2, 3))).sum()

    run = perfnb.train(model or nn.Linear(3, 1), data, step=step, **QUICK | options)
    return run, *([torch.cat(part) for part in zip(*seen[k], strict=True)] for k in (True, False))


def test_a_built_in_model_trains_on_a_path_or_a_loader(photos):
    for data, size in ((photos, 8), (perfnb.images(photos, batch_size=32, image_size=8), None)):
        run = perfnb.train("convnet", data, image_size=size, **QUICK)
        assert run.model[-1].out_features == 2
        assert (run.config["input_shape"], run.config["batch_size"]) == ([3, 8, 8], 32)
        assert run.steps.samples.sum() == (32 if size else 40)
        assert "stages of their own" in run._record.notes["prefetch"]


def test_the_held_out_fifth_is_the_same_for_any_seed_and_is_not_trained_on(tmp_path):
    write(tmp_path, "parquet", [(numbered(n), n % 2) for n in range(20)])

    def reds(inputs):
        return {round(float(x[0, 0, 0]) * 58.395 + 123.675) for x in inputs}

    _, (train, _), (val, _) = seen_by_train(tmp_path, image_size=2, seed=0)
    assert (len(reds(val)), reds(train) | reds(val), len(train)) == (4, set(range(20)), 16)
    assert torch.equal(seen_by_train(tmp_path, image_size=2, seed=1)[2][0], val)
    _, (train, _), val = seen_by_train(tmp_path, image_size=2, val=False)
    assert (len(train), val) == (20, [])


def test_trains_seed_fixes_the_batches_however_they_are_loaded(photos):
    loader = perfnb.images(photos, batch_size=32, image_size=16)
    same = {"image_size": 16, "augment": True, "val": False}
    _, (expected, labels), _ = seen_by_train(photos, seed=3, epochs=2, **same)
    for options in ({}, {"workers": 0}, {"workers": 3}, {"prefetch": 2}):
        assert torch.equal(seen_by_train(loader, seed=3, epochs=2, **options)[1][0], expected)
    assert not torch.equal(seen_by_train(loader, seed=4, epochs=2)[1][0], expected)
    run, (plain, plain_labels), _ = seen_by_train(loader, seed=3, epochs=2, plain=True)
    assert (run.config["loader"], run._record.stages) == ("DataLoader with Pillow", {})
    assert torch.equal(plain_labels, labels)
    assert 0 < (plain - expected).abs().max() < 0.02


def test_validation_images_that_lack_a_class_keep_the_training_labels(tmp_path):
    write_files(tmp_path, {f"{name}/x.png": numbered(0) for name in ("t/a", "t/b", "v/b", "w/z")})
    train, val = tmp_path / "t", tmp_path / "v"
    loaders = [perfnb.images(path, batch_size=2, image_size=224) for path in (train, val)]
    for data, given in ((train, val), (loaders[0], val), (train, loaders[1])):
        assert seen_by_train(data, val=given)[2][1].tolist() == [1]
    for options, message in (
        ({"data": train, "val": tmp_path / "w"}, "lacks: 'z'"),
        ({"data": loaders[0], "val": train}, "images that are trained on"),
        ({"data": train, "val": loaders[0]}, "images that are trained on"),
        ({"data": perfnb.images(train, batch_size=2, augment=False), "augment": True}, "own aug"),
        ({"data": perfnb.images(train, batch_size=2, transform=copy), "val": val}, "a transform"),
        ({"data": train, "val": "digits"}, "holds no images"),
        ({"data": "digits", "val": val}, "two of one kind"),
        ({"data": loaders[0], "batch_size": 3}, "its own batch_size"),
    ):
        with pytest.raises(perfnb.PerfnbError, match=message):
            seen_by_train(**options)


def test_a_path_gives_whole_unflipped_images_unless_augment_is_asked_for(tmp_path):
    pixels = np.zeros((8, 16, 3), np.uint8)
    pixels[:, 0] = 255  # which any crop or flip would move
    write(tmp_path, "folders", [(encoded(pixels), n % 2) for n in range(20)])
    run, (train, _), (val, _) = seen_by_train(tmp_path, image_size=8, seed=0)
    assert (run.config["augment"], run.config["transform"]) == (False, None)
    assert (torch.cat([train, val]) == train[0]).all()
    assert (train[0, :, :, 0] > train[0, :, :, -1] + 1).all()
    run, (cropped, _), _ = seen_by_train(tmp_path, image_size=8, seed=0, augment=True)
    assert run.config["augment"] is True
    assert len(cropped.unique(dim=0)) > 2


def test_val_that_is_datas_own_path_is_held_out(photos):
    _, (train, _), (val, _) = seen_by_train(photos, val=photos, image_size=4)
    assert (len(train), len(val), len(torch.cat([train, val]).unique(dim=0))) == (32, 8, 40)


def test_a_class_only_in_val_matters_only_with_validation(tmp_path):
    write_files(tmp_path, {f"{name}/x.png": numbered(0) for name in ("train/a", "val/a", "val/z")})
    assert len(seen_by_train(tmp_path, val=False, image_size=2)[1][0]) == 1
    with pytest.raises(perfnb.PerfnbError, match="lacks: 'z'"):
        seen_by_train(tmp_path, image_size=2)


def stating(**attributes):
    model = nn.Linear(3, 1)
    vars(model).update(attributes)
    return model


HALVES = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}


@pytest.mark.parametrize(
    "make",
    [
        lambda _: stating(pretrained_cfg=HALVES),
        lambda _: stating(default_cfg={"mean": 127.5, "std": [63.75]}),
        lambda _: nn.Sequential(stating(preprocess_cfg=HALVES), nn.Linear(1, 1)),
        lambda _: stating(**HALVES, input_range=[0, 1]),
        lambda folder: stating(name_or_path=str(folder)),
    ],
)
def test_a_model_that_states_its_mean_and_std_gets_them(tmp_path, make):
    write(tmp_path, "folders", [(numbered(255), n % 2) for n in range(5)])
    processor = {f"image_{name}": value for name, value in HALVES.items()}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    run, (train, _), (val, _) = seen_by_train(tmp_path, make(tmp_path), image_size=2)
    assert (run.config["mean"], run.config["std"]) == ([127.5] * 3, [63.75] * 3)
    assert "mean_and_std_from" in run.config
    assert (
        torch.cat([train, val]).permute(0, 2, 3, 1) - torch.tensor([2, -2, -2])
    ).abs().max() < 1e-5


def test_normalisation_that_is_unclear_or_mismatched_is_not_passed_over(tmp_path):
    write_files(tmp_path, {f"{name}/x.png": numbered(0) for name in ("t/a", "t/b", "v/b")})
    path, model = tmp_path / "t", stating(pretrained_cfg=HALVES)
    val = perfnb.images(tmp_path / "v", batch_size=2, image_size=2)
    with pytest.warns(UserWarning, match=r"mean=\[127.5"):
        assert seen_by_train(val, model)[0].config["mean"][0] == 123.675
    with pytest.warns(UserWarning, match="has no preprocessor_config.json"):
        seen_by_train(path, stating(name_or_path=str(tmp_path)), image_size=2)
    with pytest.raises(perfnb.PerfnbError, match="and val is not"):
        seen_by_train(path, model, val=val)
    two = nn.Sequential(model, stating(pretrained_cfg={"mean": 0, "std": 1}))
    with pytest.raises(perfnb.PerfnbError, match="different means"):
        seen_by_train(path, two)


def test_a_random_transform_trains_to_plains_weights_and_is_recorded(photos):
    def jitter(image):
        return torch.tensor(np.array(image.resize((4, 4)))).permute(2, 0, 1) * torch.rand(()) / 255

    weights = []
    for options in ({}, {"plain": True}, {"workers": 1}):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(48, 2))
        loader = perfnb.images(photos, batch_size=2, transform=jitter)
        run = perfnb.train(model, loader, seed=0, epochs=2, fused=False, **QUICK | options)
        assert (run.config["transform"], run.config["input_shape"]) == ("jitter", [3, 4, 4])
        weights.append(model[2].weight)
    assert all(torch.equal(weights[0], other) for other in weights[1:])


def slowed(monkeypatch, owner, name, seconds):
    inner = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: time.sleep(seconds) or inner(*args))


def test_stages_add_up_over_epochs_and_leave_validation_out(photos, monkeypatch):
    slowed(monkeypatch, Folder, "read", 0.002)
    run, *_ = seen_by_train(photos, image_size=4, epochs=2, workers=3)
    stages, spans = run._record.stages, run._record.spans
    assert {name: row["threads"] for name, row in stages.items()} == {
        "read": 1,
        "decode": 3,
        "crop": 3,
    }
    assert stages["read"]["busy"] >= 64 * 0.002
    crops = [seconds for _, name, _, seconds in spans if name == "crop"]
    assert len(crops) == 80
    assert stages["crop"]["busy"] == pytest.approx(sum(crops[:32] + crops[40:72]), rel=1e-3)


@pytest.mark.parametrize(
    ("slow", "options", "where", "fix"),
    [
        ((Folder, "read"), {"workers": 2}, "perfnb.images: read", "workers=8"),
        ((Picture, "pixels"), {"workers": 1}, "perfnb.images: decode", ""),
        (
            (Picture, "pixels"),
            {"workers": 8, "max_bytes": 1},
            "perfnb.images: memory budget",
            "max_",
        ),
        ((Picture, "pixels"), {"workers": 0}, "perfnb.images", "workers="),
    ],
)
def test_a_profile_names_what_holds_the_loader_up(photos, monkeypatch, slow, options, where, fix):
    loader = perfnb.images(photos, batch_size=4, image_size=4, **options)
    next(iter(loader))
    slowed(monkeypatch, *slow, 0.015)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with perfnb.profile(display=False) as run:
        for inputs, _ in loader:
            model(inputs).sum().backward()
            optimizer.step()
    assert run.steps.samples.tolist() == [4] * 10
    (finding,) = (found for found in run.findings if found.kind == "input")
    assert (finding.where, fix in finding.fix) == (where, True)
    assert ("busy for" in finding.message) == (options["workers"] > 0)


def test_each_trial_of_a_sweep_sees_the_same_images(photos):
    loader = perfnb.images(photos, batch_size=8, image_size=8, seed=0)
    perfnb.train("mlp", loader, seed=0, sweep={"workers": [1, 2]}, repeats=2, **QUICK)
    losses = [perfnb.load(id).best.value["train/loss"] for id in perfnb.runs().id]
    assert (len(losses), len(set(losses)), loader.progress.epoch) == (4, 1, 0)


def test_tune_keeps_the_image_size_of_a_path(photos):
    tuning = perfnb.tune("mlp", photos, image_size=8, batch_size=4, budget=2, **QUICK)
    assert "perfnb.images too" in tuning._record.notes["images"]
    assert perfnb.train("mlp", photos, image_size=8, display=False, **tuning.options).steps.size


def test_resnet50_has_the_published_size_and_strides():
    with torch.device("meta"):
        model = models.build("resnet50", (3, 224, 224), 1000)
        assert sum(parameter.numel() for parameter in model.parameters()) == 25_557_032
        assert model[:-3](torch.empty(2, 3, 224, 224)).shape == (2, 2048, 7, 7)


def test_a_lone_small_image_is_refused_before_a_resnet_meets_it(photos):
    with pytest.raises(perfnb.PerfnbError, match="40 images in batches of 13 leave one alone"):
        perfnb.train("resnet18", photos, val=False, image_size=8, batch_size=13, **QUICK)
