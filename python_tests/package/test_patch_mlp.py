"""`patch` on the gated MLPs of Hugging Face's models."""

import copy
import importlib
import pickle

import pytest
import torch
from torch import nn

import naiad
from support.models import assert_same_function, products, script
from support.targets import assert_accurate

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
FUSED = {"gated_proj": 1, "linear": 1}


def classes(family, *names):
    pytest.importorskip("transformers")
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return [getattr(source, name) for name in names]


def mlp_of(name, **options):
    if name == "T5":
        config, mlp = classes("t5", "T5Config", "T5DenseGatedActDense")
        return mlp(config(d_model=32, d_ff=48, feed_forward_proj="gated-gelu")).eval()
    config, mlp = classes(name.lower(), f"{name}Config", f"{name}MLP")
    return mlp(config(**SIZES, **options))


def reason_for(mlp):
    found = []
    naiad.patch(mlp, report=found.append)
    assert found[-1].name == "" and not found[-1].patched
    return found[-1].reason


@pytest.mark.parametrize(
    "name", ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Phi3", "T5"]
)
def test_an_mlp_is_fused_and_restored(name):
    original, x = mlp_of(name), torch.randn(2, 3, 32)
    mlp = pickle.loads(pickle.dumps(naiad.patch(copy.deepcopy(original))))
    assert isinstance(mlp, type(original))
    assert products(mlp, x) == FUSED
    assert_same_function(mlp, original, x)
    assert type(naiad.unpatch(mlp)) is type(original)
    assert products(mlp, x).keys() == {"aten"}


GELUS = ["gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"]


@pytest.mark.parametrize("activation", ["linear", "relu", "silu", "swish", *GELUS])
def test_each_spelling_of_an_activation(activation):
    original, x = mlp_of("Llama", hidden_act=activation, mlp_bias=True), 3 * torch.randn(5, 32)
    mlp = naiad.patch(copy.deepcopy(original))
    assert products(mlp, x) == FUSED
    assert_same_function(mlp, original, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", ["Llama", "Phi3", "T5"])
@pytest.mark.parametrize("capture", ["script", "compile"])
def test_a_fused_mlp_can_be_captured(name, capture):
    original, x = mlp_of(name), torch.randn(2, 3, 32)
    mlp = naiad.patch(copy.deepcopy(original))
    if capture == "script":
        captured = script(mlp)
        assert products(captured, x) == FUSED
    else:
        captured = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_function(captured, original, x)


def test_an_unknown_activation_is_not_fused():
    assert "not an activation" in reason_for(mlp_of("Llama", hidden_act="quick_gelu"))


def test_a_sparse_gate_is_not_fused():
    config, mlp = classes("gemma3n", "Gemma3nTextConfig", "Gemma3nTextMLP")
    assert "not provably" in reason_for(mlp(config(**SIZES), layer_idx=0))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(8, 8) for _ in range(3))
        self.act_fn = nn.SiLU()

    def forward(self, states):
        """Other names and another order of factors are still the same function."""
        up = self.up_proj(states)
        gate = self.act_fn(self.gate_proj(states))
        return self.down_proj(up * gate)


class Swapped(Plain):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


class ScaledInTraining(Plain):
    def forward(self, x):
        if self.training:
            x = 2 * x
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Clamped(Plain):
    def forward(self, x):
        gate = self.gate_proj(x)
        _ = gate.clamp_(max=0.1)
        return self.down_proj(self.act_fn(gate) * self.up_proj(x))


class Decorated(Plain):
    forward = torch.no_grad()(Plain.forward)


def test_the_formula_decides_and_not_the_class():
    assert products(naiad.patch(Plain()), torch.randn(2, 8)) == FUSED


@pytest.mark.parametrize("kind", [Swapped, ScaledInTraining, Clamped, Decorated])
def test_a_lookalike_is_not_fused(kind):
    assert "not provably" in reason_for(kind().eval())


@pytest.mark.parametrize("inner", ["gate_proj", "up_proj", "act_fn"])
def test_a_hook_on_an_inner_layer_runs_whenever_it_was_added(inner):
    original, x = Plain(), torch.randn(2, 8)
    early, late = copy.deepcopy(original), naiad.patch(copy.deepcopy(original))
    for mlp in (original, early, late):
        hook = mlp.get_submodule(inner).register_forward_hook(lambda _, __, output: output + 1)
    assert reason_for(early) == f"{inner} has a hook"
    assert_same_function(early, original, x)
    assert_same_function(late, original, x)
    hook.remove()
    assert products(late, x) == FUSED


@pytest.mark.parametrize("patch_first", [False, True])
def test_a_lora_adapter_is_never_skipped(patch_first):
    peft = pytest.importorskip("peft")

    def adapt(mlp):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
        return peft.inject_adapter_in_model(config, mlp).requires_grad_()

    mlp = Plain()
    original = adapt(copy.deepcopy(mlp))
    mlp = adapt(naiad.patch(mlp)) if patch_first else naiad.patch(adapt(mlp))
    assert_same_function(mlp, original, torch.randn(2, 8))


def test_a_whole_llama_decodes_the_same(device):
    config, model = classes("llama", "LlamaConfig", "LlamaForCausalLM")
    original = model(config(**SIZES, num_hidden_layers=2, vocab_size=50, tie_word_embeddings=True))
    patched, tokens = naiad.patch(copy.deepcopy(original)).to(device), torch.randint(50, (1, 6))
    assert patched.lm_head.weight is patched.model.embed_tokens.weight
    counts = products(patched, tokens.to(device))
    assert (counts["gated_proj"], counts["linear"]) == (2, 11)
    assert_accurate(patched(tokens.to(device)).logits, original.double()(tokens).logits, 1e-5)
