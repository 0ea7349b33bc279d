"""The `tfdist` command's entry point."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

# Each command's module, which has a `main(argv) -> int` and is imported only when asked for.
_COMMANDS = {
    "run": ("run.command", "start a script on several workers"),
    "check": ("check", "say whether a script gives the one-device result"),
    "doctor": ("doctor", "check the installation, and say how to fix it"),
    "bench": ("bench", "measure all-reduce between workers"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand and returns its exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="tfdist",
        description="Distributed training for TensorFlow and Keras.",
        epilog="`tfdist COMMAND --help` lists a command's options.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = _COMMANDS[parser.parse_args(arguments[:1]).command]
    try:
        return importlib.import_module(f"strategies.cli.{module}").main(arguments[1:])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
