"""How each module of an accelerated model runs.

In order of preference: its whole forward as one traced region; for a Sequential, each segment of
children that can be traced; or its own forward as written, calling its children's aliases.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from perfnb.fusion import module_alias, op_swaps, purity, tracing
from perfnb.fusion.region import LAYOUT, LAYOUT_ONLY, Forced, Region
from perfnb.kernels import usage

MAX_VARIANTS = 8
"""Traces kept per module. A module that needs more, as its attributes change, runs unchanged."""

_LAYERS = (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d)
_FUNCTIONS = {"conv2d", "batch_norm", "max_pool2d"}
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def could_gain(model: nn.Module) -> bool:
    return _could_fuse(model) or bool(_swaps_in(model))


def _swaps_in(model: nn.Module) -> list[str]:
    """Torch's scripted, compiled and parallel wrappers are left as they are."""
    home = type(model).__module__
    is_wrapper = purity.is_from_torch(type(model)) and not home.startswith("torch.nn.modules.")
    return [] if is_wrapper or _has_compiled_part(model) else op_swaps.found_in(model)


def _has_compiled_part(model: nn.Module) -> bool:
    """Such a part would be compiled again whenever swapping is switched on or off."""
    parts = model.modules()
    return any("_orig_mod" in m._modules or vars(m).get("_compiled_call_impl") for m in parts)


def _is_worth_tracing(module: nn.Module) -> bool:
    """A convolution alone has nothing to be fused with."""
    return type(module) is not nn.Conv2d and _could_fuse(module)


def _could_fuse(module: nn.Module) -> bool:
    """Whether tracing `module` could find anything. Torch's wrappers are not searched."""
    if purity.is_from_torch(type(module)) and type(module) not in _CONTAINERS:
        return type(module) in _LAYERS
    if _FUNCTIONS & purity.names_in(type(module).forward):
        return True
    return any(map(_could_fuse, module.children()))


@dataclass
class _Variant:
    traces: list[tracing.Trace]
    whole: Region | None = None
    segments: list[tuple[list[nn.Module], Region | None]] = field(default_factory=list)


