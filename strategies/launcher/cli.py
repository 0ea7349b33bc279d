"""The `tfdist` command's entry point."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

# Each is a module of this package with a `main(argv) -> int`, imported only when asked for.
_COMMANDS = {
    "run": "start a script on several workers",
    "check": "say whether a script gives the one-device result",
    "doctor": "check the installation, and say how to mend it",
    "bench": "measure all-reduce between workers",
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
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    try:
        return importlib.import_module(f"strategies.launcher.{command}").main(arguments[1:])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
