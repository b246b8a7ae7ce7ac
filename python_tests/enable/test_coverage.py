"""Models whose arithmetic `patch` misses, and every way of running one."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import naiad
from support.enabling import on_naiad
from support.targets import assert_accurate


class CausalConv3d(nn.Conv3d):
    def forward(self, video):
        return super().forward(F.pad(video, (1, 1, 1, 1, 2, 0)))


def language_model(family, **sizes):
    import transformers

    config = getattr(transformers, f"{family}Config")(vocab_size=96, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config), torch.randint(96, (2, 12))


def gpt2():
    return language_model("GPT2", n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)


def falcon():
    return language_model("Falcon", hidden_size=32, num_hidden_layers=2, num_attention_heads=2)


def lora():
    import peft

    model, tokens = falcon()
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, adapters), tokens


def causal_video():
    layers = CausalConv3d(3, 8, 3), nn.SiLU(), CausalConv3d(8, 4, 3, stride=(1, 2, 2))
    return nn.Sequential(*layers), torch.randn(1, 3, 4, 10, 10)


def standardised_weights():
    import timm

    return timm.create_model("test_nfnet"), torch.randn(2, 3, 32, 32)


def vocoder():
    layers = nn.Conv1d(8, 16, 7, padding=3), nn.ConvTranspose1d(16, 8, 8, 4, 2), nn.Conv1d(8, 1, 7)
    normed = map(nn.utils.parametrizations.weight_norm, layers)
    return nn.Sequential(*normed), torch.randn(2, 8, 20)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2), torch.randn(2, 10, 32)


def step(model, input, trains):
    """The output, and the parameters' gradients."""
    with torch.set_grad_enabled(trains):
        output = model(input)
    output = getattr(output, "logits", output)
    parameters = [it for it in model.parameters() if it.requires_grad]
    gradients = torch.autograd.grad(output.sin().sum(), parameters) if trains else []
    return output, torch.cat([output.flatten(), *(it.flatten() for it in gradients)])


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "make", [gpt2, falcon, lora, causal_video, standardised_weights, vocoder, encoder]
)
def test_all_of_a_models_arithmetic_moves(make, trains, device):
    model, input = make()
    model, input = model.to(device).eval(), input.to(device)
    actual, report = on_naiad(lambda: step(model, input, trains))
    assert report.share == 1, report
    for own, pytorchs in zip(actual, step(model, input, trains), strict=True):
        assert_accurate(own, pytorchs, 2e-5)


@pytest.fixture
def network(device):
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(576, 5)).to(device), torch.randn(2, 3, 8, 8).to(device)


def flops_of(model, input):
    with FlopCounterMode(display=False) as counter:
        step(model, input, trains=True)
    return counter.get_total_flops()


WAYS = {
    "eager": lambda model, input: model,
    "scripted": lambda model, input: torch.jit.script(model),
    "traced": lambda model, input: torch.jit.trace(model, input),
    "exported": lambda model, input: torch.export.export(model, (input,)).module(),
    # On a GPU, Inductor may pad a product, which adds arithmetic.
    "compiled": lambda model, input: torch.compile(model, options={"shape_padding": False}),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_running_a_model(way, network):
    model, input = network
    exact = step(copy.deepcopy(model).double(), input.double(), trains=True)[1]
    with naiad.enabled(always=True):
        prepared = WAYS[way](model, input)
        step(prepared, input, trains=True)
    (_, actual), report = on_naiad(lambda: step(prepared, input, trains=True))
    assert (report.flops, report.share) == (flops_of(model, input), 1)
    assert_accurate(actual, exact, 1e-5)


@pytest.mark.parametrize("context", [torch.inference_mode, torch.no_grad])
def test_without_gradients_and_under_autocast(context, network, device):
    model, input = network
    with context(), torch.autocast(device, torch.bfloat16):
        actual, report = on_naiad(lambda: model(input))
        assert_accurate(actual, model(input), 8e-3)
    assert report.share == 1
    assert actual.dtype == torch.bfloat16
    assert all(row.shape.startswith("bfloat16") for row in report.rows)


def test_other_threads(network):
    model, input = network

    def in_threads():
        threads = [threading.Thread(target=step, args=(model, input, True)) for _ in range(4)]
        for act in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                act(thread)

    assert on_naiad(in_threads)[1].flops == 4 * flops_of(model, input)
