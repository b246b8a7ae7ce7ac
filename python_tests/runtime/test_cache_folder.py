"""The cache folder between processes: shared, damaged, missing and read-only."""

import os
import resource
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import pytest

from naiad._library import control
from support.layers import check_conv, check_linear, counts_after_linear
from support.processes import Fork, in_new_process

NOBODY = 65534


def entries() -> list[Path]:
    return sorted(Path(os.environ["NAIAD_CACHE_DIR"]).glob("*/[0-9a-f]*"))


def cold_warm_damaged_and_warm(device):
    counts = [Fork(counts_after_linear, device).result() for _ in range(2)]
    damages = [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    ]
    for index, path in enumerate(entries()):
        path.write_bytes(damages[index % 3](path.read_bytes()))
    return counts + [Fork(counts_after_linear, device).result() for _ in range(2)]


def test_a_second_process_does_no_work_and_damage_is_repaired(device, tmp_path):
    outcome = in_new_process(
        tmp_path, cold_warm_damaged_and_warm, device, NAIAD_AUTOTUNE="1", NAIAD_LOG="info"
    )
    cold, warm, damaged, repaired = outcome.value
    for counts in (cold, damaged):
        assert counts["trials"] > 1 and counts["disk_hits"] == 0
        assert (counts["compiles"] > 0) == (device == "cuda")
    for counts in (warm, repaired):
        assert (counts["plans"], counts["compiles"], counts["trials"]) == (1, 0, 0)
        assert counts["disk_hits"] > 0
    assert len(outcome.lines("tuned linear")) == 2
    assert len(outcome.lines("compiled")) == cold["compiles"] + damaged["compiles"]
    assert not outcome.lines("warning")


def several_layers(device):
    for columns in (8, 24) if device == "cuda" else range(8, 16):
        check_linear(device, columns=columns)
    check_conv(device)


def several_layers_until(marker, device):
    """A quick machine would otherwise finish before anything is deleted."""
    several_layers(device)
    while not marker.exists():
        control("forget")
        several_layers(device)


def eight_processes_under_deletion(device):
    marker = Path(os.environ["NAIAD_CACHE_DIR"]).with_name("deleted")
    workers = [Fork(several_layers_until, marker, device) for _ in range(8)]
    done, deleted = threading.Event(), []

    def delete():
        while not done.wait(0.02):
            deleted.extend(Path(os.environ["NAIAD_CACHE_DIR"]).glob("*"))
            shutil.rmtree(os.environ["NAIAD_CACHE_DIR"], ignore_errors=True)
            if deleted:
                marker.touch()

    deleter = threading.Thread(target=delete)
    deleter.start()
    statuses = [worker.status() for worker in workers]
    done.set()
    deleter.join()
    return statuses, len(deleted)


def test_eight_processes_share_a_folder_that_is_being_deleted(device, tmp_path):
    # Only tuning writes entries on a CPU. On a GPU, compiling does.
    tune = str(int(device == "cpu"))
    outcome = in_new_process(
        tmp_path / "cache", eight_processes_under_deletion, device, NAIAD_AUTOTUNE=tune
    )
    statuses, deleted = outcome.value
    assert statuses == [0] * 8, outcome.stderr
    assert deleted > 0


def with_small_files(on_excess):
    signal.signal(signal.SIGXFSZ, on_excess)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    return counts_after_linear("cpu")


def killed_then_full_then_twice():
    killed = Fork(with_small_files, signal.SIG_DFL).status()
    Fork(with_small_files, signal.SIG_IGN).result()
    return killed, len(entries()), [Fork(counts_after_linear, "cpu").result() for _ in range(2)]


def test_a_writer_that_is_killed_or_runs_out_of_room_leaves_no_entry(tmp_path):
    outcome = in_new_process(tmp_path, killed_then_full_then_twice, NAIAD_AUTOTUNE="1")
    killed, left, (first, second) = outcome.value
    assert (killed, left) == (-signal.SIGXFSZ, 0)
    assert [path.stat().st_size for path in tmp_path.glob("*/.unfinished-*")] == [100]
    assert len(outcome.lines("warning")) == 1
    assert first["trials"] > 0 and second["trials"] == 0


def unprivileged(function, *arguments):
    if os.geteuid() == 0:
        os.setuid(NOBODY)
    return function(*arguments)


def with_a_read_only_cache():
    root = Path(os.environ["NAIAD_CACHE_DIR"])
    Fork(counts_after_linear, "cpu").result()
    for path in [root, *root.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)
    warm = Fork(unprivileged, counts_after_linear, "cpu").result()
    os.write(2, b"naiad: new shapes follow\n")
    Fork(unprivileged, several_layers, "cpu").result()
    return warm


def test_a_read_only_cache_is_used_and_new_shapes_warn_once():
    # Another user cannot enter pytest's folders.
    with tempfile.TemporaryDirectory() as folder:
        outcome = in_new_process(
            folder, with_a_read_only_cache, NAIAD_AUTOTUNE="1", NAIAD_LOG="warn"
        )
    assert (outcome.value["trials"], outcome.value["disk_hits"]) == (0, 1)
    marker, warning = outcome.lines("")
    assert marker.endswith("new shapes follow") and folder in warning


@pytest.mark.parametrize("fault", ["no home", "a file"])
def test_with_no_folder_it_runs_from_memory_with_one_warning(fault, tmp_path):
    file = tmp_path / "file"
    file.write_text("mine")
    cache = "" if fault == "no home" else file
    settings = {"HOME": os.devnull, "XDG_CACHE_HOME": "", "NAIAD_AUTOTUNE": "1"}
    outcome = in_new_process(cache, several_layers, "cpu", NAIAD_LOG="warn", **settings)
    (warning,) = outcome.lines("")
    assert "stay in memory" in warning and file.read_text() == "mine"
