"""The switch, the contest, stored verdicts and the report, in real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import naiad
from naiad.__main__ import main
from support import planning
from support.processes import Fork, in_new_process

FLOPS = 2 * 24 * 40 * 56
# More than any contest takes.
CALLS = 80


def multiply(times=1, device="cpu"):
    """Returns the report's one row, if there is one."""
    naiad.report(reset=True)
    a, b = torch.randn(24, 40, device=device), torch.randn(40, 56, device=device)
    for _ in range(times):
        torch.testing.assert_close((a @ b).cpu(), (a.cpu()[:, :, None] * b.cpu()).sum(1))
        naiad.wait()
    rows = naiad.report().rows
    return vars(rows[0]) if rows else None


def test_a_block_puts_the_earlier_state_back():
    assert multiply() is None
    with naiad.enabled(always=True):
        with pytest.raises(ZeroDivisionError), naiad.enabled():
            naiad.disable()
            assert multiply() is None
            raise ZeroDivisionError
        assert multiply()["flops"] == FLOPS
    assert multiply() is None


def test_the_report_counts_until_it_is_reset():
    with naiad.enabled(always=True):
        multiply(3)
        torch.arange(4).view(2, 2).mm(torch.arange(4).view(2, 2))
    report = naiad.report(reset=True)
    assert (report.flops, report.share) == (3 * FLOPS, 3 * FLOPS / (3 * FLOPS + 16))
    summary, _, first, second = str(report).splitlines()
    assert "in 3 of 4 calls" in summary
    assert first.split()[1:] == ["3", "3", "cpu", "mm", "float32", "24x40,", "40x56"]
    assert second.endswith("got Long")
    empty = naiad.report()
    assert (empty.rows, empty.flops, empty.share) == ([], 0, 0)


def test_endless_shapes_are_counted_in_bounded_room():
    naiad.report(reset=True)
    column, sizes = torch.ones(6000, 1), range(1, 6000)
    with naiad.enabled():
        for rows in sizes:
            column[:rows] @ column[:1]
    report = naiad.report(reset=True)
    assert len(report.rows) <= 4097
    assert sum(row.flops_seen for row in report.rows) == 2 * sum(sizes)
    assert len(str(report).splitlines()) == 43


def contest(device):
    naiad.enable()
    return [multiply(times, device) for times in (1, CALLS, 5)]


def after_a_first_call(device):
    naiad.enable()
    multiply(1, device)
    return multiply(5, device)


def cache_command(*arguments):
    return main(["cache", *arguments])


def test_a_verdict_is_reached_stored_and_shipped(tmp_path, device):
    first, timed, later = in_new_process(tmp_path / "home", contest, device).value
    assert (first["calls_on_naiad"], first["reason"]) == (0, "the first call of a shape")
    assert 7 <= timed["calls_on_naiad"] <= CALLS - 7

    file = tmp_path / "choices.json"
    assert in_new_process(tmp_path / "home", cache_command, "export", str(file)).value == 0
    export = json.loads(file.read_text())
    (verdict,) = export["verdicts"]
    assert later["calls_on_naiad"] == 5 * verdict["naiad_wins"]
    assert verdict["peer"].startswith(f"torch {torch.__version__.partition('+')[0]}")

    def on_another_machine(name, **edits):
        file.write_text(json.dumps(export | {"verdicts": [verdict | edits]}))
        assert in_new_process(tmp_path / name, cache_command, "import", str(file)).value == 0
        return in_new_process(tmp_path / name, after_a_first_call, device).value

    times = {"naiad_microseconds": 10.0, "pytorch_microseconds": 30.0}
    won = on_another_machine("won", naiad_wins=True, **times)
    assert (won["calls_on_naiad"], won["seconds_saved"]) == (5, pytest.approx(100e-6))
    lost = on_another_machine("lost", naiad_wins=False, **times)
    assert lost["calls_on_naiad"] == 0
    assert lost["reason"] == "no clear win: Naiad 10.0 µs, PyTorch 30.0 µs"
    lapsed = on_another_machine("lapsed", naiad_wins=False, configs=[])
    assert lapsed["reason"] == "the two were being timed"


