"""Common blocks are right, and leave Inductor none of their large tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code
from torchvision.models.resnet import Bottleneck
from torchvision.ops import SqueezeExcitation

from support.compiling import Formula, check, randomise, recorded

SHAPE = (4, 16, 12, 10)
# More than any weight has, and no more than any activation.
LARGE = 4 * 8 * 12 * 10


def conv(before=16, after=16, size=3, **options):
    return nn.Conv2d(before, after, size, padding=size // 2, **options)


def images(device, dtype=torch.float32, shape=SHAPE):
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(shape))
    return [torch.randn(shape).to(device, dtype, memory_format=layout or torch.contiguous_format)]


def bottlenecks():
    shortcut = nn.Sequential(conv(16, 32, 1, bias=False), nn.BatchNorm2d(32))
    return nn.Sequential(Bottleneck(16, 8, downsample=shortcut), Bottleneck(32, 8), conv(32, 8, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_inference_of_a_resnet_is_its_convolutions(device, dtype):
    graphs = check(randomise(bottlenecks()).eval().to(device, dtype), images(device, dtype))
    calls = graphs.calls()
    assert (calls["_fused_conv"], calls["conv"], calls["_pointwise"]) == (7, 1, 0)
    assert graphs.large_work(elements=8) == []


@torch.no_grad()
def test_an_untrained_norm_does_not_bias_the_sum_with_a_residual(device):
    """Its scale is just under 1, which would send every tie of two rounded values one way."""

    def stack(layers, x):
        for layer in layers.values():
            x = F.relu(layer(x) + x)
        return x

    blocks = {f"{i}": nn.Sequential(conv(size=1), nn.BatchNorm2d(16)) for i in range(16)}
    model = Formula(stack, **blocks).eval().to(device, torch.bfloat16)
    [x] = images(device, torch.bfloat16, (8, 16, 24, 24))
    with recorded():
        result = torch.compile(model, backend="naiad")(x)
    exact = model.double()(x.double())
    assert abs(result.double().norm() / exact.norm() - 1) < 1e-3


def test_training_a_resnet_takes_one_pass_for_each_normalisation(device):
    graphs = check(randomise(bottlenecks()).to(device), images(device), images(device))
    assert graphs.large_work(LARGE) == []
    # The two that are added share a pass. The last bias's gradient takes one.
    assert [graphs.calls(index)["_pointwise"] for index in (0, 1)] == [6, 7]


def test_training_under_autocast(device):
    check(randomise(bottlenecks()).to(device), images(device), autocast=torch.bfloat16)


@pytest.mark.parametrize(
    "activation",
    [
        *(nn.ReLU6(inplace=True), nn.Hardswish(), nn.SiLU(inplace=True), nn.Sigmoid(), nn.Tanh()),
        *(nn.GELU(), nn.GELU("tanh"), nn.LeakyReLU(0.2), nn.LeakyReLU(0.1, inplace=True)),
        *(nn.Hardtanh(-0.5, 1), nn.Hardsigmoid(), nn.Mish(), nn.PReLU(16)),
    ],
    ids=repr,
)
def test_activations(device, activation):
    model = nn.Sequential(conv(bias=False), nn.BatchNorm2d(16), activation, conv(bias=False))
    assert check(randomise(model).to(device), images(device)).large_work(LARGE) == []


def test_squeeze_and_excite(device):
    model = nn.Sequential(
        *(conv(groups=16), nn.BatchNorm2d(16), nn.SiLU()),
        *(SqueezeExcitation(16, 4, nn.SiLU), conv(size=1)),
    )
    assert check(randomise(model).to(device), images(device)).large_work(LARGE) == []


def test_group_norm_before_its_convolution(device):
    def block(layers, x):
        x = layers.first(x)
        return layers.conv(F.silu(layers.norm(x))) + x

    # On a GPU the norm's result is contiguous, and so would the block's be with such weights.
    model = Formula(block, first=conv(), norm=nn.GroupNorm(4, 16), conv=conv())
    model = randomise(model).to(device, memory_format=torch.channels_last)
    assert check(model, images(device)).large_work(LARGE) == []


def test_a_unet_level_in_three_dimensions(device):
    def level(layers, x):
        skip = F.leaky_relu(layers.norm(layers.first(x)))
        return layers.merge(torch.cat([layers.up(layers.down(skip)), skip], 1))

    model = Formula(
        level,
        first=nn.Conv3d(1, 8, 3, padding=1),
        norm=nn.InstanceNorm3d(8, affine=True),
        down=nn.Conv3d(8, 16, 3, 2, 1),
        up=nn.ConvTranspose3d(16, 8, 2, 2),
        merge=nn.Conv3d(16, 4, 1),
    )
    graphs = check(randomise(model).to(device), [torch.randn(2, 1, 4, 6, 8, device=device)])
    assert graphs.calls()["convolution"] == 0


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_upsampling_folds_into_the_next_filter(device, axes):
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1](4, 6, 3, padding=1)
    model = nn.Sequential(nn.Upsample(scale_factor=2), layer).to(device)
    graphs = check(model, [torch.randn(2, 4, *(5, 3, 4)[:axes], device=device)])
    assert graphs.calls()["_unsafe_index"] == 0


@torch.no_grad()
def test_a_convolution_in_one_dimension_activates_as_it_loads(device):
    def block(layers, x):
        x = layers.up(x)
        x = x + layers.first(F.leaky_relu(x, 0.1))
        return (x + layers.second(F.leaky_relu(x, 0.1))) / 3

    first, second = nn.Conv1d(8, 8, 3, dilation=3, padding=3), nn.Conv1d(8, 8, 7, padding=3)
    model = Formula(block, up=nn.ConvTranspose1d(4, 8, 4, 2, 1), first=first, second=second)
    graphs = check(model.to(device), [torch.randn(2, 4, 33, device=device)])
    assert graphs.calls()["_fused_conv"] == 3
    assert graphs.large_work(elements=9) == []


def test_a_convnext_block(device):
    def block(layers, x):
        y = layers.mlp(layers.norm(layers.conv(x).permute(0, 2, 3, 1)))
        return x + y.permute(0, 3, 1, 2) * layers.norm.weight.reshape(1, -1, 1, 1)

    mlp = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
    model = Formula(block, conv=conv(size=7, groups=16), norm=nn.LayerNorm(16), mlp=mlp)
    graphs = check(randomise(model).to(device), images(device))
    assert graphs.large_work(elements=4 * 64 * 12 * 10) == []


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_a_gated_mlp(device, training, bias):
    def mlp(layers, x):
        return x + layers.down(F.silu(layers.gate(x)) * layers.up(x))

    gate, up, down = nn.Linear(16, 48, bias), nn.Linear(16, 48, bias), nn.Linear(48, 16, bias)
    with torch.set_grad_enabled(training):
        model = Formula(mlp, gate=gate, up=up, down=down).to(device)
        graphs = check(model, [torch.randn(3, 20, 16, device=device)])
    assert graphs.large_work(elements=3 * 20 * 16) == []
    assert graphs.calls(0)["_fused_linear"] == 2


@pytest.mark.parametrize("gated", [False, True])
def test_one_of_several_mlps_stores_its_hidden_layer_again(device, gated):
    def mlp(layers, x):
        hidden = F.gelu(layers.gate(x))
        return x + layers.down(hidden * layers.up(x) if gated else hidden)

    def block():
        gate, up, down = (nn.Linear(*it, not gated) for it in ((8, 1024), (8, 1024), (1024, 8)))
        return Formula(mlp, gate=gate, up=up, down=down)

    model, hidden = nn.Sequential(block(), block(), block()).to(device), 4 * 300 * 1024
    graphs = check(model, [torch.randn(4, 300, 8, device=device)])
    saved = [it.meta["val"].numel() for it in graphs.modules[1].graph.find_nodes(op="placeholder")]
    assert saved.count(hidden) == 3 * (3 if gated else 2) - 1
    assert graphs.large_work(hidden) == []


@torch.no_grad()
@pytest.mark.parametrize("writes", [False, True], ids=["plain", "weight written"])
def test_a_narrowing_shortcut_runs_first(device, writes):
    def block(layers, x):
        x = layers.widen(x)
        y = layers.second(F.silu(layers.first(F.silu(x))))
        if writes:
            layers.shortcut.weight.mul_(y.mean())
        return y + layers.shortcut(x)

    layers = {"widen": conv(16, 32), "first": conv(32, 16), "second": conv()}
    model = Formula(block, **layers, shortcut=conv(32, 16, size=1)).to(device)
    nodes = check(model, images(device)).modules[0].graph.nodes
    weights = [
        it.args[1].meta["val"] for it in nodes if "conv" in str(it.target).partition("triton")[2]
    ]
    assert [it.shape[-1] for it in weights] == ([3, 3, 3, 1] if writes else [3, 1, 3, 3])


@torch.no_grad()
@pytest.mark.parametrize(("is_read_again", "in_place"), [(False, 1), (True, 0)])
def test_a_pass_writes_over_an_operand_that_is_dead(device, is_read_again, in_place):
    def block(layers, x):
        z = layers.first(x)
        y = layers.second(F.silu(layers.norm(z)))
        return layers.third(z * y) if is_read_again else y

    layers = {"first": conv(), "norm": nn.GroupNorm(4, 16), "second": conv(), "third": conv()}
    model = randomise(Formula(block, **layers)).to(device)
    graphs, codes = run_and_get_code(check, model, images(device), generate_code=True)
    assert graphs.calls()["_pointwise"] == 1
    assert codes[0].count("= torch.ops.triton._pointwise.") == 1 - in_place
    assert codes[0].count("torch.ops.triton._pointwise_.default(") == in_place


@torch.no_grad()
def test_projections_of_one_row_share_a_launch(device):
    model = Formula(lambda it, x: (it.k(x), it.v(x)), k=nn.Linear(32, 8), v=nn.Linear(32, 8, False))
    calls = check(model.to(device), [torch.randn(1, 1, 32, device=device)]).calls()
    assert (calls["_fused_linear"], calls["linear"]) == (1, 0)


@torch.no_grad()
def test_branches_from_one_tensor_each_fuse_their_residual(device):
    def branches(layers, x):
        x = layers.first(x)
        return sum(layers.last(F.relu(x + layers[name](x))) for name in ("left", "right"))

    model = Formula(branches, first=conv(), left=conv(), right=conv(), last=conv())
    assert check(model.to(device), images(device)).large_work(LARGE) == []


def test_stochastic_depth(device):
    def block(layers, x, kept):
        return layers.last(x + layers.norm(layers.conv(x)) * kept.detach())

    model = Formula(block, conv=conv(), norm=nn.BatchNorm2d(16), last=conv())
    kept = torch.tensor([1.25, 0, 1.25, 1.25], device=device).view(4, 1, 1, 1)
    assert check(randomise(model).to(device), [*images(device), kept]).large_work(LARGE) == []


def test_training_saves_one_tensor_for_each_wide_layer(device):
    def unit(before):
        return conv(before, 64, bias=False), nn.BatchNorm2d(64), nn.ReLU()

    model = randomise(nn.Sequential(*unit(16), *unit(64), *unit(64), nn.MaxPool2d(2))).to(device)
    backward = check(model, images(device)).modules[1].graph
    saved = [node.meta["val"].shape for node in backward.find_nodes(op="placeholder")]
    assert saved.count((4, 64, 12, 10)) == 3
