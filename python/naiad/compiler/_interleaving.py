"""Lets one of Inductor's kernels store several neighbouring pixels, which then share their loads.

Its own kernels compute one element of each result, and it has no operator that weaves results
into one tensor without a copy.
"""

import itertools

import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V


@torch.library.custom_op("naiad::_interleave", mutates_args=())
def interleave(phases: list[Tensor], rows: int, columns: int) -> Tensor:
    """Phase `i * columns + j` becomes `[:, i::rows, j::columns]` of `[N, H, W, C]` images."""
    whole = _allocate(phases, rows, columns)
    for phase, (i, j) in zip(phases, itertools.product(range(rows), range(columns)), strict=True):
        whole[:, i::rows, j::columns] = phase
    return whole


def _allocate(phases: list[Tensor], rows: int, columns: int) -> Tensor:
    images, height, width, channels = phases[0].shape
    return phases[0].new_empty(images, height * rows, width * columns, channels)


interleave.register_fake(_allocate)


@lowering.register_lowering(torch.ops.naiad._interleave.default, type_promotion_kind=None)
def _lower(phases: list[ir.TensorBox], rows: int, columns: int) -> ir.TensorBox:
    """Like a concatenation, it launches nothing: each phase is computed into its own slice."""
    images, height, width, channels = phases[0].get_size()
    size = [images, height * rows, width * columns, channels]
    layout = ir.FixedLayout(phases[0].get_device_or_error(), phases[0].get_dtype(), size)
    joint = ir.ConcatKernel(name=None, layout=layout, inputs=[])
    whole = ir.StorageBox(joint)
    lines = [ir.SliceView.create(whole, 1, i, size[1], rows) for i in range(rows)]
    slices = [
        ir.SliceView.create(it, 2, j, size[2], columns) for it in lines for j in range(columns)
    ]
    joint.inputs = joint.unwrap_storage(list(map(joint.realize_into, phases, slices)))
    joint.name = V.graph.register_buffer(joint)
    V.graph.register_operation(joint)
    return ir.TensorBox(whole)
