"""Tells Inductor how to call Naiad's operators."""

import functools
import operator
from typing import Any

import torch
from torch import fx
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from naiad.compiler._graph import (
    arguments,
    base,
    fake,
    is_generated,
    is_ours,
    is_tensor,
    lie_alike,
    readers,
    same,
    source,
)

triton = torch.ops.triton


class _Call(ir.FallbackKernel):
    """Prints without its operands. Inductor prints the arguments of each operator that is new to
    it, which after a chain of calls with residuals would take exponential time."""

    def __str__(self) -> str:
        return f"{self.op_overload}({self.name})"

    __repr__ = __str__


def _may_overwrite(call: fx.Node) -> bool:
    """Whether a pass over memory has one result, and is the last to read its operand.

    The operand must be known only to Naiad's calls: Inductor may give any other tensor's memory
    a second name, or put off reading it.
    """
    given = arguments(call)
    x, results = given["like"], fake(call)
    owner = base(x)
    maker = source(owner) if owner.target is operator.getitem else owner
    return (
        len(results) == 1
        and "return" in given["steps"]
        and is_ours(maker)
        and same(fake(x).numel(), fake(owner).numel())
        and lie_alike(fake(x), results[0])
        and all(is_ours(it) and it <= call for it in readers(owner))
        and owner not in map(base, given["tensors"])
    )


@functools.cache
def _register(op: OpOverload) -> None:
    def lower(*args: Any, **kwargs: Any) -> Any:
        if op is triton._pointwise.default and _may_overwrite(V.graph.current_node):
            x = _Call.realize_input(args[0])
            _Call.create(triton._pointwise_.default, x, *args[1:], **kwargs)
            return [ir.TensorBox(x)]
        return tree_map_only(ir.IRNode, ir.TensorBox.create, _Call.create(op, *args, **kwargs))

    lowering.make_fallback(op, lowering.constrain_to_fake_tensors, warn=False)
    lowering.register_lowering(op, type_promotion_kind=None)(lower)


def declare_calls(graph: fx.Graph) -> None:
    for node in filter(is_ours, graph.nodes):
        _register(node.target)
        # A result's layout follows its operands', so they must lie as they do in the graph.
        node.meta["eager_input_vals"] = (fake(node.args), fake(node.kwargs))


def realize_operands(graph: fx.Graph) -> None:
    """Has Inductor store each operand once. It would otherwise store each view of a tensor that a
    call takes, or pad a saved tensor and then copy it."""
    for node in filter(is_ours, graph.nodes):
        for operand in filter(is_tensor, node.all_input_nodes):
            owner = base(operand)
            owner.meta["dislike_padding"] = True
            if owner is not operand and is_generated(owner):
                owner.meta["inductor_realize_to_strides"] = True
