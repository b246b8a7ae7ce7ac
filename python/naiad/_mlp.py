"""Gated MLPs, whose two projections, activation and product run as one kernel.

Each form below is a mixin with no state. Its `_unfused` is the computation that it stands for:
`patch` compares a model's `forward` with that, and it runs whenever fusing would skip something,
such as a hook or an adapter that came later.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

from naiad._layers import Linear

_gated_proj = torch.ops.triton.gated_proj

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "identity": nn.Identity,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU(approximate="tanh"),
}
_TORCH_ACTIVATIONS = {nn.Identity: "identity", nn.ReLU: "relu", nn.SiLU: "silu"}
_TRANSFORMERS_ACTIVATIONS = {
    "LinearActivation": "identity",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "AccurateGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
}


def _activation_name(activation: Any) -> str:
    """The operators' name for a module's function, or "" if they have none."""
    kind = type(activation)
    if kind is nn.GELU:
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    if kind.__module__ == "transformers.activations":
        return _TRANSFORMERS_ACTIVATIONS.get(kind.__name__, "")
    return _TORCH_ACTIVATIONS.get(kind, "")


def _is_observed(layer: nn.Module) -> bool:
    """Whether calling a layer does more than its class's `forward`."""
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in layer.__dict__
    )


def obstacle(form: type["FusedGate"], mlp: nn.Module) -> str:
    """Says why an MLP's inner layers cannot be fused, or returns "" if they can."""
    layers = mlp._modules
    for name in form._PROJECTIONS:
        layer = layers.get(name)
        if layer is None or type(layer) not in (Linear, nn.Linear):
            return f"{name} is not a plain linear layer"
        if _is_observed(layer):
            return f"{name} has a hook"
    activation = layers.get(form._ACTIVATION)
    if activation is None or not _activation_name(activation):
        return f"{form._ACTIVATION} is not an activation that Naiad has"
    return f"{form._ACTIVATION} has a hook" if _is_observed(activation) else ""


class FusedGate(nn.Module):
    """What the forms share."""

    _PROJECTIONS: ClassVar[tuple[str, ...]]
    _ACTIVATION: ClassVar[str]

    # TorchScript reads the property once, and compiles only the branch that it selects.
    __constants__ = ["_fused_activation"]  # noqa: RUF012
    __jit_unused_properties__ = ["_fused_activation"]  # noqa: RUF012

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def _fused_activation(self) -> str:
        """The activation's name, or "" while the inner layers must be called one by one."""
        if (
            module_globals._global_forward_hooks
            or module_globals._global_forward_pre_hooks
            or module_globals._global_backward_hooks
            or module_globals._global_backward_pre_hooks
            or obstacle(type(self), self)
        ):
            return ""
        return _activation_name(self._modules[self._ACTIVATION])


class SeparateWeights(FusedGate):
    """The form of Llama, Mistral, Qwen and Gemma."""

    _PROJECTIONS = ("gate_proj", "up_proj")
    _ACTIVATION = "act_fn"

    def _unfused(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    def forward(self, x: Tensor) -> Tensor:
        activation = self._fused_activation
        if activation == "":
            return self._unfused(x)
        else:
            gate, up = self.gate_proj, self.up_proj
            inner = _gated_proj(x, gate.weight, up.weight, activation, gate.bias, up.bias)
            return self.down_proj(inner)


class StackedWeights(FusedGate):
    """The form of Phi-3: one layer holds the gate's weight above the other."""

    _PROJECTIONS = ("gate_up_proj",)
    _ACTIVATION = "activation_fn"

    def _unfused(self, hidden_states: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(hidden_states).chunk(2, dim=-1)
        return self.down_proj(self.activation_fn(gate) * up)

    def forward(self, hidden_states: Tensor) -> Tensor:
        activation = self._fused_activation
        if activation == "":
            return self._unfused(hidden_states)
        else:
            w1, w2 = self.gate_up_proj.weight.chunk(2)
            bias = self.gate_up_proj.bias
            if bias is None:
                return self.down_proj(_gated_proj(hidden_states, w1, w2, activation))
            else:
                b1, b2 = bias.chunk(2)
                return self.down_proj(_gated_proj(hidden_states, w1, w2, activation, b1, b2))


class WithDropout(FusedGate):
    """The form of gated T5, whose last layer may be kept in a wider type."""

    _PROJECTIONS = ("wi_0", "wi_1")
    _ACTIVATION = "act"

    def _unfused(self, hidden_states: Tensor) -> Tensor:
        return self._project_down(self.act(self.wi_0(hidden_states)) * self.wi_1(hidden_states))

    def _project_down(self, inner: Tensor) -> Tensor:
        inner = self.dropout(inner)
        weight = self.wo.weight
        if (
            isinstance(weight, torch.Tensor)
            and inner.dtype != weight.dtype
            and weight.dtype != torch.int8
        ):
            inner = inner.to(weight.dtype)
        return self.wo(inner)

    def forward(self, hidden_states: Tensor) -> Tensor:
        activation = self._fused_activation
        if activation == "":
            return self._unfused(hidden_states)
        else:
            gate, up = self.wi_0, self.wi_1
            return self._project_down(
                _gated_proj(hidden_states, gate.weight, up.weight, activation, gate.bias, up.bias)
            )


FORMS = (SeparateWeights, StackedWeights, WithDropout)


class GatedMLP(SeparateWeights):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, with the state dict of Llama's MLP."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: str = "silu",
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise RuntimeError(
                f"GatedMLP: expected activation to be one of {', '.join(_ACTIVATIONS)}, "
                f"got {activation!r}"
            )
        self.gate_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = Linear(intermediate_size, hidden_size, bias, device, dtype)
        self.act_fn = _ACTIVATIONS[activation]()
