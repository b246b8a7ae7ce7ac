"""The models with their inputs, their rows, and the ways to run one."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import nn

from naiad.bench.compiled import architectures
from naiad.bench.rows import Filters, Row

PASSES = ("compiled-loop", "compiled-graph", "enabled-loop", "first-step")
LOOP, GRAPH, ENABLED, FIRST_STEP = PASSES
_CPU_BATCH = 2
_LAYOUTS = ("nchw", "nhwc")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

BACKENDS = {"naiad": "naiad", "compiled": "inductor"}
PEERS = tuple(f"{name}-{layout}" for name, layout in product(("eager", "compiled"), _LAYOUTS))


@dataclass(frozen=True)
class Model:
    """Training is both passes under autocast. Inference has weights of the narrow type."""

    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    training: bool
    cpu_sizes: tuple[int, ...] = ()
    """The input's last sizes on a CPU, where the full ones would take minutes for a step."""

    def cpu_input_shape(self) -> tuple[int, ...]:
        batch, *sizes = self.input_shape
        return min(batch, _CPU_BATCH), *sizes[: len(sizes) - len(self.cpu_sizes)], *self.cpu_sizes

    def memory_format(self, layout: str) -> torch.memory_format:
        """Sequences have no channels-last format, so both layouts are the same to them."""
        formats = _CHANNELS_LAST if layout == "nhwc" else {}
        return formats.get(len(self.input_shape), torch.contiguous_format)


@dataclass(frozen=True)
class Way:
    """`eager`, `enabled`, `patched` or one of `BACKENDS`, with all tensors in one layout."""

    runner: str
    layout: str

    def __str__(self) -> str:
        return f"{self.runner}-{self.layout}"


def _torchvision(name: str) -> nn.Module:
    from torchvision.models import get_model

    return get_model(name)


def _timm(name: str) -> nn.Module:
    from timm import create_model

    return create_model(name)


_IMAGE = (3, 224, 224)
_resnet50 = partial(_torchvision, "resnet50")
MODELS = {
    "resnet50-train": Model(_resnet50, (128, *_IMAGE), True),
    "efficientnet-train": Model(partial(_timm, "efficientnet_b0"), (128, *_IMAGE), True),
    "convnext-train": Model(partial(_timm, "convnext_tiny"), (128, *_IMAGE), True),
    "unet2d-train": Model(architectures.unet2d, (8, 3, 512, 512), True, (128, 128)),
    "unet3d-train": Model(architectures.unet3d, (2, 1, 96, 96, 96), True, (32, 32, 32)),
    "resnet50-infer": Model(_resnet50, (128, *_IMAGE), False),
    "resnet50-latency": Model(_resnet50, (1, *_IMAGE), False),
    "vae-infer": Model(architectures.vae_decoder, (2, 4, 64, 64), False, (8, 8)),
    "vocoder-infer": Model(architectures.vocoder, (8, 80, 512), False, (32,)),
    "vit-train": Model(partial(_timm, "vit_base_patch16_224"), (64, *_IMAGE), True),
    "llama-train": Model(
        partial(architectures.llama, 2048, 8192), (4, 2048, 2048), True, (64, 2048)
    ),
    "llama-decode": Model(partial(architectures.llama, 4096, 11264, 512), (1, 1, 4096), False),
}
_LIBRARIES = {"timm": _timm, "torchvision": _torchvision}
_FROM_LIBRARY = re.compile(rf"({'|'.join(_LIBRARIES)})/(\w+)-(train|infer)")


def find(name: str) -> Model:
    """One of `MODELS`, or a library's classifier, such as `torchvision/NAME-infer`."""
    if named := _FROM_LIBRARY.fullmatch(name):
        library, model, use = named.groups()
        return Model(partial(_LIBRARIES[library], model), (64, *_IMAGE), use == "train")
    return MODELS[name]


def rows(filters: Filters, on_gpu: bool) -> list[Row]:
    """Lists the rows that the filters ask for. A CPU takes minutes over each, so they must."""
    if not (on_gpu or filters.names or {LOOP, ENABLED, FIRST_STEP} & set(filters.passes)):
        return []
    math, passes = ("bf16", [LOOP, GRAPH]) if on_gpu else ("fp32", [LOOP])
    passes += [it for it in (ENABLED, FIRST_STEP) if it in filters.passes]
    layouts = _LAYOUTS if filters.layouts else ("nhwc",)
    names = dict.fromkeys([*MODELS, *filter(_FROM_LIBRARY.fullmatch, filters.names)])
    listed = (
        Row("models", name, math, layout, pass_)
        for name, layout, pass_ in product(names, layouts, passes)
    )
    return list(filter(filters.admit, listed))


def peers(model: Model, wanted: Sequence[str]) -> list[Way]:
    """The peers that `--peer` selects, where a name with no layout stands for both."""
    ways: dict[tuple[str, torch.memory_format], Way] = {}
    for name in PEERS:
        way = Way(*name.split("-"))
        if name in wanted or way.runner in wanted:
            ways[way.runner, model.memory_format(way.layout)] = way
    return list(ways.values())
