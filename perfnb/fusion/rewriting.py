"""Graph passes that insert the kernels' call sites and the channels-last conversions."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from perfnb.fusion import call_sites, channels_last
from perfnb.fusion.tracing import IN_PLACE
from perfnb.kernels.norm.op import Norm, name_of
from perfnb.kernels.norm.residual import FUSED_ACTIVATIONS
from perfnb.kernels.pool.window import Pooling

Modules = Mapping[str, nn.Module]

_ACTIVATIONS = {
    **dict.fromkeys((nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **dict.fromkeys((nn.ReLU6, F.relu6), "relu6"),
    **dict.fromkeys((nn.SiLU, F.silu), "silu"),
    **dict.fromkeys((nn.Hardswish, F.hardswish), "hardswish"),
}
_ADDS_IN_PLACE = {IN_PLACE["iadd"], "add_"}
_ADDS = {*_ADDS_IN_PLACE, operator.add, torch.add, "add"}
_IN_PLACE_JOINS = {*_ADDS_IN_PLACE, IN_PLACE["imul"]}
_JOINS = {*_IN_PLACE_JOINS, *_ADDS, operator.mul, torch.cat, call_sites.batch_norm_and_add}
_RETURN_THEIR_ARGUMENT = {*_IN_PLACE_JOINS, nn.Identity, torch.relu_, "relu_"}
_CONVOLUTIONS = {nn.Conv2d, F.conv2d}
# These give the same values in either layout, and keep it. Dropout is not among them: it fills its
# mask in memory order, so a seeded run would drop other elements. Nor is torch's own batch norm,
# which is less accurate in channels-last.
_LAYOUT_AGNOSTIC = {
    *_ACTIVATIONS,
    *_CONVOLUTIONS,
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Upsample, nn.Identity),
    *(nn.LeakyReLU, nn.ELU, nn.GELU, nn.Sigmoid, nn.Hardsigmoid, nn.Tanh, nn.ConvTranspose2d),
    *(F.max_pool2d, torch.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d),
    *(F.leaky_relu, F.elu, F.gelu, torch.sigmoid, F.hardsigmoid, torch.tanh, F.pad, F.interpolate),
    *(nn.Dropout2d, call_sites.batch_norm, call_sites.max_pool),
}


def kind_of(node: fx.Node, modules: Modules) -> Any:
    """A module's class, a function, or a method's name."""
    if node.op == "call_module":
        return type(modules[str(node.target)])
    return node.target if node.op in ("call_function", "call_method") else None


def _first(node: fx.Node) -> Any:
    return node.args[0] if node.args else None


def _pooling(node: fx.Node, modules: Modules) -> Any:
    """A max-pool's module key or constant arguments; None for any other node."""
    kind = kind_of(node, modules)
    if kind is nn.MaxPool2d:
        return node.target if node.args and not modules[str(node.target)].return_indices else None
    if kind not in (F.max_pool2d, torch.max_pool2d) or node.all_input_nodes != [_first(node)]:
        return None
    options = dict(node.kwargs)
    if options.pop("return_indices", False) or len(node.args) > 6:
        return None
    return tuple(Pooling(*node.args[1:], **options))  # type: ignore[arg-type]


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _extend(chain: list[fx.Node], modules: Modules, allowed: Any) -> str:
    """Add the activation that alone uses the chain's end, if it is `allowed`. Returns its name."""
    after = _only_user(chain[-1])
    name = after and _first(after) is chain[-1] and _ACTIVATIONS.get(kind_of(after, modules))
    if after is None or name not in allowed:
        return "identity"
    chain.append(after)
    return str(name)


def _addition(norm: fx.Node, modules: Modules) -> tuple[fx.Node, Any, str] | None:
    """The addition that alone uses a batch norm, its other operand, and its form."""
    add, source = _only_user(norm), _first(norm)
    if add is None or kind_of(add, modules) not in _ADDS or add.kwargs or len(add.args) != 2:
        return None
    first, second = add.args
    is_in_place = kind_of(add, modules) in _ADDS_IN_PLACE
    if first is second or (is_in_place and first is not norm):
        return None
    # The norm moves down to the addition, so nothing on the way may use its input or its layer.
    if kind_of(source, modules) not in _CONVOLUTIONS or len(source.users) > 1:
        return None
    if norm.op != "call_module" or any(
        norm < other < add and str(other.target).partition(".")[0] == norm.target
        for other in norm.graph.nodes
    ):
        return None
    form = "in place" if is_in_place else "norm first" if first is norm else "norm second"
    return add, second if first is norm else first, form


