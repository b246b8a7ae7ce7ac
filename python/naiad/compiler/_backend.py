"""Runs Inductor with Naiad's decompositions and passes."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner, fake_tensor_prop
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.utils._python_dispatch import _disable_current_modes

from naiad._library import library_path
from naiad.compiler import _log
from naiad.compiler._calls import rewrite_calls
from naiad.compiler._decompositions import decompose_activations, decomposition_table
from naiad.compiler._externs import declare_calls, realize_operands
from naiad.compiler._fusion import fuse
from naiad.compiler._gathering import gather_small_work, realize_vectors
from naiad.compiler._layouts import lower_and_lay_out
from naiad.compiler._ordering import hoist_shortcuts
from naiad.compiler._pooling import rewrite_pooling_gradients
from naiad.compiler._precompiling import await_compiles, start_compiles
from naiad.compiler._row_norms import take_row_norms
from naiad.compiler._saving import choose_recomputed
from naiad.compiler._writes import write_in_place

GraphPass = Callable[[fx.Graph], None]

# On the forward and backward passes together, so that both agree on what is saved and how it lies.
JOINT_PASSES: tuple[GraphPass, ...] = (lower_and_lay_out, choose_recomputed)
# On each of the two after partitioning, or on a graph for inference.
FINAL_PASSES: tuple[GraphPass, ...] = (
    write_in_place,
    rewrite_pooling_gradients,
    hoist_shortcuts,
    fuse,
    take_row_norms,
    decompose_activations,
    declare_calls,
    gather_small_work,
    realize_vectors,
    realize_operands,
    start_compiles,
)


@functools.cache
def _build_hash() -> str:
    digest = hashlib.sha256()
    for path in (*sorted(Path(__file__).parent.glob("*.py")), Path(library_path())):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class _JointPasses(CustomGraphPass):
    """Runs the user's own pass, if there is one, and then Naiad's."""

    def __init__(self, users: GraphPass | None) -> None:
        self.users = users

    def __call__(self, graph: fx.Graph) -> None:
        for run in filter(None, (self.users, *JOINT_PASSES)):
            run(graph)

    def uuid(self) -> Any:
        """Part of Inductor's and AOTAutograd's cache keys. None turns those caches off."""
        if _log.is_enabled():  # A graph from a cache would have nothing to say.
            return None
        if not self.users:
            return _build_hash()
        users = self.users.uuid() if isinstance(self.users, CustomGraphPass) else None
        return (_build_hash(), users) if users else None


def _compile_graph(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """As one of Inductor's own hooks, the passes would have it work out every shape twice more."""
    with _disable_current_modes():
        view_to_reshape(module)
        calls = (node for node in module.graph.nodes if node.op == "call_function")
        if any(node.users and "val" not in node.meta for node in calls):
            with torch.no_grad():
                fake_tensor_prop(module, inputs)
        for part in module.modules():
            if isinstance(part, fx.GraphModule):
                for run in FINAL_PASSES:
                    run(part.graph)
                part.recompile()
    compiled = compile_fx_inner(module, inputs, **options)
    await_compiles()
    return compiled


class Backend:
    """Compiles Dynamo's graphs. `mode` and `options` are Inductor's."""

    __name__ = "naiad"

    def __init__(self) -> None:
        self._has_cuda_graphs = False

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        settings = torch._TorchCompileInductorWrapper(mode, options, dynamic=None).config
        # That pass would undo `hoist_shortcuts`.
        settings = {"reorder_for_locality": False} | settings
        with config.patch(settings):
            self._has_cuda_graphs |= config.triton.cudagraphs
            decompositions = decomposition_table()
            hook = {"joint_custom_pre_pass": _JointPasses(config.joint_custom_pre_pass)}
        rewrite_calls(module)
        return compile_fx(module, example_inputs, _compile_graph, settings | hook, decompositions)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if self._has_cuda_graphs:
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


backend = Backend()
