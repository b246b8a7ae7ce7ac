"""Threads, forks, second copies, determinism, and what a long run may hold."""

import hashlib
import os
import random
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import naiad
from naiad._library import control
from support.layers import (
    GEOMETRY,
    assert_product,
    check_conv,
    check_linear,
    counts_after_linear,
    factors,
    ops,
)
from support.processes import Fork, in_new_process


def from_threads(device, count):
    # Made here, so that Naiad is the first to use CUDA on each thread.
    x, weight = factors(device)
    together = threading.Barrier(count)

    def work(_):
        together.wait()
        return ops.linear(x, weight), control("last")

    with ThreadPoolExecutor(count) as pool:
        outcomes = list(pool.map(work, range(count)))
    for result, _ in outcomes:
        assert_product(result, x, weight)
    return naiad.cache_info(), len(outcomes[0][1]["candidates"])


def test_eight_threads_with_a_cold_cache_tune_once(device, tmp_path):
    outcome = in_new_process(
        tmp_path, from_threads, device, 8, NAIAD_AUTOTUNE="1", NAIAD_LOG="debug"
    )
    counts, candidates = outcome.value
    assert counts["plans"] == 1 and 1 < counts["trials"] <= candidates
    assert (len(outcome.lines("tuned")), len(outcome.lines("candidate"))) == (1, candidates)
    assert counts["compiles"] == len(list(tmp_path.glob("kernels-*/*")))


def tune_with_a_deadline():
    signal.alarm(60)
    return counts_after_linear("cpu")


def fork_while_tuning():
    started, done = threading.Event(), threading.Event()

    def keep_tuning():
        # A fork during a draw from the default generator would leave the child with its lock held.
        columns, own = 500, torch.Generator()
        while not done.is_set():
            columns += 1
            x, weight = (torch.randn(rows, 72, generator=own) for rows in (300, columns))
            assert_product(ops.linear(x, weight), x, weight)
            started.set()

    thread = threading.Thread(target=keep_tuning)
    thread.start()
    started.wait()
    statuses = [Fork(tune_with_a_deadline).status() for _ in range(3)]
    done.set()
    thread.join()
    return statuses


def test_a_child_can_tune_though_its_parent_was_tuning_at_the_fork(tmp_path):
    assert in_new_process(tmp_path, fork_while_tuning, NAIAD_AUTOTUNE="1").value == [0] * 3


def load_again(copy):
    check_linear("cpu")
    torch.ops.load_library(naiad.library_path())
    torch.ops.load_library(shutil.copy(naiad.library_path(), copy))
    check_conv("cpu")
    return naiad.cache_info()


def test_a_second_copy_of_the_library_leaves_the_first_in_charge(tmp_path):
    assert in_new_process(tmp_path, load_again, str(tmp_path / "copy.so")).value["plans"] == 2


def doctor_and_a_layer():
    check_linear("cpu")
    return control("doctor")


def test_with_no_gpu_the_driver_says_what_to_do_and_the_cpu_works(tmp_path):
    found = in_new_process(tmp_path, doctor_and_a_layer, CUDA_VISIBLE_DEVICES="").value
    assert "Install an NVIDIA driver" in found["driver"]["error"] and found["gpus"] == []


def long_sums(device):
    """Digests of sums that are long enough to be split."""
    torch.manual_seed(0)
    x, gradient = (torch.randn(16, 16, 24, 24).to(device) for _ in range(2))
    rows, weight = torch.randn(24, 8192).to(device), torch.randn(40, 8192).to(device)
    results = ops.conv_weight_grad(x, gradient, [16, 16, 3, 3], *GEOMETRY), ops.linear(rows, weight)
    return [hashlib.sha256(result.cpu().numpy().tobytes()).hexdigest() for result in results]


def deterministic_sums(device, with_history):
    if with_history:
        torch.backends.cudnn.benchmark = True
        long_sums(device)
        assert naiad.cache_info()["trials"] > 0
    torch.use_deterministic_algorithms(True)
    return long_sums(device), long_sums(device)


def cold_and_tuned(device):
    return [Fork(deterministic_sums, device, history).result() for history in (False, True)]


def test_a_deterministic_result_is_the_same_whatever_was_tuned(device, tmp_path):
    (first, second), tuned = in_new_process(tmp_path, cold_and_tuned, device).value
    assert [second, *tuned] == [first] * 3


def many_image_sizes():
    sizes = random.Random(0)
    for _ in range(200):
        check_conv("cuda", sizes.randint(4, 100), sizes.randint(4, 100))
    return naiad.cache_info()


@pytest.mark.gpu
def test_two_hundred_image_sizes_compile_at_most_twenty_kernels(tmp_path):
    assert 0 < in_new_process(tmp_path, many_image_sizes).value["compiles"] <= 20


def peak_kib():
    """`getrusage` would start from the peak of the process that launched this one."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def ten_thousand_shapes(device):
    x, weight = torch.randn(10_000, 16, device=device), torch.randn(16, 16, device=device)
    for rows in (1, 10, 100, 10_000):
        ops.linear(x[:rows], weight)
    before = peak_kib()
    for rows in range(1, 10_001):
        ops.linear(x[:rows], weight)
    return control("info"), peak_kib() - before


def test_ten_thousand_shapes_stay_within_bounds(device, tmp_path):
    # Otherwise glibc keeps the holes of freed results between the plans: see docs/cpu.md.
    settings = {"MALLOC_MMAP_THRESHOLD_": "16384"}
    counts, growth_kib = in_new_process(tmp_path, ten_thousand_shapes, device, **settings).value
    assert 2048 < counts["plans"] <= 4096 and counts["loaded_kernels"] <= 30
    assert growth_kib < 128 << 10


def tune_many_layers():
    for columns in range(1, 61):
        check_linear("cpu", 2, columns)


def test_the_folder_keeps_to_its_limit(tmp_path):
    in_new_process(tmp_path, tune_many_layers, NAIAD_AUTOTUNE="1", NAIAD_CACHE_MAX_MB="1")
    # Choices get an eighth of the limit, and each takes a block of 4 KiB.
    assert 16 <= len(os.listdir(tmp_path / "choices-v1")) <= 32
