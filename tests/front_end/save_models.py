"""Saves one model that uses every operator as `scripted.pt` and `traced.pt`, and its twin on
PyTorch's own operators as `reference.pt`.

Usage: save_models.py LIBRARY FOLDER
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Weights(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.crsk = nn.Parameter(torch.randn(3, 3, 3, 8) / 5)
        self.conv = nn.Conv2d(3, 8, 3)
        self.gate = nn.Linear(432, 21)
        self.up = nn.Linear(432, 21, bias=False)
        self.head = nn.Linear(21, 5)


class OnNaiad(Weights):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.conv.weight, self.conv.bias
        y = torch.ops.triton.conv_fprop(x, self.crsk, bias, 1, 1, 0, 0)
        y = y + torch.ops.triton.conv(x, weight, bias, [1, 1], [0, 0], [1, 1], 1, "silu")
        z = torch.ops.triton.conv_bprop(y, self.crsk, None, 12, 12, 1, 1, 0, 0)
        z = z + torch.ops.triton.conv_input_grad(
            y, weight, [4, 3, 12, 12], [1, 1], [0, 0], [1, 1], 1
        )
        z = torch.ops.triton.gated_proj(
            z.flatten(1), self.gate.weight, self.up.weight, "gelu", self.gate.bias
        )
        z = torch.ops.triton.linear(z, self.head.weight, self.head.bias)
        crsk_grad = torch.ops.triton.conv_wgrad(x, y, None, 3, 3, 1, 1, 0, 0)
        grad = torch.ops.triton.conv_weight_grad(x, y, [8, 3, 3, 3], [1, 1], [0, 0], [1, 1], 1)
        return torch.cat([z.flatten(), crsk_grad.flatten() / 400, grad.flatten() / 400])


class OnTorch(Weights):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.crsk.permute(3, 0, 1, 2)
        y = F.conv2d(x, weight, self.conv.bias) + F.silu(self.conv(x))
        z = F.conv_transpose2d(y, weight + self.conv.weight).flatten(1)
        z = self.head(F.gelu(self.gate(z)) * self.up(z))
        grad = F.conv2d(x.transpose(0, 1), y.transpose(0, 1)).transpose(0, 1) / 400
        return torch.cat([z.flatten(), grad.permute(1, 2, 3, 0).flatten(), grad.flatten()])


def main(library: str, folder: str) -> None:
    torch.ops.load_library(library)
    torch.jit.script(OnNaiad()).save(Path(folder, "scripted.pt"))
    torch.jit.trace(OnNaiad(), torch.randn(4, 3, 12, 12)).save(Path(folder, "traced.pt"))
    torch.jit.script(OnTorch()).save(Path(folder, "reference.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
