"""One decoding step of a gated MLP, on Naiad and on eager PyTorch: error and time of each."""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.benchmark import Timer

import naiad


def eager_projection(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def compare(title: str, exact: Tensor, contenders: dict[str, Callable[[], Tensor]]) -> None:
    print(title)
    for name, call in contenders.items():
        error = (call() - exact).norm() / exact.norm()
        timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
        seconds = timer.blocked_autorange(min_run_time=0.3).median
        print(f"  {name:<8} {1e6 * seconds:9.1f} µs   error against float64 {error:.1e}")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--inner", type=int, default=11264)
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True  # Naiad follows this switch, and tunes.
    mlp = naiad.nn.GatedMLP(args.hidden, args.inner, device=args.device, dtype=torch.bfloat16)
    x = torch.randn(1, 1, args.hidden, device=args.device, dtype=torch.bfloat16)
    gate, up, down = mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight
    exact = eager_projection(x.double(), gate.double(), up.double())

    print(f"bfloat16 input {list(x.shape)}, inner size {args.inner}, on {args.device}")
    compare(
        "Gated projection",
        exact,
        {
            "Naiad": lambda: naiad.functional.gated_proj(x, gate, up),
            "PyTorch": lambda: eager_projection(x, gate, up),
        },
    )
    compare(
        "With the down projection",
        F.linear(exact, down.double()),
        {"Naiad": lambda: mlp(x), "PyTorch": lambda: F.linear(eager_projection(x, gate, up), down)},
    )


if __name__ == "__main__":
    main()