def use_kernels(graph: fx.Graph, modules: Modules, forced: bool) -> Counter[str]:
    """Replace batch norms, with what alone uses them, and then the other pools."""
    found: Counter[str] = Counter()

    def argument(given: Any) -> Any:
        return graph.get_attr(given) if isinstance(given, str) else given

    def replace(chain: list[fx.Node], site: Any, *arguments: Any) -> None:
        new = graph.call_function(site, (chain[0].args[0], *arguments, forced))
        chain[-1].replace_all_uses_with(new)
        for node in reversed(chain):
            graph.erase_node(node)

    for node in list(graph.nodes):  # these would keep a norm from its activation
        if kind_of(node, modules) is nn.Identity and isinstance(_first(node), fx.Node):
            node.replace_all_uses_with(_first(node))
            graph.erase_node(node)
    for node in list(graph.nodes):
        kind, chain = None if node._erased else kind_of(node, modules), [node]
        is_norm = kind in (nn.BatchNorm2d, F.batch_norm) and bool(node.args)
        if is_norm and (addition := _addition(node, modules)):
            add, residual, form = addition
            chain.append(add)
            activation = _extend(chain, modules, FUSED_ACTIVATIONS)
            with graph.inserting_before(add):
                site = call_sites.batch_norm_and_add
                replace(chain, site, residual, argument(node.target), form, activation)
            found[name_of(activation, None, True)] += 1
            continue
        with graph.inserting_before(node):
            if is_norm:
                activation, pooling = _extend(chain, modules, _ACTIVATIONS.values()), None
                last = _only_user(chain[-1]) if activation == "relu" else None
                if last and (pooling := _pooling(last, modules)):
                    chain.append(last)
                is_module = kind is nn.BatchNorm2d
                norm = node.target if is_module else tuple(Norm(*node.args[1:], **node.kwargs))
                replace(chain, call_sites.batch_norm, argument(norm), activation, argument(pooling))
                found[name_of(activation, pooling)] += 1
            elif kind is not None and (pooling := _pooling(node, modules)):
                replace(chain, call_sites.max_pool, argument(pooling))
                found["max_pool2d"] += 1
    return found


def keep_gradients_plain(graph: fx.Graph, modules: Modules) -> None:
    """Replace each convolution layer by its call site. The graph must already be channels-last."""
    for node in list(graph.nodes):
        is_layer = kind_of(node, modules) in (nn.Conv2d, nn.ConvTranspose2d)
        if is_layer and len(node.args) == 1 and not node.kwargs:
            with graph.inserting_before(node):
                arguments = node.args[0], graph.get_attr(node.target)
                node.replace_all_uses_with(graph.call_function(call_sites.convolution, arguments))
            graph.erase_node(node)


def asks_only_size(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return node.op == "call_method" and node.target in ("size", "dim", "numel")


def _keeps_layout(node: fx.Node, modules: Modules, converted: list[fx.Node]) -> bool:
    kind = kind_of(node, modules)
    if kind in _JOINS:  # an operand of unknown layout makes the result's layout unknown
        return all(
            source in converted or source.op == "get_attr" for source in node.all_input_nodes
        )
    return kind in _LAYOUT_AGNOSTIC and not getattr(
        modules.get(str(node.target)), "return_indices", 0
    )


def _origin(node: fx.Node, modules: Modules) -> fx.Node:
    """The node that made this tensor, before ops that return their own argument."""
    while isinstance(_first(node), fx.Node) and (
        kind_of(node, modules) in _RETURN_THEIR_ARGUMENT
        or node.kwargs.get("inplace")
        or (node.op == "call_module" and getattr(modules[str(node.target)], "inplace", False))
    ):
        node = _first(node)
    return node


def use_channels_last(graph: fx.Graph, modules: Modules) -> int:
    """Convert at the first convolution, and back before any op that may depend on the layout.

    So `.view` and the outputs see the original layout. Weights are not converted. Returns the
    number of convolutions.
    """
    entries: dict[fx.Node, list[fx.Node]] = {}  # converted node: its `are_plain` flags
    flags: dict[Any, fx.Node] = {}  # a convolution's unconverted input: its `are_plain` flag
    order = {node: at for at, node in enumerate(graph.nodes)}
    convolutions = 0
    for node in order:
        kind = kind_of(node, modules)
        converted = [source for source in node.all_input_nodes if source in entries]
        with graph.inserting_before(node):
            if kind in _CONVOLUTIONS and len(node.args) > (kind is F.conv2d):
                convolutions += 1
                if kind is F.conv2d:
                    weight = graph.call_function(channels_last.with_plain_gradient, (node.args[1],))
                    node.update_arg(1, weight)
                if node.args[0] not in entries:
                    is_module = kind is nn.Conv2d
                    weight = graph.get_attr(f"{node.target}.weight") if is_module else node.args[1]
                    plain = graph.call_function(channels_last.are_plain, (node.args[0], weight))
                    entered = graph.call_function(channels_last.enter, (node.args[0], plain))
                    flags[node.args[0]] = plain
                    node.update_arg(0, entered)
                    entries[node] = [plain]
                    continue
            if kind is call_sites.batch_norm_and_add and converted and node.args[1] in flags:
                # The shortcut around a region's first convolution.
                plain = flags[node.args[1]]
                entered = graph.call_function(channels_last.enter, (node.args[1], plain))
                node.update_arg(1, entered)
                entries[entered] = [plain]
                converted.append(entered)
            if _keeps_layout(node, modules, converted):
                if converted:
                    entries[node] = list(dict.fromkeys(p for s in converted for p in entries[s]))
            elif not asks_only_size(node):
                for source in converted:
                    left = graph.call_function(channels_last.leave, (source, *entries[source]))
                    # Redirect later users of any alias too, as this node may write to the copy.
                    same = _origin(source, modules)
                    for alias in [n for n in entries if _origin(n, modules) is same]:
                        for user in list(alias.users):
                            if order.get(user, -1) >= order[node]:
                                user.replace_input_with(alias, left)
    return convolutions
