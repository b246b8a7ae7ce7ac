"""A recorded forward pass compiles its backward pass at the same time, and inference does not."""

import os

import pytest
import torch

import naiad
from support.layers import ops
from support.processes import in_new_process


def compiles_in_each_step(infers_first):
    """The kernels compiled by the first forward pass of two layers, and those compiled later."""

    def random(*shape):
        return torch.randn(shape, device="cuda", requires_grad=True)

    x = torch.randn(4, 3, 8, 8, device="cuda")
    filters, bias, weight = random(8, 3, 3, 3), random(8), random(10, 512)

    def network():
        hidden = ops.conv(x, filters, bias, [1], [1], [1], 1, "relu")
        return ops.linear(hidden.flatten(1), weight)

    with torch.set_grad_enabled(not infers_first):
        output = network()
    forward = naiad.cache_info()["compiles"]
    (network() if infers_first else output).sum().backward()
    return forward, naiad.cache_info()["compiles"] - forward


@pytest.mark.gpu
@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs a second core")
def test_only_a_recorded_forward_pass_compiles_its_backward_pass(tmp_path):
    early, late = in_new_process(tmp_path / "training", compiles_in_each_step, False).value
    forward, backward = in_new_process(tmp_path / "inference", compiles_in_each_step, True).value
    assert forward > 0 and backward > 0
    assert (early, late) == (forward + backward, 0)
