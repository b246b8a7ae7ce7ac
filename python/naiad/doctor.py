"""`python -m naiad doctor`: what Naiad finds on this machine, and whether each operator works."""

import argparse
import platform
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from naiad._library import control, library_path

# TF32, which convolutions use by default, has the widest limit of float32.
_LIMIT = 5e-4

_Check = tuple[str, Callable[[], Tensor], Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def _checks(device: str) -> Iterator[_Check]:
    """Each operator's name, a call of it, and the result in float64."""
    shapes = [(2, 8, 12, 12), (16, 8, 3, 3), (2, 16, 12, 12), (5, 64), (24, 64), (24, 64)]
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(shape, generator=generator) for shape in shapes]
    x, w, dy, rows, w1, w2 = (tensor.double() for tensor in drawn)
    output = F.conv2d(x, w, padding=1)
    dx, dw = conv2d_input(x.shape, w, dy, padding=1), conv2d_weight(x, w.shape, dy, padding=1)
    crsk, steps, geometry = w.permute(1, 2, 3, 0), (1, 1, 1, 1), ([1, 1], [1, 1], [1, 1], 1)

    def check(name: str, expected: Tensor, *arguments: Any) -> _Check:
        def call() -> Tensor:
            moved = [a.float().to(device) if isinstance(a, Tensor) else a for a in arguments]
            return getattr(torch.ops.triton, name)(*moved)

        return name, call, expected

    yield check("conv_fprop", output, x, crsk, None, *steps)
    yield check("conv_bprop", dx, dy, crsk, None, *x.shape[2:], *steps)
    yield check("conv_wgrad", dw.permute(1, 2, 3, 0), x, dy, None, *w.shape[2:], *steps)
    yield check("conv", output, x, w, None, *geometry)
    yield check("conv_input_grad", dx, dy, w, x.shape, *geometry)
    yield check("conv_weight_grad", dw, x, dy, w.shape, *geometry)
    yield check("linear", rows @ w1.T, rows, w1)
    yield check("gated_proj", F.silu(rows @ w1.T) * (rows @ w2.T), rows, w1, w2)


def _try_operators(device: str) -> int:
    """Returns how many failed."""
    failures = 0
    print(f"\nOperators on {device}, with their error against float64:")
    for name, call, expected in _checks(device):
        try:
            error = ((call().cpu() - expected).norm() / expected.norm()).item()
            works, detail = error <= _LIMIT, f"{error:.1e}"
        except RuntimeError as fault:
            works, detail = False, str(fault)
        print(f"  {name:<18}{'ok' if works else 'FAILED':<8}{detail}", flush=True)
        failures += not works
    return failures


def _describe(part: dict[str, Any]) -> str:
    if "error" in part:
        return f"not usable: {part['error']}"
    return ", ".join(str(part[key]) for key in ("name", "version", "path") if part.get(key))


def _outlook(gpu: dict[str, Any]) -> str:
    if "error" in gpu:
        return "enable() and patch() leave this GPU with PyTorch."
    if gpu["is_hopper"]:
        return (
            "Naiad has tuned kernels for this GPU. Expect most convolutions to be faster than "
            "cuDNN's, and large products to be level with cuBLAS."
        )
    return (
        "Naiad has tensor-core kernels for this GPU, but has timed them only on an H100. "
        "Start with enable(), which takes only the shapes where they win here."
    )


def run(args: argparse.Namespace) -> int:
    """Returns 1 if an operator fails on a device that torch sees. No GPU is no fault."""
    found = control("doctor")
    gpus = {
        f"cuda:{index}": f"{_describe(gpu)}\n{'':<8}{_outlook(gpu)}"
        for index, gpu in enumerate(found["gpus"])
    }
    facts = {
        "Naiad": f"{found['version']}, {library_path()}",
        "Python": platform.python_version(),
        "torch": f"{torch.__version__}, sees {torch.cuda.device_count()} GPUs",
        "CPU": f"{_describe(found['cpu'])}, {torch.get_num_threads()} threads",
        "NVRTC": _describe(found["nvrtc"]),
        "Driver": _describe(found["driver"]),
        **(gpus or {"GPU": "none"}),
        "Cache": _describe(found["cache"]),
    }
    for subject, fact in facts.items():
        print(f"{subject:<8}{fact}", flush=True)

    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    failures = sum(map(_try_operators, devices))
    print(f"\n{failures} checks failed." if failures else "\nEvery operator works.")
    return int(failures > 0)
