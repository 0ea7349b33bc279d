"""`tfdist check`: runs a script alone and distributed, and compares its first optimizer steps."""

import argparse
import math
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from strategies.cli.check import comparison
from strategies.cli.check.records import Records
from strategies.cli.run import command as run

SAME, DIFFERENT, CANNOT_TELL = 0, 1, 2
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 3e-2


class _NoComparison(Exception):
    """The runs say nothing about the script's result. The message says why."""


def main(argv: Sequence[str]) -> int:
    """Prints the answer, and returns SAME, DIFFERENT or CANNOT_TELL."""
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        options.command = run.command_of(options)
    except ValueError as error:
        parser.error(str(error).replace("tfdist run", "tfdist check"))
    if options.tolerance is not None and not 0 < options.tolerance < math.inf:
        parser.error(f"--tolerance must be a positive number, not {options.tolerance}.")
    try:
        code, answer = _check(options)
    except _NoComparison as error:
        code, answer = CANNOT_TELL, f"CANNOT TELL: {error}"
    print(answer)
    return code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tfdist check",
        usage="%(prog)s -n N [options] (script.py | -m MODULE) [ARGS ...]",
        description="Says whether a script gives the one-device result on N workers.",
        epilog="It exits with 0 if so, with 1 if not, and with 2 if it cannot tell.",
        allow_abbrev=False,
    )
    run.add_job_arguments(parser)
    parser.add_argument(
        "--steps",
        type=run.at_least(1),
        default=3,
        metavar="K",
        help="the number of optimizer steps to compare (default: 3)",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        help=f"the relative difference that counts as rounding (default: {_TOLERANCE:g}, or "
        f"{_HALF_PRECISION_TOLERANCE:g} with half precision)",
    )
    return parser


def _check(options: argparse.Namespace) -> tuple[int, str]:
    together = _record(options, f"on {options.n} worker(s)")
    if together.replicas == 1:
        raise _NoComparison(
            "the script trained on one replica both times. Create its model in the scope of a "
            "strategies.MultiWorkerMirroredStrategy, and pass -n 2 or more."
        )
    alone = _record(options, "on one device", together.replicas)
    usual = _HALF_PRECISION_TOLERANCE if together.has_half_precision else _TOLERANCE
    tolerance = options.tolerance or usual
    problem = comparison.nothing_to_compare(alone) or comparison.batch_follows_count(
        alone, together
    )
    if problem:
        raise _NoComparison(problem)
    difference = comparison.first_difference(alone, together, tolerance)
    if difference is None:
        return SAME, comparison.describe_agreement(alone, together, tolerance)
    if (cause := comparison.certain_cause(alone, together, difference)) is None:
        _rule_out_randomness(options, alone, together.replicas, tolerance)
        cause = comparison.likely_cause(alone, together, difference)
    return DIFFERENT, f"DIFFERENT: {difference.text}\nLikely cause: {cause}"


def _rule_out_randomness(
    options: argparse.Namespace, alone: Records, replicas: int, tolerance: float
) -> None:
    if alone.draws_in_step:
        raise _NoComparison(
            "the script's own randomness prevents a comparison. Its step draws numbers, as "
            "from tf.random, that depend on how the batch is split. Use strategy.function in "
            "place of strategy.run, or draw them in the dataset."
        )
    again = _record(options, "on one device again", replicas)
    if difference := comparison.first_difference(alone, again, tolerance):
        raise _NoComparison(
            "the script's own randomness prevents a comparison. Two runs on one device differ in "
            f"step {difference.step + 1}, though Python, NumPy, TensorFlow and Keras were seeded "
            "alike. Seed its own generators, such as np.random.default_rng(), and see that it "
            "does not resume from a file that the run before it wrote."
        )


def _record(options: argparse.Namespace, where: str, stands_for: int = 0) -> Records:
    """Runs the script on all workers, or on one device that `stands_for` so many replicas."""
    print(f"tfdist: running {options.steps} step(s) {where}.", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="tfdist-") as folder:
        command = [sys.executable, "-m", "strategies.cli", "run"]
        command += ["-n", str(1 if stands_for else options.n)]
        command += ["--transport", options.transport] if options.transport else []
        command += ["-m", f"{__name__}.worker", folder, str(options.steps), str(stands_for)]
        job = subprocess.run(
            [*command, *options.command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
        )
        records = Records.read(Path(folder))
    # Once all steps are on record, it does not matter how the workers took being stopped.
    if job.returncode and len(records.updates) < options.steps:
        first_cause = job.stderr.rpartition("tfdist: ")[2].rstrip()
        raise _NoComparison(f"the script failed {where}: {first_cause}")
    if not records.updates:
        raise _NoComparison(
            f"no Keras optimizer took a step {where} under one of this library's strategies."
        )
    return records
