"""Convolution and linear layers. They add no state, so a `torch.nn` layer can change class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from naiad._convolution import convolve, convolve_transposed, convolve_with_named_padding

# These branch on their arguments, so `torch.fx` records each as one call.
torch.fx.wrap("convolve")
torch.fx.wrap("convolve_transposed")
torch.fx.wrap("convolve_with_named_padding")

_linear = torch.ops.triton.linear


class _Conv(nn.modules.conv._ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        stride, dilation, groups = list(self.stride), list(self.dilation), self.groups
        if self.padding_mode != "zeros":
            padded = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            return convolve(padded, weight, bias, stride, [0] * len(stride), dilation, groups)
        if isinstance(self.padding, str):
            return convolve_with_named_padding(
                input, weight, bias, stride, self.padding, dilation, groups
            )
        else:  # TorchScript compiles only the branch that suits the padding's type.
            return convolve(input, weight, bias, stride, list(self.padding), dilation, groups)


class _ConvTranspose(nn.modules.conv._ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        assert isinstance(self.padding, tuple)
        stride, padding, dilation = list(self.stride), list(self.padding), list(self.dilation)
        extra = self._output_padding(
            input, output_size, stride, padding, list(self.kernel_size), len(stride), dilation
        )
        return convolve_transposed(
            input, self.weight, self.bias, stride, padding, extra, self.groups, dilation
        )


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d` on Naiad's kernels."""


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d` on Naiad's kernels."""


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d` on Naiad's kernels."""


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` on Naiad's kernels."""


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` on Naiad's kernels."""


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` on Naiad's kernels."""


class Linear(nn.Linear):
    """`torch.nn.Linear` on Naiad's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias)


REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Conv1d: Conv1d,
    nn.Conv2d: Conv2d,
    nn.Conv3d: Conv3d,
    nn.ConvTranspose1d: ConvTranspose1d,
    nn.ConvTranspose2d: ConvTranspose2d,
    nn.ConvTranspose3d: ConvTranspose3d,
    nn.Linear: Linear,
}
