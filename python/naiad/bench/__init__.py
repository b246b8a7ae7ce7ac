"""`python -m naiad bench`: Naiad beside PyTorch's kernels, row by row."""

import argparse
import sys
from contextlib import closing
from pathlib import Path

import torch

from naiad.bench import cases, measure, report, results, rows, workloads
from naiad.bench.results import Result
from naiad.bench.worker import JobFailed, Worker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    passes = dict.fromkeys(name for suite in rows.SUITES.values() for name in suite.passes)
    group = parser.add_argument_group("which rows")
    for flag, choices, text in (
        ("--suite", rows.SUITES, f"default: {' '.join(rows.DEFAULT_SUITES)}"),
        ("--math", rows.MATHS, "default: each suite's usual kinds"),
        ("--layout", rows.LAYOUTS, "crsk is NCHW data through conv_fprop, bprop and wgrad"),
        ("--pass", passes, "default: all"),
    ):
        group.add_argument(flag, nargs="+", default=[], choices=list(choices), help=text)
    group.add_argument("--name", nargs="+", default=[], metavar="GLOB", help="such as 'resnet-*'")
    group.add_argument(
        "--workloads",
        type=Path,
        default=workloads.DEFAULT_FILE,
        metavar="JSON",
        help="other shapes",
    )
    group.add_argument("--list", action="store_true", help="show the rows and measure nothing")

    group = parser.add_argument_group("how to measure")
    group.add_argument("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    group.add_argument(
        "--peer",
        nargs="+",
        default=cases.PEERS,
        choices=[*cases.PEERS, "none"],
        help="default: all",
    )
    group.add_argument("--untuned", action="store_true", help="run Naiad's heuristic choice")
    group.add_argument(
        "--candidates", action="store_true", help="also check and time each of Naiad's candidates"
    )
    group.add_argument(
        "--seconds", type=float, help="of timing for each row; default: 0.1 on a GPU, 1 on a CPU"
    )
    group.add_argument(
        "--timeout", type=float, default=600, help="seconds until a row is given up; default: 600"
    )

    group = parser.add_argument_group("results")
    group.add_argument(
        "--output",
        type=Path,
        default=Path("bench-results/results.csv"),
        metavar="CSV",
        help="rows are added to it, and a .md and a .png go beside it; default: %(default)s",
    )
    group.add_argument("--no-chart", action="store_true", help="leave the .png out")
    group.add_argument(
        "--merge",
        nargs="+",
        type=Path,
        metavar="CSV",
        help="measure nothing: add these runs to --output, keeping the last result of each row",
    )


def _find_device(name: str | None) -> tuple[torch.device, str]:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"expected cpu or cuda, got {name}")
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
    return device, measure.device_name(device)


def _select(args: argparse.Namespace, on_gpu: bool) -> list[rows.Row]:
    filters = rows.Filters(args.suite, args.name, args.math, args.layout, vars(args)["pass"])
    selected = rows.select(workloads.load(args.workloads), filters, on_gpu)
    if not selected:
        raise ValueError("no row passes the filters; --list shows the rows")
    return selected


def _measure_all(args: argparse.Namespace, worker: Worker) -> list[Result]:
    device, device_name = worker.call(_find_device, args.device)
    selected = _select(args, on_gpu=device.type == "cuda")
    results.prepare(args.output)
    seconds = args.seconds or (0.1 if device.type == "cuda" else 1.0)
    options = measure.Options(device, not args.untuned, seconds, args.peer, args.candidates)
    print(f"{len(selected)} rows on {device_name}, torch {torch.__version__}", flush=True)
    measured = []
    for row in selected:
        try:
            result = worker.call(measure.measure, row, options)
        except JobFailed as failure:
            result = Result.of(row, device_name, options.tuned)
            result.failure = str(failure)
        results.append(args.output, [result])
        print(row, result.summary(), flush=True)
        measured.append(result)
    return measured


def _merge(sources: list[Path], output: Path) -> list[Result]:
    added = [result for source in sources for result in results.read(source)]
    results.prepare(output)
    merged = results.latest(results.read(output) + added)
    results.write(output, merged)
    return merged


def _publish(table: Path, with_chart: bool) -> None:
    everything = results.latest(results.read(table))
    written = [table, table.with_suffix(".md")]
    written[1].write_text(report.markdown(everything), encoding="utf-8")
    if with_chart and everything:
        try:
            report.chart(everything, table.with_suffix(".png"))
            written.append(table.with_suffix(".png"))
        except ImportError:
            print("The chart needs matplotlib: pip install matplotlib", file=sys.stderr)
    print("Wrote", ", ".join(map(str, written)))


def run(args: argparse.Namespace) -> int:
    """Returns 0, or 1 if a row failed, or 2 if the request was wrong."""
    try:
        if args.output.suffix != ".csv":
            raise ValueError(f"--output must end in .csv, got {args.output}")
        if args.list:
            on_gpu = args.device != "cpu" if args.device else torch.cuda.is_available()
            for row in _select(args, on_gpu):
                print(f"{row.suite:<16}{row}")
            return 0
        with closing(Worker(args.timeout)) as worker:
            shown = _merge(args.merge, args.output) if args.merge else _measure_all(args, worker)
        print(f"\n{report.means(shown)}\n", flush=True)
        _publish(args.output, not args.no_chart)
    except (JobFailed, OSError, ValueError) as error:
        print(f"naiad bench: {error}", file=sys.stderr)
        return 2
    return int(any(result.failure for result in shown))
