"""Finds where two runs of a script first differ, and guesses why."""

import dataclasses
import math

import numpy as np

from strategies.cli.check.records import Records, Update

# A gradient that should be zero, as that of a bias before batch norm, is all rounding. So each
# is measured against at least this part of the norm of all.
_LEAST_NORM = 1e-2


@dataclasses.dataclass(frozen=True)
class Difference:
    """The first thing that differs, in the optimizer step of that index.

    Attributes:
        factor: By how much all the step's gradients are scaled, if that is most of the difference.
    """

    step: int
    text: str
    factor: float | None = None


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array.astype(np.result_type(array, np.float64))))


def _errors(expected: Update, found: Update) -> list[float]:
    """Returns the relative difference of each variable's gradient."""
    least = _LEAST_NORM * math.hypot(*map(_norm, expected.gradients)) or 1e-30
    pairs = zip(expected.gradients, found.gradients, strict=True)
    return [_norm(b - a) / max(_norm(a), least) for a, b in pairs]


def _factor(expected: Update, found: Update) -> float | None:
    a, b = (np.concatenate([g.ravel() for g in each.gradients]) for each in (expected, found))
    is_parallel = np.vdot(a, b).real > 0.97 * _norm(a) * _norm(b)
    return _norm(b) / _norm(a) if is_parallel else None


def nothing_to_compare(alone: Records) -> str | None:
    """Says so if the one-device run is of no use as a reference."""
    norms = [_norm(gradient) for update in alone.updates for gradient in update.gradients]
    if not all(map(math.isfinite, norms)):
        return "the gradients are not finite even on one device."
    return None if any(norms) else "all gradients are zero on one device. Try more --steps."


def first_difference(alone: Records, other: Records, tolerance: float) -> Difference | None:
    """Compares each step's gradients, then its learning rate, then the loss that `fit` logged."""
    for step, (expected, found) in enumerate(zip(alone.updates, other.updates, strict=False)):
        when = f"in step {step + 1}"
        if [g.shape for g in expected.gradients] != [g.shape for g in found.gradients]:
            return Difference(step, f"{when}, the optimizer updates other variables.")
        for position, error in enumerate(_errors(expected, found)):
            if not error <= tolerance:
                norms = [_norm(each.gradients[position]) for each in (found, expected)]
                text = (
                    f"{when}, the gradient of {expected.names[position]!r} is off by "
                    f"{100 * error:.3g}%. Its norm is {norms[0]:.6g}, and {norms[1]:.6g} on one "
                    f"device.{_losses(alone, other, step)}"
                )
                return Difference(step, text, _factor(expected, found))
        if not math.isclose(expected.rate, found.rate, rel_tol=1e-5):
            rates = f"{found.rate:.6g}, and {expected.rate:.6g} on one device"
            return Difference(step, f"{when}, the learning rate is {rates}.")
    for step, losses in enumerate(zip(alone.logged_losses, other.logged_losses, strict=False)):
        if not math.isclose(*losses, rel_tol=tolerance, abs_tol=1e-6):
            text = f"in step {step + 1}, only the log differs.{_losses(alone, other, step)}"
            return Difference(step, text)
    if len(alone.updates) != len(other.updates):
        counts = len(other.updates), len(alone.updates)
        text = "the script ends after {} step(s), and takes {} on one device.".format(*counts)
        return Difference(min(counts), text)
    return None


def _loss_pair(alone: Records, other: Records, step: int) -> tuple[float, float] | None:
    is_fit = bool(alone.logged_losses)
    both = [each.logged_losses if is_fit else each.summed_tape_losses for each in (alone, other)]
    return (both[0][step], both[1][step]) if step < min(map(len, both)) else None


def _losses(alone: Records, other: Records, step: int) -> str:
    if (pair := _loss_pair(alone, other, step)) is None:
        return ""
    subject = "The logged loss is" if alone.logged_losses else "The replicas' losses add up to"
    return f" {subject} {pair[1]:.6g}, against {pair[0]:.6g} on one device."


