"""Assignments to parts of one buffer are right, and copy none of the rest."""

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

from support.compiling import check


class Cached(nn.Module):
    """Calls `write(cache, key, value)`, and then reads the cache."""

    def __init__(self, write, cache):
        super().__init__()
        self.write, self.key, self.value = write, nn.Linear(8, 6), nn.Linear(8, 6)
        self.register_buffer("cache", cache)

    def forward(self, x):
        kept = self.write(self.cache, self.key(x), self.value(x))
        return self.cache[0] @ self.cache[1].mT, *([] if kept is None else [kept])


def last_tokens(cache, key, value):
    cache[0, :, -len(key) :], cache[1, :, -len(key) :] = key, value


def later_first(cache, key, value):
    cache[1, :, :2], cache[0, :, :2] = key, value


def overlapping(cache, key, value):
    cache[0, :, 1:3], cache[0, :, 2:4] = key, value


def unlike(cache, key, value):
    cache[0, 1, 4:8:2], cache[1, :, 3], cache[1, 2, 0, 1:] = key, value[0].half(), 5


def read_between(cache, key, value):
    cache[0, :, -2:] = key
    kept = cache[:, 0, -2:].clone()
    cache[1, :, -2:] = value + cache[0, :, -2:].flip(1)
    return kept


def moved_within(cache, key, value):
    cache[0, :, :2] = key
    cache[1] = cache[0]
    cache[0, :, 2:4] = cache[1, :, :2] * value


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def tokens(device, count=2):
    return [torch.randn(count, 8, device=device)]


@pytest.mark.parametrize(
    ("write", "launches"),
    [(last_tokens, 1), (later_first, 2), (overlapping, 2), (unlike, 3), (moved_within, 3)],
)
def test_each_part_gets_its_value(device, write, launches):
    model = Cached(write, torch.randn(2, 3, 9, 6)).to(device)
    assert check(model, tokens(device), tokens(device)).calls()["as_strided_scatter"] == launches


@pytest.mark.parametrize("write", [read_between, moved_within])
def test_reads_between_writes_in_place_see_what_they_should(device, write):
    model = Cached(write, torch.randn(2, 3, 9, 6)).to(device)
    check(model, tokens(device), tokens(device), generate_code=True)


def test_a_varying_number_of_tokens(device):
    model = Cached(
        last_tokens, torch.randn(2, 3, 9, 6).transpose(1, 2).contiguous().transpose(1, 2)
    )
    batches = (tokens(device, count) for count in (2, 4, 5))
    check(model.to(device), *batches, dynamic=True, generate_code=True)


def test_a_buffer_that_starts_within_its_memory(device):
    memory = torch.randn(3, 3, 9, 6, device=device)
    model, [x] = Cached(last_tokens, memory[1:]).to(device), tokens(device)
    expected = memory.clone()
    last_tokens(expected[1:], model.key(x), model.value(x))
    torch.compile(model, backend="naiad")(x)
    torch.testing.assert_close(memory, expected)


def test_inductor_allocates_no_second_cache(device):
    model, [x] = Cached(last_tokens, torch.randn(2, 3, 77, 6)).to(device), tokens(device)
    torch.compiler.reset()
    _, [code] = run_and_get_code(torch.compile(model, backend="naiad"), x)
    allocations = [line for line in code.splitlines() if "= empty_strided_" in line]
    assert allocations
    assert not [line for line in allocations if "77, 6)" in line]
