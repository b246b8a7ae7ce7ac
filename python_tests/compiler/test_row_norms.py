"""RMS normalisation of a few rows moves into the products that read it, and nothing else does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from naiad.compiler import _row_norms
from support.compiling import Formula, check, randomise

WIDTH = 64


@pytest.fixture(autouse=True)
def _inference_on_every_device(monkeypatch):
    monkeypatch.setattr(_row_norms, "DEVICES", {"cpu", "cuda"})
    with torch.no_grad():
        yield


def norms_left(function, x, norm=None, **options):
    layers = {name: nn.Linear(WIDTH, WIDTH if name == "q" else 24) for name in "qkv"}
    model = Formula(function, norm=norm or nn.RMSNorm(WIDTH, 0.25), **layers)
    return check(randomise(model).to(x), [x], **options).calls()["rsqrt"]


def projections(layers, x):
    h = layers.norm(x)
    return layers.q(h), F.silu(layers.k(h)) * layers.v(h)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "norm",
    [lambda: nn.RMSNorm(WIDTH, 0.25, False), lambda: None, lambda: LlamaRMSNorm(WIDTH, 0.25)],
    ids=["unscaled", "scaled", "written out"],
)
@pytest.mark.parametrize("rows", [1, 2])
def test_it_rides_in_each_product(device, dtype, norm, rows):
    assert norms_left(projections, torch.randn(rows, 1, WIDTH).to(device, dtype), norm()) == 0


def test_with_inductors_code_around_it(device):
    def layer(layers, x):
        return projections(layers, x + layers.q(x.sin()))

    assert norms_left(layer, torch.randn(1, 1, WIDTH, device=device), generate_code=True) == 0


def inverse_root(x, dim=-1, power=2):
    return (x.pow(power).mean(dim, keepdim=True) + 0.25).rsqrt()


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (projections, 9),
        (lambda it, x: (it.q(h := it.norm(x)), h), 1),
        (lambda it, x: it.q(h := it.norm(x)) + h, 1),
        (lambda it, x: it.q(x * inverse_root(x, dim=0)), 2),
        (lambda it, x: it.q(x * inverse_root(x, power=4)), 1),
        (lambda it, x: it.q(x * inverse_root(x + 1)), 1),
        (lambda it, x: it.q(x * inverse_root(x) * x), 2),
        (lambda it, x: it.q(x * inverse_root(x) * 3), 1),
        (lambda it, x: it.q(x * inverse_root(x) * x[:, :1]), 2),
        (lambda it, x: F.linear(it.norm(x).view(2, -1), it.q.weight[:, ::2].clone()), 1),
    ],
)
def test_what_only_resembles_it_stays(device, function, rows):
    assert norms_left(function, torch.randn(rows, WIDTH, device=device)) == 1
