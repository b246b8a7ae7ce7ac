"""Gives each convolution and product an epilogue, and makes passes of the work that is left."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from naiad.compiler import _log
from naiad.compiler._formulas import Term, is_elementwise, is_sum
from naiad.compiler._frames import Frame, dims_of, rearrange
from naiad.compiler._graph import (
    Editor,
    arguments,
    base,
    erase_unused,
    fake,
    is_dense_in,
    is_needed_in_memory,
    is_same_view,
    lie_alike,
    long_dims,
    mutates,
    readers,
    same_sizes,
    source,
)
from naiad.compiler._pooling import pool_on_the_way
from naiad.compiler._prologues import take_prologue
from naiad.compiler._regions import (
    MAX_NODES,
    Place,
    Region,
    is_computed_from,
    is_inductors_pointwise,
    summed_by_row,
)
from naiad.compiler._stores import choose_stores
from naiad.compiler._support import objection
from naiad.compiler._terms import Steps

aten, triton = torch.ops.aten, torch.ops.triton

_PRODUCTS = (triton.conv.default, triton.conv_input_grad.default, triton.linear.default)
_MAX_PARTNERS = 2
_FEW_ROWS = 8


@dataclass
class _Plan:
    """A call that is ready to be made. `own` is the member that its steps start from."""

    region: Region
    own: fx.Node
    steps: Steps
    # The nodes that each of the call's results replaces, in order.
    results: list[list[fx.Node]]


def _is_output(node: fx.Node) -> bool:
    return any(reader.op == "output" for reader in readers(node))


def _plan(region: Region, own: fx.Node, stored: list[fx.Node]) -> _Plan:
    dtype, members = fake(own).dtype, region.members
    steps = Steps(members[own].term)
    # Equal values share a result, unless the caller could see that they do.
    stores: dict[object, list[fx.Node]] = {}
    for node in stored:
        key = node if _is_output(node) else (steps.name(members[node].term), fake(node).dtype)
        stores.setdefault(key, []).append(node)
    results = list(stores.values())
    returned = next((it for it in reversed(results) if fake(it[0]).dtype == dtype), None)
    if returned is not None:
        results.remove(returned)
    for first, *_ in results:
        steps.store(members[first].term, None if fake(first).dtype == dtype else fake(first).dtype)
    sums: dict[object, list[fx.Node]] = {}
    for node, total in region.sums.items():
        form = total.extent, *map(steps.name, total.factors), fake(node).dtype
        if form not in sums:
            steps.sum(total, fake(node).dtype)
        sums.setdefault(form, []).append(node)
    results += sums.values()
    if returned or region.products:
        steps.give(members[returned[0] if returned else own].term)
        results.insert(0, returned or [])
    return _Plan(region, own, steps, results)


def _fitting(attempt: Callable[[bool, int], _Plan | None]) -> _Plan | None:
    """Leaves vectors, and then members, out of a plan until the engine takes its steps."""
    limit = MAX_NODES
    while limit:
        for inlines_vectors in (True, False):
            plan = attempt(inlines_vectors, limit)
            if plan is None or plan.steps.fit():
                return plan
        assert plan is not None
        limit = min(limit, len(plan.region.members)) * 3 // 4
    return None


def _is_plain(product: fx.Node) -> bool:
    given = arguments(product)
    return given.get("activation", "identity") == "identity" and not given.get("residual")


def _frame(product: fx.Node) -> Frame | None:
    """None if it can take no steps."""
    tensor = fake(product)
    if not _is_plain(product) or objection(tensor):
        return None
    return Frame.of(tensor, tensor.dim() - 1 if product.target is triton.linear.default else 1)


def _partners(product: fx.Node, place: Place) -> Iterator[fx.Node]:
    """The later products of the same input whose weights are like this one's."""
    x, weight = source(product), fake(arguments(product)["weight"])
    for other in sorted(set(readers(base(x)))):
        if other.target is product.target and other > product and _is_plain(other):
            given = arguments(other)
            own = [it for it in (given["weight"], given["bias"]) if it]
            if (
                base(given["x"]) is base(x)
                and is_same_view(fake(given["x"]), fake(x))
                and same_sizes(fake(given["weight"]).shape, weight.shape)
                and lie_alike(fake(given["weight"]), weight)
                and place.sees_same_memory(other)
                and all(map(place.is_ready, own))
            ):
                yield other


