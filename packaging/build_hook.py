"""Builds `libnaiad.so` into the wheel, against the torch that the wheel will be used with."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Importing torch would take seconds.
_DESCRIBE_TORCH = """
import json
from importlib import metadata, util
print(json.dumps([*util.find_spec("torch").submodule_search_locations, metadata.version("torch")]))
"""


@dataclass(frozen=True)
class Torch:
    """An installed torch."""

    folder: str
    version: str

    @property
    def release(self) -> str:
        """A release's builds for CPU and CUDA share one C++ interface."""
        return self.version.partition("+")[0]


def _torch_of(*python: str) -> Torch | None:
    try:
        output = subprocess.check_output(
            [*python, "-c", _DESCRIBE_TORCH], stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return Torch(*json.loads(output))


def _users_torch() -> Torch | None:
    if chosen := os.environ.get("NAIAD_PYTHON"):
        if found := _torch_of(chosen, "-E"):
            return found
        raise RuntimeError(f"NAIAD_PYTHON is {chosen}, which is not a Python that has torch")
    # pip isolates a build through PYTHON* variables, and -E sees past them. `build` and uv run
    # an interpreter of their own, which leaves the active environment as the only trace.
    active = filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    interpreters = [sys.executable, *(f"{folder}/bin/python" for folder in active)]
    return next(filter(None, (_torch_of(python, "-E") for python in interpreters)), None)


def _compile(root: Path, torch: Torch) -> Path:
    if not shutil.which("cargo"):
        raise RuntimeError("Building Naiad needs Rust, and cargo is not on the PATH: rustup.rs")
    # Apart from the checkout's own library, which may be built against another torch.
    target = Path(os.environ.get("CARGO_TARGET_DIR", root / "target")).resolve() / "wheel"
    environment = {name: value for name, value in os.environ.items() if "LIBTORCH" not in name}
    environment |= {"LIBTORCH": torch.folder, "CARGO_TARGET_DIR": str(target)}
    command = "cargo build --release --locked --lib --no-default-features --features plugin"
    subprocess.run(command.split(), cwd=root, env=environment, check=True)
    return target / "release" / "libnaiad.so"


class LibraryHook(BuildHookInterface):
    """Adds the library, the release of torch that it needs, and a dependency on that release."""

    def dependencies(self) -> list[str]:
        """With no torch yet, the build fetches the newest, and installing the wheel follows."""
        return [] if _users_torch() else ["torch>=2.11"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # It loads the library that `make build` leaves.
            return
        torch = _users_torch() or _torch_of(sys.executable)
        if torch is None:
            raise RuntimeError("Naiad is built against your torch: `pip install torch` first")
        library = _compile(Path(self.root), torch)
        record = library.with_name("built_for.json")
        record.write_text(json.dumps({"version": 1, "torch": torch.release}), encoding="utf-8")
        for file in (library, record):
            build_data["force_include"][str(file)] = f"naiad/{file.name}"
        build_data["dependencies"].append(f"torch=={torch.release}")
        build_data["pure_python"] = False
        # The library does not use Python's C interface, so any Python can load it.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"py3-none-{platform}"