def describe_agreement(alone: Records, together: Records, tolerance: float) -> str:
    pairs = list(zip(alone.updates, together.updates, strict=True))
    worst = max(error for pair in pairs for error in _errors(*pair))
    lines = [
        f"SAME: {len(pairs)} step(s) on {together.replicas} replicas give the one-device result. "
        f"The gradients differ by at most {worst:.1e} of their norm."
    ]
    losses = _loss_pair(alone, together, 0)
    if losses and not math.isclose(*losses, rel_tol=tolerance, abs_tol=1e-6):
        lines.append(
            f"The gradients are right though the loss is not.{_losses(alone, together, 0)}"
        )
    if alone.multiplies_count:
        lines.append(
            f"The script reads the number of replicas{alone.reads_count_at}, and multiplies by it. "
            "The run on one device was given the same products, such as the global batch size."
        )
    return "\n".join(lines)


def batch_follows_count(alone: Records, together: Records) -> str | None:
    """Says so if the runs' batches differ in size, perhaps by the script's own arithmetic."""
    if (
        not alone.reads_count_at
        or None in (alone.rows, together.rows)
        or alone.rows == together.rows
    ):
        return None
    return (
        f"the first batch has {together.rows} rows, and {alone.rows} on one device, so the runs "
        f"train on other data. The script reads the number of replicas{alone.reads_count_at}. The "
        "check can follow a plain product such as 64 * strategy.num_replicas_in_sync, but not a "
        "count that was converted first, as by int()."
    )


def certain_cause(alone: Records, together: Records, difference: Difference) -> str | None:
    """Returns a cause that randomness could not mimic, if there is one."""
    count, factor = together.replicas, difference.factor
    if together.has_local_batch_norm:
        return "sync_batch_norm=False makes batch normalisation use each replica's own rows."
    if alone.rows and together.rows == count * alone.rows:
        return (
            f"the first batch has {together.rows} rows, and {alone.rows} on one device. The script "
            "scales its batch by the replicas, or gives each a whole batch. For the one-device "
            "result, keep the global batch size fixed."
        )
    if factor and math.isclose(factor, count, rel_tol=0.15):
        return (
            f"the gradients are {count} times too large. The optimizer sums the replicas' "
            "gradients, so a loss that is each replica's own mean, as from tf.reduce_mean, counts "
            f"{count} times. Use strategy.function, or else tf.nn.compute_average_loss, and do not "
            "sum gradients yourself."
        )
    if factor and math.isclose(factor, 1 / count, rel_tol=0.15):
        return (
            f"the gradients are {count} times too small. A loss that is already over the global "
            "batch size, or one in a Keras step, is divided by the number of replicas as well."
        )
    return None


def likely_cause(alone: Records, together: Records, difference: Difference) -> str:
    """Returns the best guess, given that the script repeats itself on one device."""
    if alone.rows != together.rows or not math.isclose(
        alone.checksum, together.checksum, rel_tol=1e-5
    ):
        return (
            "the replicas' first batch holds other rows than one device's, as when each worker "
            "has a pipeline, a seed or files of its own. That may be what you want."
        )
    if difference.step >= min(len(alone.updates), len(together.updates)):
        return "the length of the data, or the number of steps, depends on the number of replicas."
    expected, found = alone.updates[difference.step], together.updates[difference.step]
    if len(expected.norms) != len(found.norms):
        return "the model, or its loss, depends on the worker or the number of replicas."
    if not math.isclose(expected.rate, found.rate, rel_tol=1e-5):
        return "the script scales its learning rate, or its schedule, by the number of replicas."
    if difference.step == 0 and not np.allclose(expected.norms, found.norms, rtol=1e-5):
        return "the variables start from other values, as when a seed depends on the job's size."
    if difference.step:
        return (
            "the steps before it agree, so look at what is new in this one: a short batch that "
            "splits unevenly, another optimizer's loss, or state that the last step changed."
        )
    if not alone.logged_losses:
        return (
            "the replicas' losses do not add up to the whole batch's. A weight penalty needs "
            "tf.nn.scale_regularization_loss. A term that relates rows to each other, or gradients "
            "clipped before they are summed, needs the replica context's all_gather or all_reduce."
        )
    return (
        "a piece of the step depends on the number of replicas, or is marked strategies."
        "per_replica and yet relates rows to each other."
    )
