"""Scripted and traced models, run in a new process that loads the library and no Python package."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import naiad
from support.network import Network, assert_step

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
    pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning"),
]

PROGRAM = """
import sys, torch
library, folder = sys.argv[1:]
torch.ops.load_library(library)
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.deterministic = True  # Shares the kernels of the other tests of Network.
images = torch.load(f"{folder}/images.pt").requires_grad_()
steps = []
for name in ("scripted", "traced"):
    model = torch.jit.load(f"{folder}/{name}.pt", map_location=images.device)
    for _ in range(3):  # The executor optimises a graph after it has profiled it.
        result = model(images)
        grads = torch.autograd.grad(result.square().sum(), [images, *model.parameters()])
        steps.append([result.detach(), *grads])
assert "naiad" not in sys.modules
torch.save(steps, f"{folder}/steps.pt")
"""


def test_saved_models_train_in_a_new_process(device: str, tmp_path: Path) -> None:
    network = Network()
    torch.jit.script(network).save(tmp_path / "scripted.pt")
    traced = torch.jit.trace(network, torch.randn(5, 3, 13, 11))
    traced.save(tmp_path / "traced.pt")
    images = torch.randn(7, 3, 18, 15, device=device)
    torch.save(images, tmp_path / "images.pt")

    command = [sys.executable, "-c", PROGRAM, naiad.library_path(), str(tmp_path)]
    subprocess.run(command, check=True, timeout=300)

    steps = torch.load(tmp_path / "steps.pt")
    assert len(steps) == 6
    for actual in steps:
        assert_step(actual, network, images)


def test_an_error_inside_a_script_keeps_its_message() -> None:
    with pytest.raises(RuntimeError, match="triton::conv_fprop: data: expected 3 channels"):
        torch.jit.script(Network())(torch.ones(1, 4, 9, 9))
