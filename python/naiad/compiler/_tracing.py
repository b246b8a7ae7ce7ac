"""Puts the operators that a Python function calls into a graph."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx
from torch._inductor.pattern_matcher import fwd_only

from naiad.compiler._graph import Editor, fake, fake_mode


def splice(node: fx.Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Gives the users of `node` the result of `function`, decomposed as Inductor expects."""
    inputs: list[fx.Node] = []
    fx.map_arg((args, kwargs), inputs.append)
    inputs = list(dict.fromkeys(inputs))

    def on_tensors(*tensors: Any) -> Any:
        given = dict(zip(inputs, tensors, strict=True))
        own_args, own_kwargs = fx.map_arg((args, kwargs), given.__getitem__)
        return function(*own_args, **own_kwargs)

    with fake_mode(node):
        parts = fwd_only(on_tensors, fake(inputs), run_functional_passes=False).graph
    parts.eliminate_dead_code()
    copies = dict(zip(parts.find_nodes(op="placeholder"), inputs, strict=True))
    editor = Editor(node)
    for part in parts.nodes:
        own_args, own_kwargs = fx.map_arg((part.args, part.kwargs), copies.__getitem__)
        if part.op == "call_function":
            copies[part] = editor.call(part.target, *own_args, **own_kwargs)
        elif part.op == "output" and isinstance(fake(node), Tensor):
            node.replace_all_uses_with(editor.lay_like(own_args[0], fake(node)))
        elif part.op == "output":
            for pick in list(node.users):
                pick.replace_all_uses_with(editor.lay_like(own_args[0][pick.args[1]], fake(pick)))
                node.graph.erase_node(pick)
