"""Reads and edits graphs of ATen operators, whose nodes carry fake tensors."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor import lowering
from torch._ops import OperatorBase, OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

aten = torch.ops.aten
Size = int | torch.SymInt

RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
# Inductor lowers these, but as calls of a library.
_LIBRARY_CALLS = (
    *(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._int_mm, aten._scaled_mm),
    *(aten.convolution, aten.convolution_backward),
)
# These read each element several times.
_STENCILS = (torch.ops.prims._low_memory_max_pool_with_offsets, aten.avg_pool2d, aten.avg_pool3d)
# Where a node came from, and what checkpointing and the partitioner were told about it.
_INHERITED = (
    *("stack_trace", "nn_module_stack", "source_fn_stack", "original_aten", "seq_nr", "custom"),
    *("partitioner_tag", "recompute", "ac_graph_id"),
)


def fake(argument: Any) -> Any:
    """`argument`, with each node replaced by its fake value."""
    return fx.map_arg(argument, lambda node: node.meta.get("val"))


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and isinstance(argument.meta.get("val"), Tensor)


def same(first: Size, second: Size) -> bool:
    """Whether two sizes are equal for every value of their symbols."""
    return statically_known_true(first == second)


def same_sizes(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def long_dims(tensor: Tensor) -> list[int]:
    """The dimensions whose size is not 1. Only their strides matter."""
    return [dim for dim, size in enumerate(tensor.shape) if not same(size, 1)]


def lie_alike(first: Tensor, second: Tensor) -> bool:
    return all(same(first.stride(dim), second.stride(dim)) for dim in long_dims(first))


def is_same_view(first: Tensor, second: Tensor) -> bool:
    return (
        first.untyped_storage() is second.untyped_storage()
        and same_sizes(first.shape, second.shape)
        and lie_alike(first, second)
        and same(first.storage_offset(), second.storage_offset())
    )


def is_dense_in(tensor: Tensor, dims: Sequence[int]) -> bool:
    """Whether memory runs through `dims`, outermost first, with no gaps."""
    stride: Size = 1
    for dim in reversed(dims):
        if not same(tensor.shape[dim], 1) and not same(tensor.stride(dim), stride):
            return False
        stride = stride * tensor.shape[dim]
    return True


def channels_last_dims(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def channels_last_format(rank: int) -> torch.memory_format:
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() in (4, 5) and is_dense_in(tensor, channels_last_dims(tensor.dim()))


def arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of an operator by their names in its schema, with the defaults."""
    assert isinstance(node.target, OpOverload)
    schema = node.target._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, node.args, strict=False)}
    return {argument.name: argument.default_value for argument in schema} | given | node.kwargs


def source(node: fx.Node) -> fx.Node:
    """The first argument."""
    first = node.args[0]
    assert isinstance(first, fx.Node)
    return first


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(source(node))
    return node.target in RESHAPES or (isinstance(node.target, OpOverload) and node.target.is_view)


def is_operator(node: fx.Node) -> bool:
    """Whether it calls a kernel, as opposed to picking from a tuple or working out a size."""
    return isinstance(node.target, OperatorBase) and node.target is not aten.sym_size.int


