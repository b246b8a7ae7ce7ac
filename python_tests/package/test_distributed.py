"""DDP, FSDP2 and DTensor on two processes, each against one process on PyTorch's layers."""

import copy
import faulthandler
import functools
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import naiad
from support import calls
from support.models import products
from support.targets import Target, assert_accurate

RANKS = 2
# Every rank draws the same values, so none need be sent. Gloo's scatter can spin for ever.
distribute = functools.partial(distribute_tensor, src_data_rank=None)
ops = torch.ops.triton


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(16, 24), nn.Linear(16, 24)
        self.down_proj, self.act_fn = nn.Linear(24, 16), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.Flatten(), nn.Linear(36, 16), MLP())


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_trains_alike(model, reference, x, share=lambda batch: batch):
    """Takes two steps, of which the second reads the first one's update."""
    reference.double()
    for _ in range(2):
        for each, batch in ((model, share(x)), (reference, x.double())):
            each.zero_grad()
            each(batch).square().mean().backward()
            torch.optim.SGD(each.parameters(), lr=0.5).step()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert_accurate(whole(ours.grad), theirs.grad, 3e-5)
    assert "aten" not in products(model, share(x))


def own_half(batch):
    return batch.chunk(RANKS)[dist.get_rank()]


def ddp(mesh):
    reference = network()
    model = nn.parallel.DistributedDataParallel(naiad.patch(copy.deepcopy(reference)))
    assert_trains_alike(model, reference, torch.randn(8, 3, 7, 7), own_half)


def fsdp(mesh, before=naiad.patch, after=lambda model: model):
    reference = network()
    model = before(copy.deepcopy(reference))
    for part in (model[0], model[3], model):
        fully_shard(part, mesh=mesh)
    x = torch.randn(8, 3, 7, 7)
    assert_trains_alike(after(model), reference, x, own_half)
    assert products(model, x)["gated_proj"] == 1


def fsdp_patched_afterwards(mesh):
    fsdp(mesh, before=lambda model: model, after=naiad.patch)


def tensor_parallel(mesh):
    reference = MLP()
    plan = {
        "gate_proj": ColwiseParallel(),
        "up_proj": ColwiseParallel(),
        "down_proj": RowwiseParallel(),
    }
    model = parallelize_module(
        naiad.patch(copy.deepcopy(reference)), mesh, plan, src_data_rank=None
    )
    assert_trains_alike(model, reference, torch.randn(2, 3, 16))


def fused_tensor_parallel(mesh):
    """The column-parallel gate and the row-parallel layer after it exchange nothing."""
    tensors = [torch.randn(shape) for shape in [(2, 3, 16), (24, 16), (24, 16), (16, 24)]]
    places = [Replicate(), Shard(0), Shard(0), Shard(1)]
    x, w1, w2, down = leaves = [
        distribute(tensor, mesh, [place]).requires_grad_()
        for tensor, place in zip(tensors, places, strict=True)
    ]
    grad = distribute(torch.randn(2, 3, 16), mesh, [Replicate()])
    with CommDebugMode() as traffic:
        output = ops.linear(ops.gated_proj(x, w1, w2), down)
    assert traffic.get_total_counts() == 0
    assert output.placements == (Partial(),)
    grads = torch.autograd.grad(output.redistribute(mesh, [Replicate()]), leaves, grad)
    assert [each.placements[0] for each in grads] == [Partial(), *places[1:]]

    x, w1, w2, down = exact = [tensor.double().requires_grad_() for tensor in tensors]
    expected = F.linear(F.silu(F.linear(x, w1)) * F.linear(x, w2), down)
    expected_grads = torch.autograd.grad(expected, exact, whole(grad).double())
    for ours, theirs in zip([output, *grads], [expected, *expected_grads], strict=True):
        assert_accurate(whole(ours), theirs, 3e-5)


def any_placement(mesh):
    """Odd sizes split unevenly. An activation follows its absence, whose decision is cached."""
    products = [calls.linear((3, 5, 9), 7, name) for name in ("identity", "relu", "gelu")]
    residuals = [calls.with_residual(call) for call in (*products, calls.LAYER.forward("tanh"))]
    for call in [*products, *residuals, *calls.SAMPLES]:
        tensors = call.tensors(Target("cpu"))
        first, second, *_ = tensors
        for split in ({first: 0}, {second: 0}, {first: -1, second: 1}, {first: 0, second: 0}):
            leaves = {
                name: distribute(
                    tensor, mesh, [Shard(split[name]) if name in split else Replicate()]
                ).requires_grad_()
                for name, tensor in tensors.items()
            }
            result = whole(call.run(leaves))
            assert_accurate(result, call.expected(tensors), 1e-5, f"{call.operator} {split}")
            grad = torch.randn(result.shape)
            grads = map(whole, torch.autograd.grad(result, list(leaves.values()), grad))
            expected = calls.expected_gradients(call, tensors, result, grad)
            calls.assert_gradients(call, Target("cpu"), list(grads), expected)


SCENARIOS = [
    ddp,
    fsdp,
    fsdp_patched_afterwards,
    tensor_parallel,
    fused_tensor_parallel,
    any_placement,
]


def run_scenarios(rank, folder):
    faulthandler.dump_traceback_later(300, exit=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120)
    )
    mesh = init_device_mesh("cpu", (RANKS,))
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        try:
            scenario(mesh)
            verdict = "passed"
        except Exception:
            verdict = traceback.format_exc()
        (folder / f"{scenario.__name__}-{rank}").write_text(verdict)
    dist.destroy_process_group()


def test_two_processes_match_one(tmp_path, subtests):
    # One pair of processes serves every scenario, because starting them takes the longest.
    torch.multiprocessing.spawn(run_scenarios, (tmp_path,), nprocs=RANKS)
    for scenario in SCENARIOS:
        with subtests.test(scenario.__name__):
            for rank in range(RANKS):
                verdict = (tmp_path / f"{scenario.__name__}-{rank}").read_text()
                assert verdict == "passed", verdict


def test_every_operator_that_returns_tensors_has_a_sharding_rule():
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("triton::")}
    rules = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
    for name in names - {operator.name() for operator in rules}:
        schema = getattr(ops, name.removeprefix("triton::")).default._schema
        # Those that return a list run any steps, and only on the compiler's plain tensors.
        assert not any(str(result.type) == "Tensor" for result in schema.returns), name