def _product_call(
    region: Region, editor: Editor, steps: str, tensors: list[fx.Node], prologue: str
) -> fx.Node:
    node, *others = region.products
    given = arguments(node)
    if node.target is triton.linear.default:
        up = [arguments(others[0])[name] if others else None for name in ("weight", "bias")]
        for operand in filter(None, up):
            region.place.fetch(operand)
        factors = given["x"], given["weight"], given["bias"], *up
        return editor.call(triton._fused_linear.default, *factors, steps, tensors)
    operands = node.args[0], given["weight"], given.get("bias"), given.get("input_size")
    geometry = (given[name] for name in ("stride", "padding", "dilation", "groups"))
    return editor.call(triton._fused_conv.default, *operands, *geometry, steps, tensors, prologue)


class _Fuser:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.mutations = [node for node in graph.nodes if mutates(node)]
        self.by_row = summed_by_row(graph)
        self.sums: set[fx.Node] = set()
        self.prologues: dict[fx.Node, str] = {}

    def run(self) -> None:
        for node in list(self.graph.nodes):
            is_fusible = node.target in _PRODUCTS and _frame(node)
            if is_fusible and (steps := take_prologue(node, Place(node, self.mutations))):
                self.prologues[node] = steps
        for node in list(self.graph.nodes):
            if node._erased or not node.users:
                continue
            plan = None
            if node.target in _PRODUCTS:
                plan = self._epilogue(node)
            elif is_sum(node) or (
                is_elementwise(node) and is_needed_in_memory(node) and not pool_on_the_way(node)
            ):
                plan = next(filter(None, self._passes(node)), None)
            if plan:
                self._emit(plan)

    def _epilogue(self, product: fx.Node) -> _Plan | None:
        frame, is_linear = _frame(product), product.target is triton.linear.default
        if frame is None:
            return None
        place = Place(product, self.mutations)
        partners = itertools.islice(_partners(product, place), _MAX_PARTNERS) if is_linear else ()
        plans = (
            _fitting(functools.partial(self._epilogue_of, frame, place, products))
            for products in (*([product, it] for it in partners), [product])
        )
        plan = next(filter(None, plans), None)
        if plan is None and _log.is_enabled():
            users = ", ".join(dict.fromkeys(reader.name for reader in readers(product)))
            _log.info(f"fused nothing into {product.name}: it would save no traffic to {users}")
        return plan

    def _epilogue_of(
        self, frame: Frame, place: Place, products: list[fx.Node], inlines_vectors: bool, limit: int
    ) -> _Plan | None:
        region = Region(frame, place, products, inlines_vectors=inlines_vectors, forces_loads=False)
        region.grow(limit)
        stored = choose_stores(region)
        if stored is None:
            return None
        if len(products) == 1:
            is_gain = stored != products or bool(region.sums) or products[0] in self.prologues
        else:
            # Two products of few rows are so short that a launch counts.
            rows = frame.tensor.numel() // frame.channels
            is_gate = any(region.members[node].origins.issuperset(products) for node in stored)
            is_gain = is_gate or statically_known_true(rows <= _FEW_ROWS)
        return _plan(region, products[0], stored) if is_gain else None

    def _passes(self, node: fx.Node) -> Iterator[_Plan | None]:
        """A plan for each dimension that may be the channels."""
        tensor = fake(source(node) if is_sum(node) else node)
        rank = tensor.dim()
        if rank < (2 if is_sum(node) else 3) or len(long_dims(tensor)) < 2:
            return
        if is_computed_from(node, self.by_row):
            return
        for channel_dim in dict.fromkeys((1, rank - 1)):
            frame = Frame.of(tensor, channel_dim)
            has_pixels = any(dim not in (0, channel_dim) for dim in long_dims(tensor))
            if frame and (has_pixels or rank == 2):
                yield _fitting(functools.partial(self._pass, node, frame))

    def _pass(self, node: fx.Node, frame: Frame, inlines_vectors: bool, limit: int) -> _Plan | None:
        # Inductor sums an image's pixels well below the speed of memory, which makes it worth
        # storing what it would have computed on the way.
        forces_loads = is_sum(node) and frame.channel_dim == 1 and frame.tensor.dim() > 3
        place = Place(node, self.mutations)
        region = Region(
            frame, place, [], inlines_vectors=inlines_vectors, forces_loads=forces_loads
        )
        if not region.add(node, frame.order):
            return None
        loads = [it for it, member in region.members.items() if not member.parts]
        if objection(*fake(loads)) or any(base(it) in self.sums for it in loads):
            return None
        if not is_sum(node) and any(is_inductors_pointwise(base(it)) for it in loads):
            return None  # Inductor can append this to the kernel that makes the operand.
        dense = [
            it for it in loads if is_dense_in(fake(it), dims_of(fake(it), region.members[it].order))
        ]
        region.grow(limit)
        stored = choose_stores(region, [] if is_sum(node) else [node])
        if stored is None or not dense:
            return None
        plan = _plan(region, min(dense, key=lambda it: fake(it).dtype.itemsize), stored)
        # Inductor is as fast at work that takes no notice of channels.
        has_vectors = any(term.function != "load" for term in plan.steps.operands)
        return plan if region.sums or has_vectors else None

    def _emit(self, plan: _Plan) -> None:
        region, steps = plan.region, plan.steps
        frame, place, editor = region.frame, region.place, Editor(region.place.node)

        def operand(term: Term) -> fx.Node:
            node, order = term.operand.node, term.operand.order
            place.fetch(node)
            if term.operand.is_by_image:
                column = editor.reshape(node, [fake(node).numel(), 1])
                node = editor.call(aten.expand.default, column, [-1, frame.channels])
                node = editor.copy(node, torch.contiguous_format)
            if order is None:
                return editor.reshape(node, [fake(node).numel()])
            return rearrange(editor, node, order, frame.tensor, frame.order)

        tensors = [operand(term) for term in steps.operands]
        if region.products:
            rounds = len(region.products) == 1 and steps.may_round_first()
            text = steps.text("rounded" if rounds else "value")
            call = _product_call(region, editor, text, tensors, self.prologues.get(place.node, ""))
        else:
            text, like = steps.text("value"), operand(region.members[plan.own].term)
            call = editor.call(triton._pointwise.default, like, frame.channel_dim, text, tensors)
        _log.info(f"fused {place.node.name} into {call.name}: {text}")

        replacements = {}
        for index, nodes in enumerate(plan.results):
            result = editor.call(operator.getitem, call, index) if nodes else call
            for node in nodes:
                if node in region.sums:
                    self.sums.add(result)
                    is_shared = node is not nodes[0] and _is_output(node)
                    own = editor.copy(result, torch.contiguous_format) if is_shared else result
                    replacements[node] = editor.reshape(own, fake(node).shape)
                else:
                    order = region.members[node].order
                    shaped = rearrange(editor, result, frame.order, fake(node), order)
                    replacements[node] = editor.lay_like(shaped, fake(node))
                    if base(node) in self.by_row:
                        self.by_row.add(result)
        for node, replacement in replacements.items():
            node.replace_all_uses_with(replacement, lambda user: user > place.node)
        erase_unused(*replacements, *region.members)


def _sum_before_slicing(graph: fx.Graph) -> None:
    """A concatenation has its gradient sliced. Sums of the whole can ride in its kernel."""
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        part = source(node)
        if part.target is aten.slice.Tensor and source(part).target in _PRODUCTS:
            rank, (_, dim, *bounds) = fake(part).dim(), arguments(part).values()
            if dim == 1 and node.args[1:] == ([0, *range(2, rank)],) and not node.kwargs:
                editor = Editor(node)
                sums = editor.call(aten.sum.dim_IntList, source(part), node.args[1])
                sliced = editor.call(aten.slice.Tensor, sums, 0, *bounds)
                node.replace_all_uses_with(editor.copy(sliced, torch.contiguous_format))
                erase_unused(node)


def fuse(graph: fx.Graph) -> None:
    _sum_before_slicing(graph)
    _Fuser(graph).run()
