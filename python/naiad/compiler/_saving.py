"""Has the backward pass recompute what it can from tensors that it reads anyway."""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import size_hint, statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from naiad.compiler._formulas import is_elementwise
from naiad.compiler._graph import (
    Editor,
    arguments,
    base,
    erase_unused,
    fake,
    fuses_operands,
    is_generated,
    long_dims,
    mutates,
    readers,
    same_sizes,
    source,
    views,
)
from naiad.compiler._regions import Place

aten, prims = torch.ops.aten, torch.ops.prims
_LINEAR = torch.ops.triton.linear.default

# A wide convolution's input channels, and its multiply-adds for each input element.
_WIDE_CHANNELS, _WIDE_PRODUCTS = 64, 128
# In elements. A smaller one is not worth the compile of another kernel.
_LARGE_HIDDEN = 1 << 20


def _is_forward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") != "is_backward"


def _is_normalised(node: fx.Node) -> bool:
    """Whether the forward pass sums it, so that the backward pass will read it for its own sums."""
    return any(
        _is_forward(reader)
        and reader.target is prims.convert_element_type.default
        and any(user.target is aten.sum.dim_IntList for user in reader.users)
        for reader in node.users
    )


def _is_kept(node: fx.Node) -> bool:
    """Whether the forward pass has it in memory, or may well have."""
    is_read = any(_is_forward(it) and not fuses_operands(it) for it in readers(node))
    return is_read or _is_normalised(node)


def _is_worth_storing_again(node: fx.Node) -> bool:
    """Whether only the weight gradients of wide convolutions need it saved. Their data gradients
    can then store it from what they read for their sums, at a small share of their time."""

    def is_wide(conv: fx.Node) -> bool:
        if conv.target is not torch.ops.triton.conv.default or arguments(conv)["groups"] != 1:
            return False
        weight = fake(arguments(conv)["weight"])
        channels = weight.shape[1]
        return statically_known_true(channels >= _WIDE_CHANNELS) and statically_known_true(
            weight.numel() >= _WIDE_PRODUCTS * channels
        )

    calls = [it for it in readers(node) if _is_forward(it) and not is_generated(it)]
    return not _is_normalised(node) and all(map(is_wide, calls))


def _is_hidden(node: fx.Node, sources: set[fx.Node]) -> bool:
    """Whether it lies between an MLP's products, and the backward pass reads its sources anyway."""
    return (
        bool(sources)
        and all(it.target is _LINEAR for it in readers(node) if _is_forward(it))
        and all(base(it).target is _LINEAR for it in sources)
        and not any(all(map(_is_forward, readers(it))) for it in sources)
    )


def _hidden_to_store_again(hidden: list[fx.Node]) -> fx.Node | None:
    """Memory peaks at the last MLP's backward pass. Inductor would write a gradient there over a
    saved tensor, which a call cannot do. So an earlier MLP saves that much less."""
    sizes = [size_hint(fake(it).numel(), fallback=0) for it in hidden]
    earlier = reversed(list(zip(hidden[:-1], sizes, strict=False)))
    return next((node for node, size in earlier if size >= sizes[-1] >= _LARGE_HIDDEN), None)


def _store_again(hidden: fx.Node) -> None:
    """Its data gradient can do that, if it runs before the weight gradient asks for `hidden`."""
    hidden.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    askers = [it for it in (*views(hidden), *readers(hidden)) if not _is_forward(it)]
    weight_grad = next((it for it in askers if it.target is _LINEAR), None)
    if weight_grad is None:
        return
    place = Place(min(askers), [node for node in hidden.graph.nodes if mutates(node)])
    for other in sorted(set(readers(base(source(weight_grad)))) - {weight_grad}):
        if other.target is _LINEAR and place.can_hoist(other):
            place.hoist(other)


def _large_operands(node: fx.Node) -> list[fx.Node]:
    return [it for it in node.all_input_nodes if same_sizes(fake(it).shape, fake(node).shape)]


def _unaliased(node: fx.Node) -> fx.Node:
    while node.target is aten.alias.default:
        node = source(node)
    return node


def _take_masks_from_arguments(graph: fx.Graph, origins: dict[fx.Node, set[fx.Node]]) -> None:
    """A rectifier's derivative is given its result. Its argument has the same sign, and after a
    normalisation costs no load."""
    for node in list(graph.nodes):
        if node.target is aten.threshold_backward.default and arguments(node)["threshold"] == 0:
            forward, rest = aten.relu.default, node.args[2:]
        elif node.target is aten.leaky_relu_backward.default and arguments(node)["self_is_result"]:
            forward, rest = aten.leaky_relu.default, (node.args[2], False)
        else:
            continue
        result = _unaliased(arguments(node)["self"])
        if result.target is not forward or not is_elementwise(result):
            continue
        argument = source(result)
        if forward is aten.leaky_relu.default and arguments(result)["negative_slope"] < 0:
            continue
        if argument in origins and all(map(_is_normalised, origins[argument])):
            node.replace_all_uses_with(
                Editor(node).call(node.target, node.args[0], argument, *rest)
            )
            erase_unused(node)


def choose_recomputed(graph: fx.Graph) -> None:
    if all(map(_is_forward, graph.nodes)):
        return
    # The tensors in memory that each value between them is computed from.
    origins: dict[fx.Node, set[fx.Node]] = {}
    candidates: dict[fx.Node, set[fx.Node]] = {}
    hidden: list[fx.Node] = []
    for node in graph.nodes:
        if _is_forward(node) and is_elementwise(node):
            sources = set().union(*(origins.get(it, {it}) for it in _large_operands(node)))
            if not _is_kept(node):
                origins[node] = candidates[node] = sources
            elif all(map(_is_normalised, sources)) and _is_worth_storing_again(node):
                candidates[node] = sources
            elif _is_hidden(node, sources):
                hidden.append(node)
    _take_masks_from_arguments(graph, origins)
    if chosen := _hidden_to_store_again(hidden):
        _store_again(chosen)
    for node, sources in reversed(candidates.items()):
        is_wanted = any(not _is_forward(it) or "recompute" in it.meta for it in readers(node))
        is_cheap = all(map(_is_normalised, sources)) or (
            sum(fake(it).dtype.itemsize for it in sources) <= fake(node).dtype.itemsize
        )
        if is_wanted and sources and is_cheap and len(long_dims(fake(node))) > 1:
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
