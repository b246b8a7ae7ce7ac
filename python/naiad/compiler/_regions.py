"""Finds the nodes that one kernel can compute."""

import bisect
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from naiad.compiler._formulas import Term, constant, is_elementwise, is_sum
from naiad.compiler._frames import Frame, Order, carry, is_rearrangement, long_sizes
from naiad.compiler._graph import (
    arguments,
    base,
    fake,
    is_generated,
    is_in_memory,
    is_needed_in_memory,
    is_pointwise,
    is_tensor,
    is_view,
    same,
    same_sizes,
    source,
)
from naiad.compiler._terms import Sum, Translator, leaves

# Beside the kernel's own value. More would spill registers.
_MAX_LOADS, _MAX_SUMS = 3, 4
MAX_NODES = 96


class Place:
    """Where in the graph a kernel will run: just before `node`."""

    def __init__(self, node: fx.Node, mutations: Sequence[fx.Node]) -> None:
        self.node = node
        self._mutations = mutations
        self._is_ready: dict[fx.Node, bool] = {}

    def sees_same_memory(self, node: fx.Node) -> bool:
        """Whether nothing is written in place between here and `node`."""
        return bisect.bisect(self._mutations, node) == bisect.bisect(self._mutations, self.node)

    def _is_movable(self, node: fx.Node) -> bool:
        is_light = (
            node.op == "get_attr"
            or node.target is operator.getitem
            or is_view(node)
            or isinstance(fake(node), torch.SymInt | torch.SymFloat)
            or constant(node) is not None
            or is_elementwise(node)
            or is_pointwise(node)
        )
        is_fixed = node is self.node or node.is_impure() or "unbacked_bindings" in node.meta
        return is_light and not is_fixed and self.sees_same_memory(node)

    def _later_ancestors(self, node: fx.Node) -> Iterator[fx.Node]:
        seen, pending = set(), [node]
        while pending:
            node = pending.pop()
            if node not in seen and not node < self.node:
                seen.add(node)
                yield node
                pending += node.all_input_nodes

    def is_ready(self, node: fx.Node) -> bool:
        """Whether it comes earlier, or can be moved here without any heavy work."""
        if node not in self._is_ready:
            self._is_ready[node] = all(map(self._is_movable, self._later_ancestors(node)))
        return self._is_ready[node]

    def fetch(self, node: fx.Node) -> None:
        """Moves a node that is ready."""
        for ancestor in sorted(self._later_ancestors(node)):
            self.node.prepend(ancestor)

    def can_hoist(self, call: fx.Node) -> bool:
        """Whether a later call of a kernel could run here."""
        operands = call.all_input_nodes
        return (
            call > self.node and self.sees_same_memory(call) and all(map(self.is_ready, operands))
        )

    def hoist(self, call: fx.Node) -> None:
        for operand in call.all_input_nodes:
            self.fetch(operand)
        self.node.prepend(call)


@dataclass(frozen=True)
class Member:
    """A node with an element for each of the frame's."""

    order: Order
    term: Term
    # The members that it is computed from. A load has none, nor has a product.
    parts: tuple[fx.Node, ...]
    # The members without parts that it comes from.
    origins: frozenset[fx.Node]


