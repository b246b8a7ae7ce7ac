"""Drawn calls of PyTorch's operators: values against float64, and all else against PyTorch."""

import functools
import os
import random

import pytest
import torch

from support.enabling import layout, on_naiad, outcome
from support.memory import poisoned
from support.targets import assert_accurate

aten = torch.ops.aten
DRAWS = int(os.environ.get("NAIAD_TEST_CALLS", "150"))


@pytest.fixture
def target(target, monkeypatch):
    """oneDNN's own bfloat16 backward pass corrupts the heap on some of these shapes."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", target.precision != "bfloat16")
    return target


@pytest.fixture
def compare(target):
    """Results of a few values may be near 0, so their errors are judged together."""
    small = []
    yield functools.partial(compare_call, target, small)
    assert_accurate(*map(torch.cat, zip(*small, strict=True)), target.limit, "small results")


def laid_out(draw, target, *shape):
    """Random values in one of the layouts that programs make."""
    tensor, rank = target.randn(*shape), len(shape)
    kind = draw.choice(["plain", "plain", "last", "last", "permuted", "sliced", "shifted"])
    if kind == "last" and rank in (4, 5):
        last = torch.channels_last if rank == 4 else torch.channels_last_3d
        return tensor.to(memory_format=last)
    if kind in ("last", "permuted"):
        order = draw.sample(range(rank), rank)
        room = torch.empty_permuted(shape, order, dtype=target.dtype, device=target.device)
        return room.copy_(tensor)
    if kind == "sliced" and rank:
        return torch.cat([tensor, tensor], -1)[..., : shape[-1]]
    if kind == "shifted":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(shape)
    return tensor


def draw_convolution(draw, target):
    """The arguments of `aten.convolution`."""
    axes, groups, transposed = draw.randint(1, 3), draw.choice([1, 1, 2, 4]), draw.random() < 0.4
    inner, outer = (draw.choice([1, 2, 3, 8]) for _ in range(2))
    each = lambda *values: [draw.choice(values) for _ in range(axes)]  # noqa: E731
    taps, stride, padding, dilation = each(1, 2, 3), each(1, 1, 2), each(0, 1), each(1, 1, 2)
    image = each(5, 6, 9) if draw.random() < 0.9 else each(1, 5)
    extra = [draw.randrange(step) if transposed else 0 for step in stride]
    filters = (groups * inner, outer) if transposed else (groups * outer, inner)
    input = laid_out(draw, target, draw.choice([1, 2, 3]), groups * inner, *image)
    bias = laid_out(draw, target, groups * outer) if draw.random() < 0.5 else None
    weight = laid_out(draw, target, *filters, *taps)
    return [input, weight, bias, stride, padding, dilation, transposed, extra, groups]


def draw_product(draw, target):
    """An operator, its arguments and its keywords."""
    rows, depth, columns = (draw.choice([1, 2, 7, 16, 40]) for _ in range(3))
    factors = [laid_out(draw, target, rows, depth), laid_out(draw, target, depth, columns)]
    name = draw.choice(["mm", "addmm", "addmm", "addmm_", "_addmm_activation"])
    shapes = [(columns,), (columns,), (1, columns), (rows, columns), (rows, 1), (1,), ()]
    addend = laid_out(draw, target, *((rows, columns) if name == "addmm_" else draw.choice(shapes)))
    keywords = {}
    if name != "mm" and draw.random() < 0.5:
        keywords = {"beta": draw.choice([0, 1, -0.5, 2]), "alpha": draw.choice([1, 0.25, -3])}
    if name == "_addmm_activation":
        keywords["use_gelu"] = draw.random() < 0.5
    if name != "addmm_" and draw.random() < 0.4:
        out = laid_out(draw, target, *draw.choice([(rows, columns), (rows, columns), (0,)]))
        keywords["out"] = out.fill_(torch.nan)
    return getattr(aten, name), factors if name == "mm" else [addend, *factors], keywords


def replicas(values, dtype=None):
    """New tensors that lie as these do."""

    def replica(tensor):
        if dtype:
            return tensor.to(dtype, copy=True)
        whole = tensor.new_empty(0).set_(tensor.untyped_storage().clone())
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return torch.utils._pytree.tree_map_only(torch.Tensor, replica, values)


def compare_call(target, small, operator, arguments, keywords=None):
    """Returns whether Naiad ran the call, or None if PyTorch refuses it."""

    def call(dtype=None):
        args, kwargs = replicas((arguments, keywords or {}), dtype)
        if dtype and target.device == "cuda" and kwargs.pop("use_gelu", False):
            # On a GPU, PyTorch's own epilogue is only good to 1e-11.
            return aten.gelu(aten.addmm(*args, **kwargs), approximate="tanh")
        with poisoned(target.device):
            return operator(*args, **kwargs)

    what = f"{operator} {torch.utils._pytree.tree_map_only(torch.Tensor, layout, arguments)}"
    expected = outcome(call)
    actual, report = on_naiad(lambda: outcome(call))
    if isinstance(expected, tuple) and isinstance(expected[0], type):
        assert actual == expected, what
        return None
    if not report.flops:
        return False
    warm, _ = on_naiad(call)  # This one repeats what the first did.
    torch.testing.assert_close(warm, actual, rtol=0, atol=0, check_stride=True, msg=what)
    wanted = arguments[-1] if operator is aten.convolution_backward else [True]
    results = [
        it if isinstance(it, tuple) else [it] for it in (actual, expected, call(torch.float64))
    ]
    for is_wanted, own, pytorchs, exact in zip(wanted, *results, strict=True):
        if is_wanted:
            assert layout(own) == layout(pytorchs), what
            if exact.numel() < 256:
                small.append((own.flatten().double(), exact.flatten()))
            else:
                assert_accurate(own, exact, target.limit, what)
    return True


def assert_mostly_taken(taken):
    accepted = [it for it in taken if it is not None]
    assert len(accepted) > 0.8 * len(taken)
    assert sum(accepted) > 0.75 * len(accepted)


def seeds(target):
    """Each draw compiles its own kernels on a GPU."""
    return map(random.Random, range(DRAWS if target.device == "cpu" else DRAWS // 10))


def test_convolutions(target, compare):
    draws = (draw_convolution(draw, target) for draw in seeds(target))
    assert_mostly_taken([compare(aten.convolution, arguments) for arguments in draws])


def test_the_backward_passes_of_convolutions(target, compare, monkeypatch):
    taken = []
    for draw in seeds(target):
        input, weight, bias, *numbers = draw_convolution(draw, target)
        output = outcome(lambda: aten.convolution(input, weight, bias, *numbers))  # noqa: B023
        if isinstance(output, torch.Tensor) and output.numel():
            grad = laid_out(draw, target, *output.shape)
            wanted = [*draw.choice([(True, True), (True, False), (False, True)]), bias is not None]
            sizes = None if bias is None else list(bias.shape)
            arguments = [grad, input, weight, sizes, *numbers, wanted]
            with monkeypatch.context() as patch:
                # oneDNN's own kernel for these passes the end of a tensor, in float32 too.
                if weight.shape[2:].numel() == 1 and max(numbers[0]) > 1:
                    patch.setattr(torch.backends.mkldnn, "enabled", False)
                taken.append(compare(aten.convolution_backward, arguments))
    assert_mostly_taken(taken)


def test_products(target, compare):
    assert all(compare(*draw_product(draw, target)) for draw in seeds(target))


def spoil(draw, value):
    """Something near an argument, which may be no longer valid."""
    if isinstance(value, torch.Tensor):
        changes = [
            lambda: value.double(),
            lambda: value.long(),
            lambda: value[None],
            lambda: value[0],
            lambda: value[..., :0],
            lambda: value[..., 1:],
            lambda: value[1:],
            lambda: value[..., :1].expand(value.shape),
        ]
        return draw.choice(changes if value.numel() and value.dim() else changes[:3])()
    if isinstance(value, list):
        return draw.choice([[], value[:1], value * 2, [0], [-1], [3], [7] * len(value)])
    if isinstance(value, bool):
        return not value
    return value if value is None else draw.choice([0, -1, 3])


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_spoilt_call_ends_as_it_does_in_pytorch(target, compare):
    refused = 0
    for draw in seeds(target):
        conv = (aten.convolution, draw_convolution(draw, target), {})
        for operator, arguments, keywords in (conv, draw_product(draw, target)):
            holder = keywords if "out" in keywords and draw.random() < 0.5 else arguments
            place = "out" if holder is keywords else draw.randrange(len(arguments))
            holder[place] = spoil(draw, holder[place])
            refused += compare(operator, arguments, keywords) is None
    assert refused > len(list(seeds(target))) // 2


def test_an_out_that_overlaps_a_factor_after_one_that_did_not(device):
    memory, right = torch.randn(48, 64, device=device), torch.randn(64, 64, device=device)
    for start in (32, 32, 8):
        left, out = memory[:16], memory[start : start + 16]
        exact = left.double() @ right.double()
        on_naiad(functools.partial(torch.mm, left, right, out=out))
        assert_accurate(out, exact, 1e-5)
