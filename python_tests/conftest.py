"""Fixtures for every test. Those that take `device` or `target` run on the CPU and on a GPU."""

import os
import shutil
import tempfile
from collections.abc import Iterator

import pytest
import torch

from support.targets import DEVICES, TARGETS, Target


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    if "NAIAD_CACHE_DIR" not in os.environ:
        # Never the user's own cache. Workers inherit this one, and so share their kernels.
        folder = os.environ["NAIAD_CACHE_DIR"] = tempfile.mkdtemp(prefix="naiad-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Enough to split the work, and few enough that the workers do not starve each other.
        torch.set_num_threads(2)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """Names a failure at once, so that a run which is cut short still says what went wrong."""
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        crash = getattr(report.longrepr, "reprcrash", report.longrepr)
        print(f"\nFAILED {report.nodeid}: {crash}", flush=True)


@pytest.fixture(autouse=True)
def _seed_and_settings() -> Iterator[None]:
    """Seeds PyTorch, and puts back the switches that Naiad follows."""
    torch.manual_seed(0)
    # A test that imports PyTorch's own test utilities would leave the switches frozen.
    with torch.backends.__allow_nonbracketed_mutation():
        yield
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    cudnn.benchmark = cudnn.deterministic = False
    cudnn.allow_tf32, matmul.allow_tf32 = True, False
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)


@pytest.fixture(params=DEVICES)
def device(request: pytest.FixtureRequest) -> str:
    """`cpu` or `cuda`, where float32 is true float32."""
    Target(request.param).select()
    return request.param


@pytest.fixture(params=TARGETS)
def target(request: pytest.FixtureRequest) -> Target:
    """Each precision of each device."""
    return request.param.select()
