"""A model that uses all eight operators, in code that TorchScript and the compiler both take."""

import torch
from torch import Tensor, nn

from . import reference
from .calls import exact, trainable
from .targets import assert_accurate

_SHAPES = {
    "first": (3, 3, 3, 8),
    "first_bias": (8,),
    "second": (12, 4, 3, 3),
    "second_bias": (12,),
    "dense": (16, 48),
    "dense_bias": (16,),
    "gate": (10, 16),
    "up": (10, 16),
}


@torch.jit.script_if_tracing
def _images_like(x: Tensor, y: Tensor, z: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Scripted in a trace, which would otherwise keep the sizes that it saw."""
    y = torch.ops.triton.conv_input_grad(z, second, y.shape, [1], [2], [2], 2)
    return torch.ops.triton.conv_bprop(y, first, None, x.shape[2], x.shape[3], 2, 2, 1, 1)


class Network(nn.Module):
    """Takes `[B, 3, H, W]` of any size."""

    def __init__(self) -> None:
        super().__init__()
        for name, shape in _SHAPES.items():
            self.register_parameter(name, nn.Parameter(0.2 * torch.randn(shape)))

    def forward(self, x: Tensor) -> Tensor:
        y = torch.ops.triton.conv_fprop(x, self.first, self.first_bias, 2, 2, 1, 1)
        z = torch.ops.triton.conv(y, self.second, self.second_bias, [1], [2], [2], 2, "silu")
        images = _images_like(x, y, z, self.first, self.second)
        early = torch.ops.triton.conv_wgrad(images, y, None, 3, 3, 2, 2, 1, 1)
        late = torch.ops.triton.conv_weight_grad(y, z, [12, 4, 3, 3], [1], [2], [2], 2)
        rows = torch.cat([early.flatten(), early.flatten(), late.flatten()]).view(-1, 48) / 100
        rows = torch.ops.triton.linear(rows, self.dense, self.dense_bias, "gelu")
        return torch.ops.triton.gated_proj(rows, self.gate, self.up)

    def reference(self, x: Tensor, weights: dict[str, Tensor] | None = None) -> Tensor:
        """The same on PyTorch's own operators, in float64."""
        x, w = x.cpu().double(), weights or exact(dict(self.named_parameters()))
        steps = {"stride_h": 2, "stride_w": 2, "pad_h": 1, "pad_w": 1}
        geometry = {"stride": [1, 1], "padding": [2, 2], "dilation": [2, 2], "groups": 2}
        y = reference.conv_fprop(x, w["first"], w["first_bias"], **steps)
        z = reference.conv(y, w["second"], w["second_bias"], **geometry, activation="silu")
        back = reference.conv_input_grad(z, w["second"], y.shape, **geometry)
        images = reference.conv_bprop(back, w["first"], None, *x.shape[2:], **steps)
        early = reference.conv_wgrad(images, y, None, 3, 3, **steps)
        late = reference.conv_weight_grad(y, z, [12, 4, 3, 3], **geometry)
        rows = torch.cat([early.flatten(), early.flatten(), late.flatten()]).view(-1, 48) / 100
        rows = reference.linear(rows, w["dense"], w["dense_bias"], "gelu")
        return reference.gated_proj(rows, w["gate"], w["up"])


def step(model: nn.Module, images: Tensor) -> list[Tensor]:
    """The result, then the gradients of the images and of each parameter."""
    images = images.detach().requires_grad_()
    result = model(images)
    return [result, *torch.autograd.grad(result.square().sum(), [images, *model.parameters()])]


def assert_step(actual: list[Tensor], network: Network, images: Tensor) -> None:
    leaves = trainable(exact({"images": images, **dict(network.named_parameters())}))
    result = network.reference(leaves["images"], leaves)
    expected = [result, *torch.autograd.grad(result.square().sum(), list(leaves.values()))]
    for name, *pair in zip(["result", *leaves], actual, expected, strict=True):
        assert_accurate(*pair, 3e-5, name)


def assert_same_step(model: nn.Module, network: Network, images: Tensor) -> None:
    """Checks a model that was made from `network`, forward and backward, against float64."""
    assert_step(step(model, images), network, images)
