"""The benchmark's compiled models. Tiny ones stand in for them wherever they would run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from naiad.__main__ import main
from naiad.bench import results
from naiad.bench.compiled import catalog


def listed(capsys, flags):
    assert main(["bench", "--list", "--suite", "models", *flags.split()]) == 0
    return [line.split()[1:] for line in capsys.readouterr().out.splitlines()]


def test_a_gpu_has_two_rows_for_each_model(capsys):
    rows = listed(capsys, "--device cuda --pass compiled-graph compiled-loop")
    assert len(rows) == 24 and rows[0] == ["resnet50-train", "bf16", "nhwc", "compiled-loop"]
    assert listed(capsys, "--device cuda --name vae-* --layout nchw --pass compiled-graph") == [
        ["vae-infer", "bf16", "nchw", "compiled-graph"]
    ]


def test_any_model_of_timms_can_be_named(capsys):
    name = "timm/test_resnet-infer"
    assert listed(capsys, f"--device cuda --pass compiled-graph --name {name} timm/x-y") == [
        [name, "bf16", "nhwc", "compiled-graph"]
    ]
    entry = catalog.find(name)
    with torch.device("meta"):
        assert entry.build()(torch.empty(entry.input_shape)).shape == (64, 1000)
    assert not entry.training and catalog.find("timm/test_resnet-train").training


def test_a_cpu_runs_only_those_that_are_named(capsys):
    assert not any(row[0] in catalog.MODELS for row in listed(capsys, "--device cpu"))
    assert listed(capsys, "--device cpu --name vae-*") == [
        ["vae-infer", "fp32", "nhwc", "compiled-loop"]
    ]


@pytest.mark.parametrize(
    ("model", "wanted", "peers"),
    [
        ("vae-infer", ["eager", "compiled-nhwc"], ["eager-nchw", "eager-nhwc", "compiled-nhwc"]),
        ("vocoder-infer", ["eager", "compiled"], ["eager-nhwc", "compiled-nhwc"]),
        ("vae-infer", ["none"], []),
    ],
)
def test_peers_are_chosen_by_name_and_layout(model, wanted, peers):
    assert list(map(str, catalog.peers(catalog.MODELS[model], wanted))) == peers


@pytest.mark.parametrize(
    ("name", "parameters", "output"),
    [
        ("unet2d-train", 7_766_084, (8, 4, 512, 512)),
        ("unet3d-train", 5_602_628, (2, 4, 96, 96, 96)),
        ("vae-infer", 48_438_531, (2, 3, 512, 512)),
        ("vocoder-infer", 13_926_017, (8, 1, 512 * 256)),
        ("llama-train", 243_286_016, (4, 2048, 2048)),
        ("llama-decode", 721_453_056, (1, 1, 4096)),
    ],
)
def test_a_model_keeps_the_size_that_its_figures_are_for(name, parameters, output):
    entry = catalog.MODELS[name]
    with torch.device("meta"):
        model = entry.build()
        assert model(torch.empty(entry.input_shape)).shape == output
        assert model(torch.empty(entry.cpu_input_shape())).shape[0] == min(output[0], 2)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


def test_models_are_measured_side_by_side_and_fail_alone(device, tmp_path):
    table = tmp_path / "results.csv"
    flags = f"--device {device} --suite models --name tiny-* --untuned --seconds 0.001 --no-chart"
    command = [sys.executable, "-m", "support.tiny_bench", "bench", "--output", table, "--jobs=4"]
    folder = Path(__file__).parents[1]
    done = subprocess.run([*command, *flags.split()], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    measured = results.read(table)
    assert len(measured) == 5 * (2 if device == "cuda" else 1)
    failures = {
        "tiny-wrong": "gradients: error",
        "tiny-raises": "cannot compile",
        "tiny-dies": "died",
    }
    for result in measured:
        if result.name in failures:
            assert failures[result.name] in result.failure
            continue
        assert not result.failure
        figures = json.loads(result.config)
        assert list(figures) == ["naiad-nhwc", *catalog.PEERS]
        best = min(figures[peer]["us"] for peer in catalog.PEERS)
        assert result.speedup == pytest.approx(best / figures["naiad-nhwc"]["us"], rel=1e-3)
        # In bfloat16, a tiny model may round to exactly eager's result.
        assert result.error < 2e-2 if device == "cuda" else 0 < result.error < 1e-5
        assert ("gradients_error" in figures["naiad-nhwc"]) == (result.name == "tiny-train")
        assert bool(result.memory_ratio) == (device == "cuda")


def test_an_enabled_model_is_timed_after_its_verdicts(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NAIAD_CACHE_DIR", str(tmp_path / "cache"))
    table = tmp_path / "results.csv"
    flags = f"--device {device} --suite models --name tiny-train --pass enabled-loop --no-chart"
    flags += " --layout nchw nhwc --seconds 0.001"
    command = [sys.executable, "-m", "support.tiny_bench", "bench", "--output", table]
    subprocess.run([*command, *flags.split()], cwd=Path(__file__).parents[1], check=True)
    measured = results.read(table)
    assert [result.layout for result in measured] == ["nchw", "nhwc"]
    for result in measured:
        figures = json.loads(result.config)
        own, eager, patched = (
            figures[f"{it}-{result.layout}"] for it in ("enabled", "eager", "patched")
        )
        assert result.speedup == pytest.approx(eager["us"] / own["us"], rel=1e-3)
        assert own["settled_steps"] >= 16 and patched["us"] > 0


def test_first_steps_leave_the_users_caches_alone(device, tmp_path, monkeypatch):
    caches = {name: tmp_path / name for name in ("NAIAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    for name, folder in caches.items():
        monkeypatch.setenv(name, str(folder))
    table = tmp_path / "results.csv"
    flags = f"--device {device} --suite models --name tiny-train --pass first-step --no-chart"
    command = [sys.executable, "-m", "support.tiny_bench", "bench", "--output", table]
    subprocess.run([*command, *flags.split()], cwd=Path(__file__).parents[1], check=True)
    (result,) = results.read(table)
    assert result.speedup == pytest.approx(result.peer_first_call_s / result.first_call_s, rel=1e-3)
    assert result.best_peer == "compiled-nhwc"
    assert result.error < 0.02
    assert not any(it.is_file() for folder in caches.values() for it in folder.rglob("*"))
