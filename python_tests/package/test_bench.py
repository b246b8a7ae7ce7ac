"""`python -m naiad bench`, on shapes that take no time."""

import csv
import json
import math
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

from naiad.__main__ import main
from naiad.bench import cases, measure, report, rows, workloads
from naiad.bench.worker import JobFailed, Worker
from support.bench import CONV, PRODUCT, result


@pytest.fixture
def shapes(tmp_path):
    path = tmp_path / "shapes.json"
    path.write_text(json.dumps({"conv": [CONV], "linear": [PRODUCT], "gated_proj": [PRODUCT]}))
    return path


def test_every_suite_runs_and_is_published(device, shapes, tmp_path):
    table = tmp_path / "out" / "results.csv"
    flags = f"""--device {device} --suite {" ".join(rows.SUITES)} models --name tiny lenet*
        --math {"tf32" if device == "cuda" else "fp32"} --layout nchw nhwc crsk
        --peer cudnn cublas eager --seconds 0.001 --jobs 2 --no-chart"""
    tuned = device == "cpu"  # Compiling every candidate for a GPU would take a minute.
    flags += "" if tuned else " --untuned"
    command = [sys.executable, "-m", "naiad", "bench", "--workloads", shapes, "--output", table]
    done = subprocess.run([*command, *flags.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    with table.open() as file:
        lines = list(csv.DictReader(file))
    assert len(lines) == 9 + 1 + 1 + 2 + 1 + 8 + 2
    for line in lines:
        ratio = float(line["best_peer_us"]) / float(line["naiad_us"])
        assert float(line["speedup"]) == pytest.approx(ratio, rel=1e-4)
        assert 0 < float(line["error"]) < 2e-3
        assert bool(line["untuned_us"]) == (tuned and line["suite"] != "models")
    assert ("| conv | " if tuned else "| conv, untuned | ") in done.stdout
    assert "## linear_backward" in table.with_suffix(".md").read_text()


@pytest.mark.parametrize("factor", [1.001, math.nan])
def test_a_wrong_answer_fails_its_row(monkeypatch, factor):
    build = cases.build

    def wrong(row, device):
        return replace(build(row, device), to_torch_order=lambda result: result * factor)

    monkeypatch.setattr(cases, "build", wrong)
    row = rows.Row("conv", "tiny", "fp32", "nchw", "fprop", workloads.Conv(**CONV))
    options = measure.Options(torch.device("cpu"), False, 0.001, ["eager"], candidates=False)
    assert "error above 1e-05: naiad" in measure.measure(row, options).failure


def test_a_norm_pass_has_the_floor_of_its_trips_through_memory():
    shape = workloads.Conv(**CONV)
    floors = [
        rows.Row("norm", "tiny", "bf16", "nhwc", pass_, shape).h100_floor_us()
        for pass_ in ("statistics", "normalise", "residual")
    ]
    once = math.prod(shape.output_shape) * 2 / 3.25e6
    assert floors == pytest.approx([once, 2 * once, 3 * once])


def test_inputs_rotate_until_twice_the_cache_is_displaced():
    assert measure.rotation(read_bytes=1, written_bytes=40, cache_bytes=50) == 100
    assert measure.rotation(read_bytes=1, written_bytes=90, cache_bytes=50) == 2


@pytest.mark.parametrize(("pass_", "width"), [("bprop", 512 * 256), ("wgrad", 64 * 256)])
def test_a_gradients_inputs_are_only_what_it_reads(pass_, width):
    shape = workloads.Product(**PRODUCT, weights=1)
    row = rows.Row("linear_backward", "tiny", "fp32", "", pass_, shape)
    drawn = cases.build(row, torch.device("cpu")).draw()
    assert [tensor.numel() for tensor in drawn] == [width, 64 * 512]


def test_a_job_that_raises_dies_or_hangs_costs_only_itself():
    worker = Worker()
    try:
        for timeout, job, argument, reason in [
            (60, int, "x", "ValueError"),
            (60, os._exit, 3, "died with status 3"),
            (0.1, time.sleep, 60, "no result after 0.1 s"),
        ]:
            with pytest.raises(JobFailed, match=reason):
                worker.call(timeout, job, argument)
            assert worker.call(60, abs, -2) == 2
    finally:
        worker.close()


def test_means_are_geometric_and_leave_failures_out():
    measured = [result("a", 8.0), result("b", 0.5), result("c", 99.0, failure="wrong")]
    assert "| 3 (1 failed) | 2.00 | 0.50 b |" in report.means(measured)


def test_the_summaries_name_the_peer():
    alone = result("a", 2.0, peers="cudnn=4.0", best_peer_us=4.0)
    among = result("b", 2.0, peers="eager=10.0 compiled=9.5", best_peer_us=9.5)
    assert "| cudnn | 1 | 2.00 |" in report.means([alone])
    assert "| best of eager, compiled |" in report.means([among])
    assert among.summary().split() == ["compiled", "9.5", "2.00x"]


def test_filters_narrow_the_rows(capsys):
    flags = "--list --device cuda --name resnet-?-3x3 --math bf16 --layout nhwc --pass bprop"
    assert main(["bench", *flags.split()]) == 0
    assert capsys.readouterr().out.split() == ["conv", "resnet-7-3x3", "bf16", "nhwc", "bprop"]


def test_held_multiprocessors_make_rows_of_their_own(capsys):
    flags = "--list --suite linear --name square --math bf16 --held 0 16 --device"
    assert main(["bench", *flags.split(), "cuda"]) == 0
    assert capsys.readouterr().out.split()[3::4] == ["forward", "forward-held-16"]
    assert main(["bench", *flags.split(), "cpu"]) == 2
    assert "--held takes counts of a GPU's" in capsys.readouterr().err


def test_the_floor_is_the_slower_of_memory_and_arithmetic():
    def floor(count):
        shape = workloads.Product("mlp", count, 4096, 11264, weights=2)
        return rows.Row("gated_proj", "mlp", "bf16", "", "forward", shape).h100_floor_us()

    assert floor(1) == pytest.approx(184.58e6 / 3.25e6, rel=1e-4)
    assert floor(4096) == pytest.approx(4 * 4096 * 4096 * 11264 / 800e6)