class Region:
    """What can be computed in a kernel over `frame` at `place`: as the epilogue of a product,
    or of a gate's two, or in a pass over memory if there are no `products`."""

    def __init__(
        self,
        frame: Frame,
        place: Place,
        products: Sequence[fx.Node],
        *,
        inlines_vectors: bool,
        forces_loads: bool,
    ) -> None:
        self.frame, self.place, self.products = frame, place, products
        self.members: dict[fx.Node, Member] = {}
        self.sums: dict[fx.Node, Sum] = {}
        self._forces_loads = forces_loads
        self._translator = Translator(frame, self._may_inline, self._may_load, inlines_vectors)
        for product, name in zip(products, ("value", "up"), strict=False):
            self._translator.known[product, frame.order] = Term(name)
            self.add(product, frame.order)

    def _may_inline(self, node: fx.Node, is_vector: bool) -> bool:
        if not is_elementwise(node) or not self.place.sees_same_memory(node):
            return False
        return is_vector or not (node < self.place.node and is_in_memory(node))

    def _may_load(self, node: fx.Node, is_vector: bool) -> bool:
        if not self.place.is_ready(node):
            return False
        # Storing an operand for a product to load costs no more than the reverse.
        is_fair = any(width(node) <= width(product) for product in self.products)
        is_forced = self._forces_loads and not is_inductors_pointwise(base(node))
        return is_vector or is_fair or is_forced or is_in_memory(node)

    def _cone(self, node: fx.Node, order: Order, found: dict[fx.Node, Member]) -> bool:
        """Adds to `found` the new members that `node` takes. False if one is met in two orders."""
        if known := self.members.get(node) or found.get(node):
            return known.order == order
        term = self._translator.element(node, order)
        if not isinstance(term, Term) or not any(map(_is_element, leaves([term]))):
            return True
        operands: list[tuple[fx.Node, Order | None]] = []
        if node not in self.products and not (term.operand and term.operand.node is node):
            inner = carry(node, order, to_source=True) if is_rearrangement(node) else order
            operands = [
                (it, inner)
                for it in (node.all_input_nodes[:1] if is_view(node) else node.all_input_nodes)
                if is_rearrangement(node) or _is_as_large(it, node)
            ]
        if not all(inner is not None and self._cone(it, inner, found) for it, inner in operands):
            return False
        parts = {it: self.members.get(it) or found.get(it) for it, _ in operands}
        origins = [part.origins for part in parts.values() if part]
        own = frozenset().union(*origins) if origins else frozenset([node])
        found[node] = Member(order, term, tuple(it for it in parts if parts[it]), own)
        return True

    def add(self, node: fx.Node, order: Order) -> bool:
        """Takes in an elementwise node or a sum, with all that it is computed from."""
        total = self._translator.sum(node, order) if is_sum(node) else None
        if is_sum(node) and (total is None or len(self.sums) == _MAX_SUMS):
            return False
        top, found = source(node) if total else node, dict[fx.Node, Member]()
        if not self._cone(top, order, found) or not (top in found or top in self.members):
            return False
        member = found.get(top) or self.members[top]
        if not member.parts and node not in self.products and not total:
            return False
        loads = [it for it, new in found.items() if not new.parts]
        held = sum(not it.parts for it in self.members.values())
        is_aside = bool(self.products) and member.origins.isdisjoint(self.products)
        if held + len(loads) > 1 + _MAX_LOADS or (loads and is_aside):
            return False
        # A gate cannot round first, as sums and vectors by image require.
        if len(self.products) == 2 and (
            total or any(it.function == "load_image" for it in leaves([member.term]))
        ):
            return False
        self.members |= found
        if total:
            self.sums[node] = total
        return True

    def grow(self, limit: int) -> None:
        """Takes in the members' users, nearest first, until there are `limit` members."""
        for index in itertools.count():
            if index == len(self.members):
                return
            node, member = list(self.members.items())[index]
            for user in sorted(node.users):
                if len(self.members) >= limit:
                    return
                if user in self.members or user in self.sums or user < self.place.node:
                    continue
                if is_rearrangement(user):
                    order = carry(user, member.order, to_source=False)
                    if order is not None:
                        self.add(user, order)
                elif self.place.sees_same_memory(user) and (
                    is_sum(user) or (is_elementwise(user) and _is_as_large(node, user))
                ):
                    self.add(user, member.order)


def is_inductors_pointwise(node: fx.Node) -> bool:
    return is_generated(node) and (is_elementwise(node) or is_pointwise(node))


def summed_by_row(graph: fx.Graph) -> set[fx.Node]:
    """What Inductor reads to sum along rows, as for a layer normalisation. The same kernel
    can take other work on those tensors."""
    found: set[fx.Node] = set()
    pending = []
    for node in filter(is_sum, graph.nodes):
        tensor = fake(source(node))
        dims = [dim % max(tensor.dim(), 1) for dim in arguments(node)["dim"]]
        if dims == [tensor.dim() - 1] and same(tensor.stride(-1), 1):
            pending.append(source(node))
    while pending:
        node = base(pending.pop())
        if node not in found:
            found.add(node)
            if is_inductors_pointwise(node) and not is_needed_in_memory(node):
                operands = filter(is_tensor, node.all_input_nodes)
                pending += (it for it in operands if _is_as_large(it, node))
    return found


def is_computed_from(node: fx.Node, tensors: set[fx.Node]) -> bool:
    """Whether a kernel for `node` would take elements of any of `tensors`."""
    seen, pending = set(), [node]
    while pending:
        user = pending.pop()
        for operand in filter(is_tensor, user.all_input_nodes):
            owner = base(operand)
            if owner not in seen and (is_sum(user) or _is_as_large(operand, user)):
                if owner in tensors:
                    return True
                seen.add(owner)
                if is_elementwise(owner) and not is_in_memory(owner):
                    pending.append(owner)
    return False


def width(node: fx.Node) -> int:
    return fake(node).dtype.itemsize


def _is_element(leaf: Term) -> bool:
    return leaf.function in ("value", "up", "load")


def _is_as_large(operand: fx.Node, user: fx.Node) -> bool:
    return same_sizes(long_sizes(fake(operand)), long_sizes(fake(user)))
