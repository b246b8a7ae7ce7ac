"""Green contexts, which give their work a part of the GPU and a null stream of its own."""

import contextlib

import pytest
import torch
from torch.cuda import green_contexts

from naiad._library import control
from support import planning
from support.layers import assert_product, check_conv, factors, ops
from support.processes import in_new_process
from support.targets import assert_accurate

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not green_contexts.SUPPORTED, reason="needs green contexts"),
]

# About 50 ms.
SLOW_CYCLES = 10**8


@contextlib.contextmanager
def as_current(context):
    context.set_context()
    yield
    torch.cuda.synchronize()
    context.pop_context()


@contextlib.contextmanager
def on_its_stream(context):
    stream = context.Stream()
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


def planned_multiprocessors():
    return planning.multiprocessors_of(control("last")["device"])


def check_order(x, weight):
    late = torch.empty_like(x)
    # The first round leaves nothing to load or allocate in the second.
    for cycles in (1, SLOW_CYCLES):
        late.fill_(torch.nan)
        torch.cuda._sleep(cycles)
        result = ops.linear(late.copy_(x), weight).clone()
        assert_product(result, x, weight)


def check_every_candidate():
    """On Hopper these have clusters, TMA and overlapping launches."""
    x, weight = (torch.randn(rows, 512, device="cuda").bfloat16() for rows in (1024, 768))
    expected = x.cpu().double() @ weight.cpu().double().T
    torch.backends.cudnn.benchmark = True
    assert_accurate(ops.linear(x, weight), expected, 4e-3)
    assert control("last")["origin"] == "tuned"
    torch.backends.cudnn.benchmark = False
    for candidate in range(len(control("last")["candidates"])):
        control("force", candidate=candidate)
        assert_accurate(ops.linear(x, weight), expected, 4e-3)
    control("force", candidate=None)


def work_in_green_contexts():
    x, weight = factors("cuda")
    torch.cuda.synchronize()
    planned = []
    # Each context is destroyed before the next is made, which may get its handle.
    for multiprocessors, enter in [(16, as_current), (8, as_current), (16, on_its_stream)]:
        context = green_contexts.GreenContext.create(multiprocessors, 0)
        with enter(context):
            check_order(x, weight)
            planned.append(planned_multiprocessors())
            check_conv("cuda")
            if len(planned) == 1:
                check_every_candidate()
        check_order(x, weight)
        planned.append(planned_multiprocessors())
        if enter is as_current:
            del context
    return planned


def test_work_is_ordered_with_the_callers_and_planned_for_its_multiprocessors(tmp_path):
    whole = planning.all_multiprocessors()
    planned = in_new_process(tmp_path, work_in_green_contexts).value
    assert planned == [16, whole, 8, whole, 16, whole]


def work_with_a_carve_out():
    x, weight = factors("cuda")
    planned = []
    for carve_out in (None, 16, None):
        torch._C._set_sm_carveout_experimental(carve_out)
        assert_product(ops.linear(x, weight), x, weight)
        planned.append(planned_multiprocessors())
    return planned


def test_pytorchs_carve_out_is_left_free(tmp_path):
    whole = planning.all_multiprocessors()
    assert in_new_process(tmp_path, work_with_a_carve_out).value == [whole, whole - 16, whole]


def capture_in_a_green_context():
    x, weight = factors("cuda")
    torch.cuda.synchronize()
    context = green_contexts.GreenContext.create(16, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=context.Stream()):
        result = ops.linear(x, weight)
    x.normal_()
    graph.replay()
    assert_product(result, x, weight)
    graph.reset()
    return planned_multiprocessors()


def test_a_first_call_can_be_captured_on_its_stream(tmp_path):
    assert in_new_process(tmp_path, capture_in_a_green_context).value == 16
