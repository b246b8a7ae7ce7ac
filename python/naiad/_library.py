"""Finds and loads `libnaiad.so`, and talks to its registry."""

import json
import os
from pathlib import Path
from typing import Any

import torch

_PACKAGE = Path(__file__).resolve().parent
_FILE_NAME = "libnaiad.so"


def _find() -> Path:
    if chosen := os.environ.get("NAIAD_LIBRARY"):
        if not Path(chosen).is_file():
            raise ImportError(f"NAIAD_LIBRARY is {chosen}, which is not a file")
        return Path(chosen).resolve()
    packaged = _PACKAGE / _FILE_NAME
    built = _PACKAGE.parent.parent / "target" / "release" / _FILE_NAME
    for path in (packaged, built):
        if path.is_file():
            return path
    raise ImportError(
        f"Naiad's library is neither at {packaged} nor at {built}. "
        "Run `make build` in the checkout, or set NAIAD_LIBRARY."
    )


def _check_torch(library: Path) -> None:
    """Loading a library that was built for another torch could crash, so this comes first."""
    record = library.with_name("built_for.json")
    if not record.is_file():  # Only a wheel has one.
        return
    built_for = json.loads(record.read_text(encoding="utf-8"))["torch"]
    if built_for != torch.__version__.partition("+")[0]:
        raise ImportError(
            f"Naiad was built for torch {built_for}, but torch {torch.__version__} is installed. "
            "Build it again with `pip install --force-reinstall --no-deps --no-cache-dir "
            f"<Naiad's source or git URL>`, or go back with `pip install torch=={built_for}`."
        )


def _load() -> Path:
    library = _find()
    _check_torch(library)
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise ImportError(
            f"{library} does not load with torch {torch.__version__}: {error.__cause__ or error}. "
            "Each release of torch needs its own build of Naiad."
        ) from error
    return library


_PATH = _load()


def library_path() -> str:
    """Returns the path of the loaded library, for `torch.ops.load_library` in other programs."""
    return str(_PATH)


def control(command: str, **arguments: Any) -> Any:
    """Sends a request to the registry and returns its answer."""
    return json.loads(torch.ops.triton._control(json.dumps({"command": command, **arguments})))


def cache_info() -> dict[str, int]:
    """Returns this process's counts of `plans`, `compiles`, `disk_hits` and `trials`."""
    info = control("info")
    return {name: info[name] for name in ("plans", "compiles", "disk_hits", "trials")}
