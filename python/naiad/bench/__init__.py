"""`python -m naiad bench`: Naiad beside PyTorch's kernels, row by row."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import torch

from naiad.bench import cases, compiled, measure, models, report, results, rows, workloads
from naiad.bench.results import Result
from naiad.bench.worker import JobFailed, Worker

_QUICK_ROW_S = 60
_SLOW_ROW_S = 600
# Starting a process on the GPU takes about as long as compiling for this many rows.
_ROWS_PER_JOB = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    passes = dict.fromkeys(name for suite in rows.SUITES.values() for name in suite.passes)
    passes |= dict.fromkeys(row.pass_ for row in models.rows(on_gpu=True))
    passes |= dict.fromkeys(compiled.PASSES)
    group = parser.add_argument_group("which rows")
    for flag, choices, text in (
        ("--suite", [*rows.SUITES, "models"], f"default: {' '.join(rows.DEFAULT_SUITES)}"),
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
    group.add_argument(
        "--held",
        nargs="+",
        type=int,
        default=[0],
        metavar="N",
        help="time each operator while a kernel on another stream holds N multiprocessors",
    )
    group.add_argument("--list", action="store_true", help="show the rows and measure nothing")

    group = parser.add_argument_group("how to measure")
    group.add_argument("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    group.add_argument(
        "--peer",
        nargs="+",
        default=cases.PEERS,
        choices=[*cases.PEERS, *compiled.PEERS, "none"],
        help="default: all; `--peer cudnn cublas eager` skips those that take long to compile",
    )
    group.add_argument(
        "--untuned", action="store_true", help="run only Naiad's heuristic choice, with no tuning"
    )
    group.add_argument(
        "--candidates", action="store_true", help="also check and time each of Naiad's candidates"
    )
    group.add_argument(
        "--seconds", type=float, help="of timing for each row; default: 0.1 on a GPU, 1 on a CPU"
    )
    group.add_argument(
        "--timeout",
        type=float,
        help=f"seconds until a row is given up; default: {_QUICK_ROW_S} on a GPU, and "
        f"{_SLOW_ROW_S} for a CPU, whole models and compiled peers",
    )
    group.add_argument(
        "--jobs",
        type=int,
        default=min(len(os.sched_getaffinity(0)), 16),
        help="processes that compile GPU kernels, or whole models, side by side; with 1, "
        "first_call_s is that of compiling alone",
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
    passes, own_shapes = vars(args)["pass"], args.workloads != workloads.DEFAULT_FILE
    filters = rows.Filters(args.suite, args.name, args.math, args.layout, passes, own_shapes)
    selected = rows.select(workloads.load(args.workloads), filters, on_gpu)
    if min(args.held) < 0 or (any(args.held) and not on_gpu):
        raise ValueError("--held takes counts of a GPU's multiprocessors, from 0 up")
    selected = [replace(row, held=held) for row in selected for held in dict.fromkeys(args.held)]
    if "models" in args.suite:
        selected += filter(filters.admit, models.rows(on_gpu))
        selected += compiled.rows(filters, on_gpu)
    if not selected:
        raise ValueError("no row passes the filters; --list shows the rows")
    return selected


def _timeout_s(args: argparse.Namespace, row: rows.Row, device: torch.device) -> float:
    slow = device.type == "cpu" or row.suite in ("models", "gated_proj")
    return args.timeout or (_SLOW_ROW_S if slow else _QUICK_ROW_S)


def _compile_ahead(
    args: argparse.Namespace, selected: list[rows.Row], options: measure.Options
) -> None:
    """Fills the disk cache on all cores. Rows must be timed alone, but need not compile alone."""
    operators = [row for row in selected if row.shape and row.held == args.held[0]]
    jobs = min(args.jobs, len(operators) // _ROWS_PER_JOB)
    if jobs < 2:
        return
    start = time.monotonic()
    deadline = start + 2 * (args.timeout or _QUICK_ROW_S)
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker())) for _ in range(jobs)]
        for index, worker in enumerate(workers):
            worker.start(measure.compile_kernels, operators[index::jobs], options)
        for worker in workers:
            # A row that failed here fails again when it is measured, and is reported then.
            with suppress(JobFailed):
                worker.wait(max(deadline - time.monotonic(), 0))
    print(f"Compiled in {jobs} processes in {time.monotonic() - start:.0f} s", flush=True)


def _measure_rows(
    args: argparse.Namespace,
    selected: list[rows.Row],
    options: measure.Options,
    device_name: str,
    worker: Worker,
) -> Iterator[Result]:
    for row in selected:
        if row.pass_ in compiled.PASSES:
            continue
        try:
            job = models.measure if row.suite == "models" else measure.measure
            yield worker.call(_timeout_s(args, row, options.device), job, row, options)
        except JobFailed as failure:
            yield Result.of(row, device_name, options.tuned, str(failure))
    worker.close()  # Frees its memory on the GPU.
    whole = [row for row in selected if row.pass_ in compiled.PASSES]
    yield from compiled.measure(whole, options, args.jobs, args.timeout or _SLOW_ROW_S, device_name)


def _measure_all(args: argparse.Namespace, worker: Worker) -> list[Result]:
    device, device_name = worker.call(_SLOW_ROW_S, _find_device, args.device)
    selected = _select(args, on_gpu=device.type == "cuda")
    results.prepare(args.output)
    seconds = args.seconds or (0.1 if device.type == "cuda" else 1.0)
    options = measure.Options(device, not args.untuned, seconds, args.peer, args.candidates)
    print(f"{len(selected)} rows on {device_name}, torch {torch.__version__}", flush=True)
    if device.type == "cuda":
        _compile_ahead(args, selected, options)
    measured = []
    for result in _measure_rows(args, selected, options, device_name, worker):
        results.append(args.output, [result])
        print(result.row, result.summary(), flush=True)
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
        with closing(Worker()) as worker:
            shown = _merge(args.merge, args.output) if args.merge else _measure_all(args, worker)
        print(f"\n{report.means(shown)}\n", flush=True)
        _publish(args.output, not args.no_chart)
    except (JobFailed, OSError, ValueError) as error:
        print(f"naiad bench: {error}", file=sys.stderr)
        return 2
    return int(any(result.failure for result in shown))
