"""`naiad.nn` beside `torch.nn`."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import naiad
from support.models import assert_same_function, products, script, trace
from support.targets import assert_accurate

LAYERS = [
    ("Conv1d", (4, 6, 3), {"stride": 2, "padding": 2, "padding_mode": "circular"}, (2, 4, 11)),
    ("Conv2d", (4, 6, (3, 2)), {"padding": "same", "bias": False}, (2, 4, 7, 8)),
    ("Conv2d", (4, 6, 4), {"padding": "same", "padding_mode": "reflect"}, (4, 7, 8)),
    ("Conv3d", (4, 6, 2), {"groups": 2, "dilation": 2, "padding": 1}, (2, 4, 5, 6, 7)),
    ("ConvTranspose1d", (4, 6, 3), {"stride": 2, "output_padding": 1}, (4, 9)),
    ("ConvTranspose2d", (4, 6, 3), {"stride": 2, "padding": 1, "groups": 2}, (2, 4, 5, 6)),
    ("ConvTranspose3d", (4, 2, 2), {"bias": False}, (1, 4, 3, 4, 5)),
    ("Linear", (12, 7), {}, (2, 3, 12)),
]

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*torch.jit")


@pytest.fixture(params=LAYERS, ids=lambda entry: entry[0])
def twins(request):
    """Naiad's layer, PyTorch's with the same state, and an input."""
    name, sizes, options, shape = request.param
    ours, theirs = (getattr(module, name)(*sizes, **options) for module in (naiad.nn, nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs, torch.randn(shape)


def test_a_layer_equals_pytorchs(twins, device):
    ours, theirs, x = twins
    assert_same_function(ours.to(device), theirs, x.to(device))
    assert "aten" not in products(ours, x.to(device))


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


CAPTURES = {
    "script": lambda layer, x: reloaded(script(layer)),
    "trace": lambda layer, x: reloaded(trace(layer, x)),
    "fx": lambda layer, x: torch.fx.symbolic_trace(nn.Sequential(layer)),
    "export": lambda layer, x: torch.export.export(layer, (x,)).module(),
    "compile": lambda layer, x: torch.compile(
        layer, fullgraph=True, dynamic=True, backend="aot_eager"
    ),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_layer_can_be_captured(twins, capture):
    ours, theirs, x = twins
    torch.compiler.reset()
    assert_same_function(CAPTURES[capture](ours, x), theirs, x)


def test_a_transposed_layer_takes_an_output_size():
    ours, theirs = naiad.nn.ConvTranspose2d(3, 2, 3, 2), nn.ConvTranspose2d(3, 2, 3, 2)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(1, 3, 4, 4)
    assert_accurate(ours(x, [10, 9]), theirs.double()(x.double(), [10, 9]), 1e-5)


def test_autocast_gives_pytorchs_type(twins):
    ours, theirs, x = twins
    with torch.autocast("cpu", torch.bfloat16):
        assert ours(x).dtype == theirs(x).dtype == torch.bfloat16
        ours.weight = nn.Parameter(ours.weight.bfloat16())
        assert ours(x).dtype == torch.bfloat16


ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


class EagerMLP(nn.Module):
    def __init__(self, activation="silu", bias=False):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(16, 40, bias), nn.Linear(16, 40, bias)
        self.down_proj, self.activation = nn.Linear(40, 16, bias), activation

    def forward(self, x):
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_mlp_is_two_calls(activation, device):
    bias = activation != "silu"
    ours, theirs = naiad.nn.GatedMLP(16, 40, activation, bias), EagerMLP(activation, bias)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 16, device=device)
    assert_same_function(ours.to(device), theirs, x)
    assert products(ours, x) == {"gated_proj": 1, "linear": 1}


@pytest.mark.parametrize("capture", CAPTURES)
def test_gated_mlp_can_be_captured(capture):
    ours, theirs, x = naiad.nn.GatedMLP(16, 40), EagerMLP(), torch.randn(2, 3, 16)
    ours.load_state_dict(theirs.state_dict())
    assert_same_function(CAPTURES[capture](ours, x), theirs, x)


def test_gated_mlp_lists_the_activations():
    with pytest.raises(RuntimeError, match="identity, relu, silu, gelu, gelu_tanh, got 'swish'"):
        naiad.nn.GatedMLP(4, 8, "swish")
