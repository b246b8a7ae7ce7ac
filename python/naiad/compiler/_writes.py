"""Has Inductor write several parts of one input in place, such as the keys and values of a cache.

It does so for a single part, but copies the whole input for more, unless they are given by strides.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from naiad.compiler._graph import (
    Editor,
    arguments,
    base,
    erase_unused,
    fake,
    fake_mode,
    is_same_view,
    lie_alike,
    same,
    same_sizes,
    source,
)

aten, prims = torch.ops.aten, torch.ops.prims

_VIEWS = {
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
}


def _assignment(scatter: fx.Node) -> tuple[Tensor, fx.Node]:
    """The part that is written, and its value. Each index of an assignment became a scatter."""
    whole, part, node = source(scatter), fake(source(scatter)), scatter
    while (
        node.target in _VIEWS
        and base(source(node)) is whole
        and is_same_view(fake(source(node)), part)
    ):
        with fake_mode(node):
            part = _VIEWS[node.target](part, *fake(node.args[2:]), **fake(node.kwargs))
        node = arguments(node)["src"]
    return part, node


def _replace(old: fx.Node, whole: fx.Node, value: fx.Node, *place: Any) -> fx.Node:
    new = Editor(old).call(aten.as_strided_scatter.default, whole, value, *place)
    new.meta["val"] = fake(old)  # The views of `old` share its memory.
    old.replace_all_uses_with(new)
    erase_unused(old)
    return new


def _by_strides(scatter: fx.Node) -> fx.Node:
    editor, (part, value) = Editor(scatter), _assignment(scatter)
    # A copy names what it replaces, which would keep two writes apart.
    if value.target is aten.copy.default and fake(value.args[1]).device == part.device:
        value = editor.call(aten.expand.default, value.args[1], list(part.shape))
    if fake(value).dtype != part.dtype:
        value = editor.call(prims.convert_element_type.default, value, part.dtype)
    place = list(part.shape), list(part.stride()), part.storage_offset()
    return _replace(scatter, source(scatter), value, *place)


def _join(first: fx.Node, second: fx.Node) -> None:
    """Makes one launch of two neighbouring writes, if their parts are alike and lie apart."""
    (sizes, strides, start), (later_sizes, later_strides, end) = (
        fake(it.args[2:]) for it in (first, second)
    )
    span = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    is_alike = same_sizes([*sizes, *strides], [*later_sizes, *later_strides])
    if not (is_alike and len(first.users) == 1 and statically_known_true(end - start > span)):
        return
    editor = Editor(second)
    options = {"start": 0, "step": 1, "dtype": torch.int64, "requires_grad": False}
    sides = editor.call(prims.iota.default, 2, device=fake(first).device, **options)
    is_first = editor.call(aten.eq.Scalar, editor.reshape(sides, [2, *[1] * len(sizes)]), 0)
    both = editor.call(aten.where.self, is_first, first.args[1], second.args[1])
    _replace(second, source(first), both, [2, *sizes], [end - start, *strides], start)


def write_in_place(graph: fx.Graph) -> None:
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        whole, node, chain = source(copy), arguments(copy)["src"], list[fx.Node]()
        while node.target in _VIEWS:
            chain.insert(0, node)
            node = source(node)
        # Inductor counts an offset from the input's start, and ATen from that of its memory.
        is_plain = whole.op == "placeholder" and same(fake(whole).storage_offset(), 0)
        if not (is_plain and node is whole and len(chain) > 1):
            continue
        if any(has_free_unbacked_symbols(fake(it.all_input_nodes)) for it in chain):
            continue
        if all(lie_alike(fake(it), fake(whole)) for it in chain):
            scatters = [_by_strides(it) for it in chain]
            for first, second in zip(scatters[::2], scatters[1::2], strict=False):
                _join(first, second)
