"""Chooses which of a region's values to store, so that the fewest bytes move."""

import math
from collections.abc import Iterable, Sequence

from torch import fx

from naiad.compiler._frames import dims_of
from naiad.compiler._graph import (
    fake,
    fuses_operands,
    is_dense_in,
    is_view,
    next_call,
    readers,
    source,
)
from naiad.compiler._regions import Region, width
from naiad.compiler._support import FLOATS

Stored = frozenset[fx.Node]

# Costs, in bytes for each element. They only settle ties.
_LAUNCH_COST, _STORE_COST, _DEFERRAL_COST = 0.5, 0.1, 0.001


class _Traffic:
    """Counts the bytes that move for each element, in the region's kernel and in later ones."""

    def __init__(self, region: Region) -> None:
        self._region = region
        inside = {*region.members, *region.sums}
        # The members that must come to be in memory, and those that each later kernel takes.
        self._due: set[fx.Node] = set()
        self._taken: dict[fx.Node, set[fx.Node]] = {}
        for node, member in region.members.items():
            if is_view(node) and member.parts:
                continue
            for reader in readers(node):
                if reader in inside or not reader > region.place.node:
                    continue
                if fuses_operands(reader):
                    self._taken.setdefault(next_call(reader), set()).add(node)
                elif member.parts or node in region.products:
                    self._due.add(node)
        self.escaping = self._due.union(*self._taken.values())
        self._kernels = {node: next_call(node.next) for node in self._due}
        self._summed = [source(node) for node in region.sums]
        self._widths = {node: width(node) for node in region.members}
        self._costs: dict[Stored, float] = {}

    def cost(self, stored: Stored) -> float:
        if stored not in self._costs:
            self._costs[stored] = self._here(stored) + self._later(stored)
        return self._costs[stored]

    def _here(self, stored: Stored) -> float:
        members, products = self._region.members, self._region.products
        loads = {it for node in (*stored, *self._summed) for it in members[node].origins}
        cost = sum(self._widths[node] for node in (*stored, *loads.difference(products)))
        if products and all(fake(node).dtype != fake(products[0]).dtype for node in stored):
            # It must return something of its own type, and loads make that store slow.
            cost += self._widths[products[0]] * (3 if loads.difference(products) else 1)
        return cost + _STORE_COST * len(stored)

    def _later(self, stored: Stored) -> float:
        missing = self._due - stored
        if not missing.isdisjoint(self._region.products):
            return math.inf
        cost = sum(self._widths[node] + _LAUNCH_COST for node in missing)
        for kernel in {*self._taken, *self._kernels.values()}:
            made = {node for node in missing if self._kernels[node] is kernel}
            cost += self._reads(made.union(self._taken.get(kernel, ())), stored | (missing - made))
        return cost

    def _reads(self, wanted: Iterable[fx.Node], in_memory: Stored) -> float:
        """What one kernel loads to have these members."""
        members, pending = self._region.members, list(wanted)
        seen, read, deferred = set(), 0, 0
        while pending:
            node = pending.pop()
            if node in seen:
                continue
            seen.add(node)
            if node in self._region.products and node not in in_memory:
                return math.inf
            if node in in_memory or not members[node].parts:
                read += self._widths[node]
            else:
                deferred += 1
                pending += members[node].parts
        return read + _DEFERRAL_COST * deferred


def _is_storable(region: Region, node: fx.Node) -> bool:
    member, tensor = region.members[node], fake(node)
    return node in region.products or (
        bool(member.parts)
        and not is_view(node)
        and tensor.dtype in FLOATS
        and is_dense_in(tensor, dims_of(tensor, member.order))
    )


def choose_stores(region: Region, required: Sequence[fx.Node] = ()) -> list[fx.Node] | None:
    """The better end of two local searches. None if what is `required` cannot be stored."""
    storable = [node for node in region.members if _is_storable(region, node)]
    if not set(required) <= set(storable):
        return None
    traffic = _Traffic(region)
    optional = [node for node in storable if node not in required]

    def improved(stored: Stored) -> Stored:
        while True:
            drops = [stored - {node} for node in optional if node in stored]
            adds = [it | {node} for it in (stored, *drops) for node in optional]
            best = min([stored, *drops, *adds], key=traffic.cost)
            if best == stored:
                return best
            stored = best

    least = frozenset([*required, *region.products])
    most = least | traffic.escaping.intersection(storable)
    return sorted(min(improved(most), improved(least), key=traffic.cost))
