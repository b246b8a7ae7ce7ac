"""Results and gradients against float64, in every type, layout and activation."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from support.calls import (
    LAYER,
    SAMPLES,
    Call,
    Convolution,
    check_gradients,
    check_value,
    gated_proj,
    linear,
    operator_of,
    ops,
    with_residual,
)
from support.memory import LAYOUTS, Layout, channels_last, poisoned
from support.processes import in_new_process
from support.reference import ACTIVATIONS
from support.targets import Target, assert_accurate, relative_error

GEOMETRIES = {
    "1d": Convolution((3, 10, 67), 12, 5, stride=2, padding=3, dilation=2),
    "3d": Convolution((2, 6, 7, 9, 8), 10, (2, 3, 3), (1, 2, 1), (1, 0, 2), (2, 1, 1)),
    "wide": Convolution((2, 72, 13, 15), 80, 3, padding=1),
    "pointwise": Convolution((3, 40, 9, 8), 72, 1),
    "stem": Convolution((2, 3, 33, 31), 24, 7, stride=2, padding=3),
    "patches": Convolution((2, 3, 24, 32), 20, 8, stride=8),
    "grouped": Convolution((2, 24, 10, 11), 36, 3, padding=1, groups=3),
    "depthwise": Convolution((2, 12, 15, 14), 24, 3, stride=2, padding=1, groups=12),
    "overpadded": Convolution((2, 8, 5, 6), 12, 2, padding=4),
}
FORWARD = [LAYER.fprop(), LAYER.forward(), linear((3, 7, 40), 24), gated_proj((3, 7, 40), 24)]


@pytest.mark.parametrize("call", SAMPLES, ids=operator_of)
def test_every_operator_in_every_type(call: Call, target: Target) -> None:
    check_gradients(call, target)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometry(name: str, precision: str, device: str) -> None:
    check_gradients(GEOMETRIES[name].forward(), Target(device, precision))


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("call", FORWARD[1:], ids=operator_of)
def test_activation(call: Call, activation: str, precision: str, device: str) -> None:
    check_gradients(call.changed(activation=activation), Target(device, precision))


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
@pytest.mark.parametrize("call", FORWARD, ids=operator_of)
def test_layout(call: Call, layout: Layout, device: str) -> None:
    check_gradients(call, Target(device, "bfloat16"), layout)


@pytest.mark.parametrize("activation", ["identity", "relu", "silu"])
@pytest.mark.parametrize("call", FORWARD[1:3], ids=operator_of)
def test_residual(call: Call, activation: str, target: Target) -> None:
    check_gradients(with_residual(call.changed(activation=activation)), target)


@pytest.mark.parametrize("call", FORWARD[1:3], ids=operator_of)
def test_a_residual_has_any_strides_and_is_rounded_once(call: Call, device: str) -> None:
    call, target = with_residual(call.changed(activation="relu")), Target(device, "bfloat16")
    tensors = call.tensors(target)
    for layout in [*LAYOUTS, lambda residual: residual[:1].expand_as(residual)]:
        changed = tensors | {"residual": layout(tensors["residual"])}
        expected = call.expected(changed)
        one_rounding = relative_error(expected.bfloat16(), expected)
        assert_accurate(check_value(call, target, changed), expected, 1.01 * one_rounding)


@pytest.mark.parametrize("x", [(72,), (1, 72), (300, 72), (2, 3, 5, 72)], ids=str)
def test_leading_dimensions(x: tuple[int, ...], device: str) -> None:
    check_gradients(linear(x, 136), Target(device))
    check_gradients(gated_proj(x, 136), Target(device))


@pytest.mark.parametrize("biases", [(), ("b1",), ("b2",)], ids=str)
def test_each_bias_of_the_gate_is_optional(biases: tuple[str, ...], device: str) -> None:
    check_gradients(gated_proj((3, 7, 40), 24, biases=biases), Target(device))


def test_gate_weights_may_be_halves_of_one_tensor(device: str) -> None:
    call, target = gated_proj((21, 40), 24, biases=()), Target(device)
    w1, w2 = target.randn(48, 40, scale=0.2).chunk(2)
    check_value(call, target, {"x": target.randn(21, 40), "w1": w1, "w2": w2})


def test_the_gate_is_rounded_once(device: str) -> None:
    call, target = gated_proj((256, 40), 24), Target(device, "bfloat16")
    tensors = call.tensors(target)
    expected = call.expected(tensors)
    one_rounding = relative_error(expected.bfloat16(), expected)
    assert_accurate(call.run(tensors), expected, 1.01 * one_rounding)


@pytest.mark.parametrize("call", SAMPLES[:6], ids=operator_of)
def test_channels_last_gives_channels_last(call: Call, device: str) -> None:
    target = Target(device)
    tensors = call.tensors(target)
    assert call.run(tensors).is_contiguous()
    first = next(iter(tensors))
    result = check_value(call, target, tensors | {first: channels_last(tensors[first])})
    form = torch.contiguous_format if call.operator == "conv_wgrad" else torch.channels_last
    assert result.is_contiguous(memory_format=form)


def test_channels_last_in_three_dimensions(device: str) -> None:
    call, target = GEOMETRIES["3d"].forward(), Target(device)
    result = check_value(call, target, call.tensors(target, channels_last))
    assert result.is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize("call", [*FORWARD, LAYER.bprop(), LAYER.wgrad()], ids=operator_of)
def test_a_bias_with_no_elements_is_none(call: Call, device: str) -> None:
    tensors = call.tensors(Target(device))
    name = "b1" if call.operator == "gated_proj" else "bias"
    expected = call.expected({key: value for key, value in tensors.items() if key != name})
    for place in ("cpu", "meta", device):
        empty = torch.empty(0, dtype=torch.int32, device=place)
        assert_accurate(call.run(tensors | {name: empty}), expected, 1e-5)
        with torch.inference_mode():
            assert_accurate(call.run(tensors | {name: empty}), expected, 1e-5)


@pytest.mark.parametrize("call", [LAYER.bprop(), LAYER.wgrad()], ids=operator_of)
def test_the_forward_bias_does_not_enter_a_gradient(call: Call, device: str) -> None:
    target = Target(device)
    check_value(call, target, call.tensors(target) | {"bias": target.randn(LAYER.channels)})


def test_one_value_stands_for_every_axis(device: str) -> None:
    call, target = GEOMETRIES["grouped"].forward(), Target(device)
    tensors = call.tensors(target)
    result = ops.conv(*tensors.values(), [1], [1], [1], 3)
    assert_accurate(result, call.expected(tensors), target.limit)


@pytest.mark.gpu
@pytest.mark.parametrize("spelling", ["allow_tf32", "fp32_precision"])
@pytest.mark.parametrize("switched_on", ["conv", "linear"])
def test_each_tf32_switch_governs_its_own_operators(switched_on: str, spelling: str) -> None:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    for call in (GEOMETRIES["wide"].forward(), linear((600, 72), 136)):
        on = call.operator == switched_on
        if spelling == "allow_tf32":
            (cudnn if call.operator == "conv" else matmul).allow_tf32 = on
        else:
            switch = cudnn.conv if call.operator == "conv" else matmul
            switch.fp32_precision = "tf32" if on else "ieee"
        tensors = call.tensors(Target("cuda"))
        error = relative_error(call.run(tensors), call.expected(tensors))
        assert 1e-5 < error <= 5e-4 if on else error <= 1e-5


def errors_with_tf32_allowed() -> list[float]:
    target = Target("cuda", "tf32").select()
    calls = [GEOMETRIES["wide"].forward(), linear((600, 72), 136)]
    pairs = [(call, call.tensors(target)) for call in calls]
    return [relative_error(call.run(tensors), call.expected(tensors)) for call, tensors in pairs]


@pytest.mark.gpu
def test_nvidias_override_turns_tf32_off(tmp_path: Path) -> None:
    outcome = in_new_process(tmp_path, errors_with_tf32_allowed, NVIDIA_TF32_OVERRIDE="0")
    assert max(outcome.value) <= 1e-5


@pytest.mark.parametrize("faked", [pytest.param(False, marks=pytest.mark.gpu), True])
def test_float64_on_a_gpu_is_contiguous_as_pytorchs_is(faked: bool) -> None:
    with FakeTensorMode() if faked else nullcontext():
        for dtype in (torch.float32, torch.float64):
            form = {"device": "cuda", "dtype": dtype, "memory_format": torch.channels_last}
            x, weight = torch.empty(2, 8, 5, 6, **form), torch.empty(16, 8, 3, 3, **form)
            result = ops.conv(x, weight, None, [1], [0], [1], 1)
            assert result.is_contiguous() == (dtype == torch.float64)
            assert faked or result.stride() == torch.conv2d(x, weight).stride()


@pytest.mark.parametrize("elements", [1000, 1 << 22])
def test_the_tests_do_run_on_poisoned_memory(elements: int, device: str) -> None:
    torch.zeros(elements, device=device)
    with poisoned(device):
        fresh = torch.empty(elements, dtype=torch.bfloat16, device=device)
    assert fresh.isnan().all()
