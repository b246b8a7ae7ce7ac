"""Gathers small elementwise work at either end of a graph into a few launches.

Otherwise each weight's cast, and each normalisation's running statistics, is a kernel of its own
between Naiad's.
"""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import fx
from torch._inductor import config
from torch.fx.experimental.symbolic_shapes import size_hint, statically_known_true

from naiad.compiler._formulas import constant, is_elementwise, is_sum
from naiad.compiler._graph import (
    Editor,
    base,
    fake,
    is_generated,
    is_ours,
    is_pointwise,
    is_tensor,
    is_view,
    mutates,
    readers,
    source,
    views,
)
from naiad.compiler._regions import Place

aten = torch.ops.aten

# Above this, a launch costs little beside the traffic.
_MAX_ELEMENTS = 1 << 22
# What is gathered is in memory all at once.
_MAX_EARLY_BYTES = 1 << 27
# In one kernel. Triton takes five times as long to compile twice as many.
_MIN_COUNT, _MAX_COUNT = 4, 32
_MAX_KERNEL_ELEMENTS = 4 * _MAX_ELEMENTS


def _is_pointwise_in_inductor(node: fx.Node) -> bool:
    if is_sum(node):
        most = fake(node).numel() * config.unroll_reductions_threshold
        return statically_known_true(fake(source(node)).numel() < most)
    return is_elementwise(node) or is_pointwise(node)


def _small_work(graph: fx.Graph) -> dict[fx.Node, bool]:
    """The small elementwise nodes that need no other kernel of Inductor's, each with whether it
    depends on the graph's inputs alone."""
    found: dict[fx.Node, bool] = {}
    for node in itertools.takewhile(lambda it: not mutates(it), graph.nodes):
        if not (is_tensor(node) and is_generated(node)):
            continue
        count = fake(node).numel()
        if not isinstance(count, int) or not _is_pointwise_in_inductor(node):
            continue
        operands = [base(it) for it in node.all_input_nodes if constant(base(it)) is None]
        is_plain = all(it in found or (is_tensor(it) and not is_generated(it)) for it in operands)
        if 0 < count <= _MAX_ELEMENTS and is_plain and fake(node).dtype != torch.bool:
            found[node] = all(it.op == "placeholder" or found.get(it) for it in operands)
    return found


def _gather(nodes: Iterable[fx.Node], before: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Yields each node with its copy. Inductor computes the copies of one list in one kernel."""
    lists: dict[torch.device, list[fx.Node]] = {}
    for node in nodes:
        lists.setdefault(fake(node).device, []).append(node)
    for whole in lists.values():
        elements = sum(fake(node).numel() for node in whole)
        fullness = max(len(whole) / _MAX_COUNT, elements / _MAX_KERNEL_ELEMENTS)
        parts = math.ceil(fullness) if len(whole) >= _MIN_COUNT else 0
        for part in range(parts):
            listed = whole[len(whole) * part // parts : len(whole) * (part + 1) // parts]
            editor = Editor(listed[0], before)
            copies = editor.call(aten._foreach_copy.default, listed, listed)
            for index, node in enumerate(listed):
                copy = editor.call(operator.getitem, copies, index)
                yield node, editor.lay_like(copy, fake(node))


def _gather_first(graph: fx.Graph, small: dict[fx.Node, bool]) -> None:
    def is_operand(node: fx.Node) -> bool:
        return any(not is_generated(it) and it.op != "output" for it in readers(node))

    early = [node for node, is_early in small.items() if is_early and is_operand(node)]
    totals = itertools.accumulate(fake(node).nbytes for node in early)
    early = [node for node, total in zip(early, totals, strict=True) if total <= _MAX_EARLY_BYTES]
    if len(early) < _MIN_COUNT:
        return
    calls = (node for node in graph.nodes if node.op == "call_function" and not is_view(node))
    place = Place(next(node for node in calls if not is_generated(node) or mutates(node)), [])
    # What is copied may have no reader before the copy, so none is computed from another.
    early = [
        node
        for node in early
        if place.is_ready(node) and not any(it < place.node or it in small for it in readers(node))
    ]
    for node in early:
        place.fetch(node)
    copies = dict(_gather(early, place.node))
    for node, copy in copies.items():
        for view in sorted(views(node)):
            if view < place.node:
                place.node.prepend(view)
        node.replace_all_uses_with(copy, functools.partial(operator.lt, copy))


def _gather_last(graph: fx.Graph, small: dict[fx.Node, bool]) -> None:
    output = graph.output_node()
    end = next((node for node in graph.nodes if mutates(node)), output)
    writes = [node for node in graph.nodes if node.target is aten.copy_.default]
    values = dict.fromkeys([*output.all_input_nodes, *(write.args[1] for write in writes)])
    sharers = Counter(base(node) for node in values if is_tensor(node))

    def is_last(node: fx.Node) -> bool:
        return all(it is output or it in writes or it in small for it in readers(node))

    # Views of one tensor must go on sharing its memory.
    late = [
        node
        for node in filter(is_tensor, values)
        if base(node) in small and sharers[base(node)] == 1 and is_last(base(node)) and node < end
    ]
    for node, copy in list(_gather(sorted(late), end)):
        node.replace_all_uses_with(copy, lambda user: user is output or user in writes)


def realize_vectors(graph: fx.Graph) -> None:
    """Inductor would repeat a vector's arithmetic for each element that it is broadcast to. Has it
    store the vector where that is dear: in float64, or with a root for a large tensor."""
    wide, rooted = set[fx.Node](), set[fx.Node]()
    for node in _small_work(graph):
        operands = [base(it) for it in node.all_input_nodes]
        if any(it in wide or fake(it).dtype == torch.float64 for it in operands):
            wide.add(node)
        if node.target is aten.rsqrt.default or not rooted.isdisjoint(operands):
            rooted.add(node)
        for reader in filter(is_tensor, filter(is_generated, readers(node))):
            count = size_hint(fake(reader).numel(), fallback=0)
            is_dear = node in wide or (node in rooted and count > _MAX_ELEMENTS)
            if is_dear and count > fake(node).numel():
                node.meta["inductor_realize_to_strides"] = True


def gather_small_work(graph: fx.Graph) -> None:
    if any(map(is_ours, graph.nodes)):
        _gather_last(graph, _small_work(graph))
        _gather_first(graph, _small_work(graph))
        graph.eliminate_dead_code()