def list_and_clear():
    contest("cpu")
    return [cache_command(*it) for it in (["list"], ["clear", "--keep-choices"], ["clear"], [])]


def test_verdicts_are_listed_and_cleared_with_the_choices(tmp_path):
    program = f"import runpy; runpy.run_path({__file__!r})['list_and_clear']()"
    output = run_python(tmp_path, "-c", program).stdout
    assert output.count("takes mm float32 24x40, 40x56") == 1
    assert "Removed kernels: 0, choices: 0\nRemoved kernels: 0, choices: 0, verdicts: 1" in output


def test_deterministic_mode_depends_on_no_timing(device):
    is_hopper = device == "cpu" or planning.is_hopper()
    torch.use_deterministic_algorithms(True, warn_only=True)
    with naiad.enabled():
        assert multiply(CALLS, device)["calls_on_naiad"] == CALLS * is_hopper


@pytest.mark.gpu
def test_a_graph_captures_naiads_kernel_however_early_it_comes():
    if not planning.is_hopper():
        pytest.skip("only on Hopper does an untimed call go to Naiad")
    a, graph = torch.randn(72, 88, device="cuda"), torch.cuda.CUDAGraph()
    naiad.report(reset=True)
    with naiad.enabled(), torch.cuda.graph(graph):
        product = a @ a.T
    assert naiad.report().share == 1
    a.normal_()
    graph.replay()
    torch.testing.assert_close(product.double(), a.double() @ a.double().T, rtol=1e-5, atol=1e-4)


def in_a_fork():
    naiad.enable(always=True)
    multiply(2)
    counts = Fork(lambda: [naiad.report().flops, multiply()["flops"]]).result()
    return [*counts, naiad.report().flops]


def test_a_fork_stays_enabled_and_counts_for_itself(tmp_path):
    assert in_new_process(tmp_path, in_a_fork).value == [0, FLOPS, 2 * FLOPS]


def run_python(folder, *arguments, **environment):
    tests = str(Path(__file__).parents[1])
    paths = os.pathsep.join([tests, *filter(None, [os.environ.get("PYTHONPATH")])])
    environment |= {"NAIAD_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": paths}
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("always", "ran 100.0%"), ("1", "ran 0.0%"), ("0", "saw no"), ("maybe", "saw no")],
)
def test_the_environment_enables_the_library_alone(setting, expected, tmp_path):
    program = (
        f"import torch; torch.ops.load_library({naiad.library_path()!r}); "
        "torch.ones(8, 8) @ torch.ones(8, 8); print(torch.ops.triton.report())"
    )
    child = run_python(tmp_path, "-c", program, NAIAD_ENABLE=setting)
    assert child.stdout.startswith(f"Naiad {expected}"), child.stderr
    assert ("ignoring NAIAD_ENABLE" in child.stderr) == (setting == "maybe")


PROGRAM = """
import sys, torch, neighbour
print(__name__, sys.argv[1:])
torch.ones(8, 8) @ torch.ones(8, 8)
eval(sys.argv[-1])
"""


@pytest.mark.parametrize(
    ("command", "ending", "status"),
    [
        (["--always", "{}/train.py"], "sys.exit(7)", 7),
        (["--always", "-m", "train"], "None", 0),
        (["{}/train.py"], "1 / 0", 1),
    ],
)
def test_run_passes_on_a_programs_arguments_and_status(command, ending, status, tmp_path):
    folder = tmp_path if "-m" in command else tmp_path / "my project"
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(PROGRAM)
    (folder / "neighbour.py").touch()
    arguments = ["--always", "--", "-m", "--version", "-h", ending]
    command = [word.format(folder) for word in command]
    child = run_python(tmp_path, "-m", "naiad", "run", *command, *arguments)
    assert (child.stdout, child.returncode) == (f"__main__ {arguments}\n", status), child.stderr
    assert f"Naiad ran {100.0 * ('--always' in command)}%" in child.stderr
    assert ("ZeroDivisionError" in child.stderr) == (status == 1)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "name a script"),
        (["absent.py"], "no file absent.py"),
        (["-m", "absent.x"], "no module"),
    ],
)
def test_run_names_what_is_missing(arguments, complaint, capsys):
    assert main(["run", *arguments]) == 2
    assert complaint in capsys.readouterr().err
