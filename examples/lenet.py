"""Trains LeNet-5 on MNIST with Naiad's layers: the twin of the Rust program in `lenet/`."""

import argparse
import gzip
import math
import struct
import sys
import time
import zlib
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import naiad

SAMPLE = Path(__file__).parent / "lenet" / "sample"
TRAIN_BATCH = 128
TEST_BATCH = 256


class LeNet(nn.Module):
    """For 32x32 images. `layers` is `naiad.nn` or `torch.nn`."""

    def __init__(self, layers: ModuleType) -> None:
        super().__init__()
        self.conv1 = layers.Conv2d(1, 6, 5)
        self.conv2 = layers.Conv2d(6, 16, 5)
        self.fc1 = layers.Linear(400, 120)
        self.fc2 = layers.Linear(120, 84)
        self.fc3 = layers.Linear(84, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.avg_pool2d(self.conv1(x).relu(), 2)
        x = F.avg_pool2d(self.conv2(x).relu(), 2).flatten(1)
        return self.fc3(self.fc2(self.fc1(x).relu()).relu())


def read_idx(root: Path, stem: str, rank: int) -> Tensor:
    """Reads an array of bytes from an IDX file, gzipped or not, under any of its usual names."""
    names = [f"{stem}{mark}idx{rank}-ubyte{end}" for mark in "-." for end in ("", ".gz")]
    paths = [folder / name for folder in (root, root / "MNIST" / "raw") for name in names]
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        raise ValueError(f"{paths[0]} is missing (also tried .gz, .idx for -idx, and MNIST/raw)")
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = struct.unpack_from(f">{rank + 1}I", data)
    except (EOFError, OSError, struct.error, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    values = data[4 * (rank + 1) :]
    if magic != 0x800 + rank or not values or len(values) != math.prod(shape):
        raise ValueError(f"{path} is cut short, or is no IDX file of bytes with rank {rank}")
    return torch.frombuffer(bytearray(values), dtype=torch.uint8).view(shape)


def load(root: Path, part: str, device: str) -> tuple[Tensor, Tensor]:
    """Returns images scaled to [0, 1] and padded to 32x32, and their labels."""
    images, labels = read_idx(root, f"{part}-images", 3), read_idx(root, f"{part}-labels", 1)
    if images.shape != (len(labels), 28, 28) or labels.max() > 9:
        raise ValueError(
            f"{root}: expected {part}-labels to hold one digit for each 28x28 image of "
            f"{part}-images, got {len(labels)} labels up to {labels.max()} for {list(images.shape)}"
        )
    return F.pad(images.to(device)[:, None] / 255, [2] * 4), labels.to(device).long()


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor
) -> float:
    """Takes one shuffled pass, and returns the mean of the batches' losses."""
    losses = []
    for batch in torch.randperm(len(labels)).to(labels.device).split(TRAIN_BATCH):
        loss = F.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    logits = torch.cat([model(batch) for batch in images.split(TEST_BATCH)])
    return (logits.argmax(1) == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="MNIST's IDX files; default: a built-in sample")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, metavar="FILE", help="for the state dict")
    parser.add_argument("--layers", choices=["naiad", "torch"], default="naiad")
    parser.add_argument("--tune", action="store_true", help="time the kernels for each shape")
    args = parser.parse_args()
    if args.save and not args.save.parent.is_dir():
        parser.error(f"--save: {args.save.parent} is not a folder")

    try:
        train, test = (load(args.data or SAMPLE, part, args.device) for part in ("train", "t10k"))
    except ValueError as error:
        sys.exit(f"lenet: {error}")
    source = args.data or "a sample of MNIST (--data takes the full set)"
    print(f"{len(train[1])} training and {len(test[1])} test digits from {source}")

    torch.manual_seed(args.seed)
    torch.backends.cudnn.benchmark = args.tune
    model = LeNet(naiad.nn if args.layers == "naiad" else nn).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    start = time.perf_counter()
    for epoch in range(1, args.epochs + 1):
        loss = train_epoch(model, optimizer, *train)
        print(f"Epoch {epoch}: loss={loss:.4f}, test_acc={accuracy(model, *test):.4f}", flush=True)
    print(f"{time.perf_counter() - start:.1f} s on {args.device}, with {args.layers}'s layers")
    if args.save:
        torch.save(model.cpu().state_dict(), args.save)


if __name__ == "__main__":
    main()
