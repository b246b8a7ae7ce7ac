"""Inputs of the kinds on which kernel libraries give wrong numbers."""

import pytest
import torch

from support.calls import (
    LAYER,
    SAMPLES,
    Call,
    Convolution,
    assert_gradients,
    check_gradients,
    check_value,
    each_operator,
    expected_gradients,
    gated_proj,
    linear,
    operator_of,
    trainable,
)
from support.memory import channels_last, offset, poisoned, window
from support.targets import Target, assert_accurate

# Sizes that let the fastest kernels use their widest accesses.
ALIGNED = Convolution((2, 32, 16, 16), 64, 3, padding=1)
ALIGNED_CALLS = each_operator(ALIGNED, (256, 128), 128)[3:]


@pytest.mark.parametrize("call", ALIGNED_CALLS, ids=operator_of)
def test_each_operand_misaligned_after_an_aligned_call(call: Call, device: str) -> None:
    target = Target(device, "bfloat16")
    tensors = call.tensors(target)
    check_value(call, target, tensors)
    for name, tensor in tensors.items():
        check_value(call, target, tensors | {name: offset(tensor)})


def test_an_operand_that_starts_inside_an_element() -> None:
    call, target = linear((21, 40), 24), Target("cpu")
    tensors = call.tensors(target)
    x = torch.frombuffer(bytearray(1 + tensors["x"].nbytes), dtype=torch.float32, offset=1)
    check_value(call, target, tensors | {"x": x.view(21, 40).copy_(tensors["x"])})


@pytest.mark.parametrize("call", ALIGNED_CALLS, ids=operator_of)
def test_aligned_views_inside_a_buffer_of_nan(call: Call, device: str) -> None:
    target = Target(device, "bfloat16")
    check_value(call, target, call.tensors(target, window))


@pytest.mark.parametrize(
    "call", each_operator(Convolution((0, 8, 11, 10), 16, 3), (3, 0, 40), 24), ids=operator_of
)
def test_an_empty_batch(call: Call, device: str) -> None:
    """Results are empty, and sums over the batch are exactly 0."""
    check_gradients(call, Target(device))


@pytest.mark.parametrize("activation", ["identity", "relu", "gelu"])
@pytest.mark.parametrize("shape", [(5, 0, 24), (5, 40, 0)], ids=["no-inputs", "no-outputs"])
def test_no_features(shape: tuple[int, int, int], activation: str, device: str) -> None:
    rows, depth, columns = shape
    check_gradients(linear((rows, depth), columns, activation, bias=columns > 0), Target(device))
    for biases in ((), ("b2",), ("b1", "b2")) if columns else ((),):
        check_gradients(gated_proj((rows, depth), columns, activation, biases), Target(device))


def test_no_input_features_gives_exactly_the_bias(target: Target) -> None:
    call = linear((5, 0), 24)
    tensors = call.tensors(target)
    assert torch.equal(check_value(call, target, tensors), tensors["bias"].expand(5, 24))


def test_no_input_channels_gives_exactly_the_bias(device: str) -> None:
    call = Convolution((2, 0, 5, 5), 6, 3).forward()
    tensors = call.tensors(Target(device))
    with poisoned(device):
        result = call.run(tensors)
    assert torch.equal(result, tensors["bias"].view(6, 1, 1).expand(2, 6, 3, 3))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "layer",
    [
        Convolution((2, 16, 14, 15), 32, 1, stride=3),
        Convolution((2, 16, 14, 15), 32, 2, stride=2, dilation=2),
    ],
    ids=["1x1-stride-3", "2x2-stride-2-dilation-2"],
)
def test_exactly_zero_where_no_tap_reaches(layer: Convolution, precision: str, device: str) -> None:
    call, target = layer.input_grad(), Target(device, precision)
    tensors = call.tensors(target)
    unreached = call.expected(tensors) == 0
    assert unreached.sum() > unreached.numel() / 2
    for grad in (tensors["grad_output"], channels_last(tensors["grad_output"])):
        result = check_value(call, target, tensors | {"grad_output": grad})
        assert not result.cpu()[unreached].any()


def test_two_image_sizes_with_one_output_size(device: str) -> None:
    layers = [Convolution((2, 4, size, size), 8, 5, stride=2) for size in (31, 32)]
    assert layers[0].output == layers[1].output
    for layer in layers * 2:
        check_gradients(layer.fprop(), Target(device))


@pytest.mark.parametrize("rows", [6, 150])
def test_nan_in_every_other_row(rows: int, target: Target) -> None:
    for call in (linear((rows, 33), 96), gated_proj((rows, 33), 96)):
        tensors = call.tensors(target)
        tensors["x"][1::2] = torch.nan
        result = call.run(tensors)
        assert_accurate(result[::2], call.expected(tensors)[::2], target.limit)
        assert result[1::2].isnan().all()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("layer", [LAYER, Convolution((3, 32, 7, 7), 64, 3, padding=1)])
def test_one_image_of_nan(layer: Convolution, precision: str, device: str) -> None:
    target = Target(device, precision)
    for call in (layer.forward("relu"), layer.input_grad()):
        tensors = call.tensors(target)
        next(iter(tensors.values()))[1] = torch.nan
        result = call.run(tensors)
        assert_accurate(result[::2], call.expected(tensors)[::2], target.limit)
        assert result[1].isnan().all()


@pytest.mark.parametrize("source", ["sum", "cat"])
@pytest.mark.parametrize("call", SAMPLES, ids=operator_of)
def test_a_gradient_that_is_a_view(call: Call, source: str, device: str) -> None:
    target = Target(device)
    tensors = trainable(call.tensors(target))
    result = call.run(tensors)
    if source == "sum":
        loss, grad = result.sum(), torch.ones_like(result)
    else:
        joined = torch.cat([result.detach(), result], dim=1)
        weights = target.randn(*joined.shape)
        loss, grad = (joined * weights).sum(), weights.chunk(2, dim=1)[1]
    actual = torch.autograd.grad(loss, list(tensors.values()))
    assert_gradients(call, target, actual, expected_gradients(call, tensors, result, grad))


@pytest.mark.parametrize("call", SAMPLES[3:], ids=operator_of)
def test_operands_with_strides_of_zero(call: Call, device: str) -> None:
    target = Target(device)
    tensors = call.tensors(target)
    check_value(call, target, {name: t[:1].expand(t.shape) for name, t in tensors.items()})


def test_an_operand_that_is_negated_lazily(device: str) -> None:
    call, target = linear((3, 7, 40), 24), Target(device)
    tensors = call.tensors(target)
    check_value(call, target, tensors | {"x": torch._neg_view(tensors["x"])})


@pytest.mark.parametrize(
    "call",
    [Convolution((37, 8, 19, 21), 8, 3).weight_grad(), linear((24, 20_001), 24)],
    ids=operator_of,
)
def test_the_tuning_call_of_a_split_sum(call: Call, device: str) -> None:
    """Trials run on the call's own result, so a kernel that added to it would be found out."""
    torch.backends.cudnn.benchmark = True
    target = Target(device)
    tensors = call.tensors(target)
    first, second = (check_value(call, target, tensors) for _ in range(2))
    assert_accurate(first, second, target.limit)
