"""The command line: `python -m naiad bench | tune | cache | doctor`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

# Each is a module with `add_arguments(parser)` and `run(args) -> int`.
_COMMANDS = {
    "bench": "time Naiad beside PyTorch's own kernels",
    "tune": "find the fastest kernels for a list of shapes",
    "cache": "list, clear, export or import stored kernels and choices",
    "doctor": "check the installation and run each operator once",
}


def main(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit status."""
    parser = argparse.ArgumentParser(prog="python -m naiad")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:
            module = importlib.import_module(f"naiad.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(arguments)
    try:
        return int(args.run(args))
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
