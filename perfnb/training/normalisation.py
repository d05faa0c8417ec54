"""The mean and std that a pretrained model states for its input images."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from perfnb.data.images import options
from perfnb.data.user_messages import warn
from perfnb.errors import PerfnbError

_CONFIGS = ("pretrained_cfg", "default_cfg", "preprocess_cfg")
"""The config attributes of timm, of its older versions, and of OpenCLIP."""
_PROCESSOR = "preprocessor_config.json"
_REMEDY = "pass data as perfnb.images(path, mean=..., std=...), on the scale of 0 to 255."


class Stated(NamedTuple):
    mean: tuple[float, ...]
    """On the scale of 0 to 255, as is `std`."""
    std: tuple[float, ...]
    source: str


def stated(model: Any) -> Stated | None:
    """Return the mean and std stated by the model, or by a part of it such as a backbone."""
    if not isinstance(model, nn.Module):
        return None
    found = list(_outermost(model))
    for other in found[1:]:
        if not np.allclose(other[:2], found[0][:2]):
            raise PerfnbError(f"The model's parts state different means and stds; {_REMEDY}")
    if not found and (names := list(filter(None, map(_checkpoint, model.modules())))):
        warn(
            f"ImageNet's mean and std are used, since {names[0]} has no {_PROCESSOR} on this "
            f"machine. For its own, load its image processor once, or {_REMEDY}"
        )
    return found[0] if found else None


def _outermost(module: nn.Module) -> Iterator[Stated]:
    if own := next(_own(module), None):
        yield own
    else:
        for child in module.children():
            yield from _outermost(child)


def _own(module: nn.Module) -> Iterator[Stated]:
    # A timm model from Hugging Face has its checkpoint's numbers in `config`.
    for holder, name in itertools.product((module, getattr(module, "config", None)), _CONFIGS):
        config = getattr(holder, name, None)
        config = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
        if config.get("mean") is not None and config.get("std") is not None:
            yield _scaled(config["mean"], config["std"], name)
    # The pretrainedmodels package. A bare `mean` is usually one that the model applies itself.
    if all(hasattr(module, name) for name in ("mean", "std", "input_range")):
        top = max(getattr(module, "input_range"))  # noqa: B009
        yield _scaled(module.mean, module.std, "attributes", 255 / top)
    if config := _processor_config(module):
        unit = 1 / config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        if not config.get("do_normalize", True):
            yield _scaled(0, 1, _PROCESSOR, unit)
        elif config.get("image_mean") is not None and config.get("image_std") is not None:
            yield _scaled(config["image_mean"], config["image_std"], _PROCESSOR, unit)


def _scaled(mean: Any, std: Any, source: str, unit: float | None = None) -> Stated:
    """Scale a mean and std to 0 to 255. Without the factor `unit`, their size decides."""
    means = options.channels(f"The mean in {source}", mean)
    stds = options.channels(f"The std in {source}", std)
    if min(stds) <= 0:
        raise PerfnbError(f"The std in {source} is {std!r:.60}; {_REMEDY}")
    factor = unit or (1 if max(*means, *stds) > 2 else 255)
    return Stated(tuple(v * factor for v in means), tuple(v * factor for v in stds), source)


def _checkpoint(module: nn.Module) -> str:
    """The folder or repository that a Hugging Face model was loaded from."""
    name = getattr(module, "name_or_path", "")
    return name if isinstance(name, str) else ""


def _processor_config(module: nn.Module) -> dict[str, Any]:
    """Read the Hugging Face processor config beside the weights. Nothing is downloaded."""
    if not (name := _checkpoint(module)):
        return {}
    path, hub = Path(name, _PROCESSOR), sys.modules.get("huggingface_hub")
    try:
        if hub is not None and not path.parent.is_dir():
            path = Path(str(hub.try_to_load_from_cache(name, _PROCESSOR)))
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError):  # it is missing, or the name is that of a folder that has gone
        return {}
