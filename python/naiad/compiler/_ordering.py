"""Runs a shortcut's convolution early, where that frees a larger tensor."""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from naiad.compiler._graph import base, fake, mutates, next_call, readers, source
from naiad.compiler._regions import Place


def hoist_shortcuts(graph: fx.Graph) -> None:
    """Goes before fusion, so that the block's last convolution takes the sum."""
    mutations = [node for node in graph.nodes if mutates(node)]
    for conv in graph.find_nodes(op="call_function", target=torch.ops.triton.conv.default):
        owner = base(source(conv))
        *others, last = sorted(set(readers(owner)))
        shrinks = statically_known_true(fake(conv).numel() < fake(source(conv)).numel())
        if last is conv and others and shrinks and owner.op != "placeholder":
            place = Place(next_call(others[-1].next), mutations)
            if place.can_hoist(conv):
                place.hoist(conv)
