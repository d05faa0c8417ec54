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
from perfnb.kernels.pool.window import Pooling

Modules = Mapping[str, nn.Module]

_RELUS = {nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_"}
_IN_PLACE_JOINS = {IN_PLACE["iadd"], IN_PLACE["imul"], "add_"}
_JOINS = {*_IN_PLACE_JOINS, operator.add, operator.mul, torch.add, torch.cat, "add"}
_RETURN_THEIR_ARGUMENT = {*_IN_PLACE_JOINS, nn.Identity, torch.relu_, "relu_"}
_CONVOLUTIONS = {nn.Conv2d, F.conv2d}
# These give the same values in either layout, and keep it. Dropout is not among them: it fills its
# mask in memory order, so a seeded run would drop other elements. Nor is torch's own batch norm,
# which is less accurate in channels-last.
_LAYOUT_AGNOSTIC = {
    *_RELUS,
    *_CONVOLUTIONS,
    *(nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Upsample, nn.Identity),
    *(nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Hardswish, nn.Sigmoid, nn.Tanh),
    *(F.max_pool2d, torch.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d),
    *(F.relu6, F.leaky_relu, F.elu, F.gelu, F.silu, F.hardswish, torch.sigmoid, torch.tanh),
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
    users = list(node.users)
    return users[0] if len(users) == 1 and _first(users[0]) is node else None


def use_kernels(graph: fx.Graph, modules: Modules, forced: bool) -> Counter[str]:
    """Replace batch norms, with the ReLU and pool that alone use them, and then the other pools."""
    found: Counter[str] = Counter()

    def argument(given: Any) -> Any:
        return graph.get_attr(given) if isinstance(given, str) else given

    def replace(chain: list[fx.Node], site: Any, *arguments: Any) -> None:
        new = graph.call_function(site, (chain[0].args[0], *arguments, forced))
        chain[-1].replace_all_uses_with(new)
        for node in reversed(chain):
            graph.erase_node(node)

    for node in list(graph.nodes):
        kind = None if node._erased else kind_of(node, modules)
        with graph.inserting_before(node):
            if kind in (nn.BatchNorm2d, F.batch_norm) and node.args:
                chain, pooling = [node], None
                if (after := _only_user(node)) and kind_of(after, modules) in _RELUS:
                    chain.append(after)
                    if (last := _only_user(after)) and (pooling := _pooling(last, modules)):
                        chain.append(last)
                is_module = kind is nn.BatchNorm2d
                activation = "relu" if len(chain) > 1 else "identity"
                norm = node.target if is_module else tuple(Norm(*node.args[1:], **node.kwargs))
                replace(chain, call_sites.batch_norm, argument(norm), activation, argument(pooling))
                found[name_of(activation, pooling)] += 1
            elif kind is not None and (pooling := _pooling(node, modules)):
                replace([node], call_sites.max_pool, argument(pooling))
                found["max_pool2d"] += 1
    return found


def use_convolution_kernel(graph: fx.Graph, modules: Modules, forced: bool | None) -> None:
    """Replace each `nn.Conv2d` by its call site. The graph must already be channels-last."""
    for node in list(graph.nodes):
        if kind_of(node, modules) is nn.Conv2d and node.args:
            with graph.inserting_before(node):
                arguments = node.args[0], graph.get_attr(node.target), forced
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
                    node.update_arg(0, entered)
                    entries[node] = [plain]
                    continue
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
