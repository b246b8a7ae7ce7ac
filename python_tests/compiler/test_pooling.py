"""Max pooling of channels-last tensors, and its gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.compiling import check, randomise, recorded


def images(device, batch=2):
    return torch.randn(batch, 16, 12, 9).to(device, memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "pool",
    [
        *(nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2), nn.MaxPool2d(3, 2, ceil_mode=True)),
        *(nn.MaxPool2d(3, 1, 1), nn.MaxPool2d((1, 5), (3, 2), (0, 2))),
    ],
    ids=repr,
)
def test_it_normalises_as_it_loads(device, pool):
    model = randomise(nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), pool)).to(
        device
    )
    graphs = check(model, [images(device)])
    assert graphs.calls(0)["_pointwise"] == 0
    assert not [name for name in graphs.calls() if "max_pool" in name]


def test_it_breaks_ties_as_eager_does(device):
    model = nn.Sequential(nn.BatchNorm2d(16), nn.MaxPool2d(3, 2, 1)).to(device)
    x = images(device).round()
    assert not [name for name in check(model, [x]).calls() if "max_pool" in name]


@pytest.mark.parametrize("activation", [torch.neg, torch.relu], ids=lambda it: it.__name__)
def test_it_keeps_nan_and_indices(device, activation):
    def pooled(x):
        return F.max_pool2d(activation(x - 1), 3, 2, 1, return_indices=True)

    x = images(device)
    x[x > 2.2] = torch.nan
    with recorded(generate_code=True) as graphs:
        result = torch.compile(pooled, backend="naiad")(x)
    assert not graphs.calls()["_low_memory_max_pool_with_offsets"]
    torch.testing.assert_close(result, pooled(x), equal_nan=True)


@pytest.mark.parametrize(
    "pool",
    [nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(3, 1, 1), nn.MaxPool2d((2, 3), (4, 2), ceil_mode=True)],
    ids=repr,
)
def test_the_gradients_phases_are_stored_where_they_belong(device, pool):
    def gradient(run, x, grad):
        return torch.autograd.grad(run(x), x, grad)[0]

    with recorded(generate_code=True) as graphs:
        compiled = torch.compile(lambda x: pool(x), backend="naiad")
        for batch in (3, 5):
            x = images(device, batch).requires_grad_()
            torch._dynamo.mark_dynamic(x, 0)
            # Whole numbers add up alike in any order, and an infinity must reach one input only.
            grad = torch.randint_like(pool(x), -9, 9)
            grad[1, 2, 1, 1] = torch.inf
            assert torch.equal(gradient(compiled, x, grad), gradient(pool, x, grad))
    assert len(graphs.modules) == 2 and graphs.calls(1)["_interleave"] == 1