def is_ours(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "triton"


def is_pointwise(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags


def base(node: fx.Node) -> fx.Node:
    """The node that owns the memory of `node`."""
    while is_view(node):
        node = source(node)
    return node


def views(node: fx.Node) -> Iterator[fx.Node]:
    for user in filter(is_view, node.users):
        yield user
        yield from views(user)


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """The nodes that use the elements of `node`, directly or through views."""
    for user in node.users:
        if is_view(user):
            yield from readers(user)
        elif not isinstance(user.meta.get("val"), torch.SymInt):
            yield user


def fuses_operands(node: fx.Node) -> bool:
    """Whether Inductor can compute its operands on the way, with no store."""
    return is_generated(node) and getattr(node.target, "overloadpacket", None) not in _STENCILS


def is_needed_in_memory(node: fx.Node) -> bool:
    """Whether it is an output, or is read by something that Inductor can fuse nothing into."""
    return not all(map(fuses_operands, readers(node)))


def is_in_memory(node: fx.Node) -> bool:
    """Whether loading it costs no store that was not due anyway."""
    owner = base(node)
    return not is_generated(owner) or is_needed_in_memory(owner)


def next_call(node: fx.Node) -> fx.Node:
    """The first node from here on that Inductor cannot fuse. It stands for the kernel before it."""
    while node.op != "output" and (is_generated(node) or is_view(node) or not is_operator(node)):
        node = node.next
    return node


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_generated(node: fx.Node) -> bool:
    """Whether Inductor writes its own code for `node`, and so can fuse it and take any strides."""
    target = node.target
    if target is operator.getitem:
        return is_generated(source(node))
    if not isinstance(target, OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    if target.overloadpacket in _LIBRARY_CALLS:
        return False
    if target in lowering.lowerings and target not in lowering.fallbacks:
        return True
    return target in ACTIVATIONS


# Inductor decomposes these. They stay whole until after fusion, as the steps have them by name.
ACTIVATIONS = frozenset(
    packet.default
    for packet in (
        *(aten.threshold_backward, aten.hardtanh, aten.hardtanh_backward),
        *(aten.leaky_relu, aten.leaky_relu_backward, aten.hardswish, aten.hardswish_backward),
        *(aten.silu, aten.silu_backward, aten.gelu, aten.gelu_backward),
    )
)


def fake_mode(node: fx.Node) -> FakeTensorMode:
    inputs = node.all_input_nodes + node.graph.find_nodes(op="placeholder")[:1]
    mode = detect_fake_mode(fake(inputs))
    assert mode is not None
    return mode


def evaluate(node: fx.Node) -> None:
    """Gives `node` the fake value that its arguments now make."""
    args, kwargs = fake(node.args), fake(node.kwargs)
    assert callable(node.target)
    with fake_mode(node), enable_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        node.meta["val"] = node.target(*args, **kwargs)
    node.meta.pop("tensor_meta", None)


class Editor:
    """Adds nodes at one place in a graph, as parts of what `origin` computed."""

    def __init__(self, origin: fx.Node, before: fx.Node | None = None) -> None:
        self.graph = origin.graph
        self.origin = origin
        self.before = before or origin

    @contextmanager
    def _inserting(self) -> Iterator[None]:
        previous = self.before.prev
        with self.graph.inserting_before(self.before):
            yield
        node = previous.next
        while node is not self.before:
            node.meta.update({k: v for k, v in self.origin.meta.items() if k in _INHERITED})
            evaluate(node)
            node = node.next

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Symbolic sizes among `args` become the nodes that compute them."""
        args = fx.node.map_aggregate(args, self._size)
        with self._inserting():
            return self.graph.call_function(target, args, kwargs)

    def _size(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt):
            return size
        expression = size.node.expr
        if expression.is_number:
            return int(expression)
        tracer = fx.proxy.GraphAppendingTracer(self.graph)
        symbols = {it: fx.Proxy(self._symbol(it), tracer) for it in expression.free_symbols}
        with self._inserting():
            return sympy_interp(PythonReferenceAnalysis, symbols, expression).node

    def _symbol(self, symbol: Any) -> fx.Node:
        def is_it(size: Any) -> bool:
            return isinstance(size, torch.SymInt) and size.node.expr == symbol

        for node in self.graph.nodes:
            if node is self.before:
                break
            if is_it(fake(node)):
                return node
        for node in filter(is_tensor, self.graph.nodes):
            for dim, size in enumerate(fake(node).shape):
                if is_it(size):
                    return self.call(aten.sym_size.int, node, dim)
        raise AssertionError(f"no node has the size {symbol}")

    def reshape(self, node: fx.Node, shape: Sequence[Size]) -> fx.Node:
        if same_sizes(fake(node).shape, shape):
            return node
        if node.target in RESHAPES:
            return self.reshape(source(node), shape)
        return self.call(aten.reshape.default, node, list(shape))

    def permute(self, node: fx.Node, dims: Sequence[int]) -> fx.Node:
        if list(dims) == sorted(dims):
            return node
        if node.target is aten.permute.default:
            inner = arguments(node)["dims"]
            return self.permute(source(node), [inner[dim] % len(dims) for dim in dims])
        return self.call(aten.permute.default, node, list(dims))

    def copy(self, node: fx.Node, memory_format: torch.memory_format) -> fx.Node:
        return self.call(aten.clone.default, node, memory_format=memory_format)

    def lay_like(self, node: fx.Node, model: Tensor) -> fx.Node:
        """`node`, or a copy of it whose dimensions are in the order of `model`'s."""
        if lie_alike(fake(node), model):
            return node
        if is_channels_last(model):
            return self.copy(node, channels_last_format(model.dim()))
        dims = torch._prims_common.compute_elementwise_output_logical_to_physical_perm(model)[0]
        dense = self.copy(self.permute(node, dims), torch.contiguous_format)
        return self.permute(dense, inverse(dims))


def inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def erase_unused(*nodes: fx.Node) -> None:
    """Erases those of `nodes` that nothing uses, and then their arguments likewise."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not (node._erased or node.users or node.is_impure()):
            pending += node.all_input_nodes
            node.graph.erase_node(node)
