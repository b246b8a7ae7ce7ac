"""Streams, graphs, devices and memory on a real GPU."""

import pytest
import torch

import naiad
from naiad._library import control
from support.layers import GEOMETRY, LIMIT, assert_product, check_conv, check_linear, factors, ops
from support.processes import in_new_process
from support.targets import assert_accurate

pytestmark = pytest.mark.gpu

# About 50 ms.
SLOW_CYCLES = 10**8


def capture_first_and_trim():
    torch.backends.cudnn.benchmark = True
    x, weight = factors("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.linear(x, weight)
    assert (control("last")["origin"], naiad.cache_info()["trials"]) == ("heuristic", 0)
    assert control("cache_list")["choices"] == []
    graph.replay()
    assert_product(result, x, weight)
    in_graph = control("info")["loaded_kernels"]

    assert_product(ops.linear(x, weight), x, weight)
    assert control("last")["origin"] == "tuned"
    torch.backends.cudnn.benchmark = False
    loaded = control("info")["loaded_kernels"]
    control("cache_clear")
    check_linear("cuda", columns=24)
    assert in_graph < control("info")["loaded_kernels"] < loaded

    x.normal_()
    graph.replay()
    assert_product(result, x, weight)


def test_a_first_call_can_be_captured_and_its_kernel_outlives_the_cache(tmp_path):
    in_new_process(tmp_path, capture_first_and_trim)


def test_a_side_stream_waits_for_its_producer_and_the_host_does_not():
    x, weight = factors("cuda")
    late, side = torch.full_like(x, torch.nan), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        # The first round leaves nothing to load or allocate in the second.
        for cycles in (1, 10 * SLOW_CYCLES):
            side.synchronize()
            late.fill_(torch.nan)
            torch.cuda._sleep(cycles)
            late.copy_(x)
            result = ops.linear(late, weight)
        assert not side.query()
        assert_product(result, x, weight)


def test_tuning_on_a_side_stream_gives_the_result_of_late_inputs():
    torch.backends.cudnn.benchmark = True
    x, weight = factors("cuda", 50, 56)
    late = torch.full_like(x, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        assert_product(ops.linear(late.copy_(x), weight), x, weight)


def first_on_the_autograd_thread():
    x, weight, gradient = (
        torch.randn(2, 16, 9, 9),
        torch.randn(8, 16, 3, 3),
        torch.randn(2, 8, 9, 9),
    )
    leaf = x.cuda().requires_grad_()
    ops.conv(leaf, weight.cuda(), None, *GEOMETRY).backward(gradient.cuda())
    expected = torch.nn.grad.conv2d_input(x.shape, weight.double(), gradient.double(), padding=1)
    assert_accurate(leaf.grad, expected, LIMIT)


def test_it_can_be_the_first_node_on_the_autograd_thread(tmp_path):
    in_new_process(tmp_path, first_on_the_autograd_thread)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_leave_the_current_one():
    torch.backends.cudnn.benchmark = True
    check_conv("cuda:1")
    assert torch.cuda.current_device() == 0


def tune_in_little_memory():
    torch.backends.cudnn.benchmark = True
    x, weight = factors("cuda")
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((8 << 20) / total)
    assert_product(ops.linear(x, weight), x, weight)
    return control("last")["origin"], torch.cuda.memory_stats()["num_ooms"]


def test_tuning_gets_by_when_memory_runs_out(tmp_path):
    origin, refusals = in_new_process(tmp_path, tune_in_little_memory).value
    assert origin == "tuned" and refusals > 0
