"""A call that repeats an earlier one takes a short way, which must see all that has changed."""

import threading

import pytest
import torch
import torch.nn.functional as F

from support.calls import SAMPLES, Call, check_gradients, check_value, operator_of, ops
from support.memory import LAYOUTS, poisoned
from support.targets import Target, assert_accurate, relative_error


@pytest.mark.parametrize("call", SAMPLES, ids=operator_of)
def test_other_tensors_in_each_layout(call: Call, device: str) -> None:
    target = Target(device)
    for layout in (*LAYOUTS, *LAYOUTS):
        check_value(call, target, call.tensors(target, layout))


@pytest.mark.parametrize("call", SAMPLES, ids=operator_of)
def test_calls_with_and_without_gradients_in_turn(call: Call, device: str) -> None:
    for _ in range(2):
        check_gradients(call, Target(device))
        check_value(call, Target(device))


def test_two_tensors_after_one_that_was_passed_twice(device: str) -> None:
    x, other = Target(device).randn(2, 16, 16)
    for first, second in ((x, x), (x, x), (x, other), (other, x), (x, x)):
        with poisoned(device):
            result = ops.linear(first, second)
        assert_accurate(result, first.double() @ second.double().T, 1e-5)


def test_arguments_that_are_no_tensors(device: str) -> None:
    x, weight = Target(device).randn(2, 3, 9), Target(device).randn(4, 3, 3)
    # These have results of one size.
    geometries = [([1], [1], [1]), ([1], [2], [2]), ([2], [5], [1])]
    for geometry in geometries * 2:
        exact = F.conv1d(x.double(), weight.double(), None, *geometry)
        for name, activate in (("relu", F.relu), ("relu6", F.relu6), ("tanh", F.tanh)):
            assert_accurate(ops.conv(x, weight, None, *geometry, 1, name), activate(exact), 1e-5)


def test_storage_that_shrank_since_the_last_call(device: str) -> None:
    x, weight = Target(device).randn(4, 16), Target(device).randn(8, 16)
    for _ in range(2):
        ops.linear(x, weight)
    weight.untyped_storage().resize_(weight.nbytes // 2)
    with pytest.raises(RuntimeError, match=f"weight: expected {weight.nbytes} bytes of storage"):
        ops.linear(x, weight)


@pytest.mark.gpu
def test_tf32_that_was_switched_since_the_last_call() -> None:
    x, weight = Target("cuda").randn(2, 512, 512)
    exact = x.double() @ weight.double().T
    for precision in ("tf32", "tf32", "float32", "float32", "tf32"):
        Target("cuda", precision).select()
        assert (relative_error(ops.linear(x, weight), exact) > 1e-5) == (precision == "tf32")


def test_a_thread_after_another(device: str) -> None:
    x, weight = Target(device).randn(2, 16, 16)
    results = [ops.linear(x, weight) for _ in range(2)]
    thread = threading.Thread(target=lambda: results.extend(ops.linear(x, x) for _ in range(2)))
    thread.start()
    thread.join()
    exact = [x.double() @ it.double().T for it in (weight, weight, x, x)]
    assert_accurate(torch.stack(results), torch.stack(exact), 1e-5)