class Plan:
    """Plans form no reference cycle, so that dropping an alias frees the weights at once."""

    def __init__(
        self,
        original: nn.Module,
        forced: Forced,
        known: MutableMapping[nn.Module, nn.Module],
        is_weak: bool = False,
    ) -> None:
        """With `is_weak` it holds a twin of `original`, which shares all of its attributes."""
        self.slices: dict[tuple[Any, ...], nn.Module] = {}
        self.all_in_torch: dict[Any, list[usage.Use] | None] = {}
        """By kind of call: the ops' choices if all were torch, and else None."""
        self.is_traced = _is_worth_tracing(original)
        self._may_swap = forced != LAYOUT_ONLY and not _has_compiled_part(original)
        self._attention = [
            weakref.ref(m) for m in original.modules() if isinstance(m, nn.MultiheadAttention)
        ]
        self._traced = module_alias.twin_of(original) if is_weak else original
        self._original: Callable[[], nn.Module | None] = weakref.ref(original)
        self._keeps_children = purity.checks_identity(type(original))
        self._inputs = tracing.required_inputs(original) if self.is_traced else []
        self._forced = forced
        self._known = known
        self._children: dict[nn.Module, nn.Module] = {}
        self._variants: list[_Variant] = []

    @property
    def original(self) -> nn.Module:
        found = self._original()
        return self._traced if found is None else found

    def alias_of(self, value: Any) -> Any:
        if not isinstance(value, nn.Module) or type(value).__hash__ is not object.__hash__:
            return value
        if value not in self._children:
            if (alias := self._known.get(value)) is None:
                alias = self._known[value] = _alias(value, self._forced, self._known)
            self._children[value] = alias
        return self._children[value]

    def swapping(self) -> AbstractContextManager[Any]:
        """Under any mode, torch's attention layers leave the fast path that they have for eval."""
        if (
            not self._may_swap
            or op_swaps.is_active()
            or torch.jit.is_tracing()
            or not op_swaps.is_on_cpu(self.original)
            or not all(getattr(layer(), "training", True) for layer in self._attention)
        ):
            return nullcontext()
        return op_swaps.Swapping(self._forced is True)

    def report_fallback(self, args: tuple[Any, ...], why: str) -> None:
        if args and isinstance(args[0], Tensor):
            usage.count(type(self.original).__name__, args[0], "as written", why)

    def forward(self, alias: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_traced:
            return type(self.original).forward(self.original, *args, **kwargs)
        # Models name their inputs in calls such as `model(**batch)`.
        by_name = self._inputs[len(args) :]
        if kwargs and set(kwargs) == set(by_name):
            args, kwargs = (*args, *map(kwargs.get, by_name)), {}
        variant = None if kwargs else self._variant()
        if variant is not None:
            if variant.whole is not None and variant.whole.accepts(args):
                return variant.whole(*args)
            if variant.segments and len(args) == 1:
                return self._run_segments(variant, args[0])
            if problem := variant.traces[0].problem:
                self.report_fallback(args, problem)
        owner = self.original if self._keeps_children else alias
        return type(self.original).forward(owner, *args, **kwargs)

    def _run_segments(self, variant: _Variant, x: Any) -> Any:
        for children, region in variant.segments:
            if region is not None and region.accepts((x,)):
                x = region(x)
            else:
                for child in children:
                    x = self.alias_of(child)(x)
        return x

    def _variant(self) -> _Variant | None:
        for variant in self._variants:
            if all(trace.still_holds() for trace in variant.traces):
                return variant
        if len(self._variants) == MAX_VARIANTS:
            return None
        with op_swaps.paused(), usage.setting_up("Tracing the model"):
            self._variants.append(self._build())
        return self._variants[-1]

    def _build(self) -> _Variant:
        variant = _Variant([tracing.trace(self._traced)])
        variant.whole = self._region(variant.traces[0])
        if variant.traces[0].problem and type(self.original).forward is nn.Sequential.forward:
            children = list(self.original)  # type: ignore[call-overload]
            alone = [tracing.trace(nn.Sequential(child)) for child in children]
            variant.traces += alone
            pairs = zip(children, alone, strict=True)
            for traceable, group in itertools.groupby(pairs, lambda pair: not pair[1].problem):
                segment = [child for child, _ in group]
                region = self._region(tracing.trace(nn.Sequential(*segment))) if traceable else None
                variant.segments.append((segment, region))
        return variant

    def _region(self, trace: tracing.Trace) -> Region | None:
        region = None if trace.graph is None else Region(trace, self._forced)
        return region if region is not None and region.changes else None

    def survey(self, changes: Counter[str], untraced: dict[str, str]) -> None:
        """Count the replacements in this module and its children, and note what was not traced."""
        has_forward = not isinstance(self.original, nn.ModuleList | nn.ModuleDict)
        variant = self._variant() if has_forward else None
        inner = list(self.original.children())
        if variant is not None and variant.whole is not None:
            changes += variant.whole.changes
            return
        if variant is not None and variant.segments:
            inner = []
            for children, region in variant.segments:
                if region:
                    changes += region.changes
                else:
                    inner += children
        elif variant is not None and variant.traces[0].problem:
            untraced.setdefault(type(self.original).__name__, variant.traces[0].problem)
        for child in () if self._keeps_children else inner:
            if (alias := self.alias_of(child)) is not child:
                alias._perfnb_plan.survey(changes, untraced)


def _alias(
    module: nn.Module,
    forced: Forced,
    known: MutableMapping[nn.Module, nn.Module],
    is_weak: bool = False,
    swaps: bool = False,
) -> Any:
    own = module_alias.original_of(module)
    if type(own).__hash__ is not object.__hash__ or not (swaps or _is_worth_tracing(own)):
        return module
    return module_alias.make_alias(Plan(own, forced, known, is_weak))


def accelerated(model: nn.Module, forced: Forced, is_weak: bool = False) -> tuple[nn.Module, str]:
    """Return the module to call in place of `model`, and a sentence that describes the changes.

    With `is_weak` that module does not keep `model` itself alive, so that the caller can drop it
    when `model` is freed.
    """
    model = module_alias.original_of(model)
    changes: Counter[str] = Counter()
    untraced: dict[str, str] = {}
    is_weak = is_weak and not hasattr(type(model), "__del__")  # which would run for the twin too
    swaps = [] if forced == LAYOUT_ONLY else _swaps_in(model)
    alias = _alias(model, forced, weakref.WeakValueDictionary(), is_weak, bool(swaps))
    if alias is not model and alias._perfnb_plan.is_traced:
        alias._perfnb_plan.survey(changes, untraced)
    swaps = [name for name in swaps if name != "convolution" or LAYOUT not in changes]
    found = ", ".join([*(f"{count} × {name}" for name, count in changes.items()), *swaps])
    when = "always" if forced is True else "where a fixed rule for the shape expects a gain"
    report = f"Found {found}; used {when}." if found else "Nothing in the model to replace."
    if untraced:
        reasons = "; ".join(f"{name} ({why})" for name, why in untraced.items())
        report += f" Not traced: {reasons}."
    return alias if found or untraced else model, report
