"""Gives every rank the values that rank 0 has."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives.host import Workers
from strategies.mpi import variables as listing
from strategies.mpi.ranks import raise_problems, ranks_of
from strategies.runtime.unwrapping import unwrapped

_MAX_LISTED = 5


@tf.autograph.experimental.do_not_convert
def sync_params(params: Iterable[Any], comm: Any = None) -> None:
    """Sets TensorFlow or Keras variables to rank 0's values, bit for bit.

    Args:
        params: The variables, in the same order on every rank.
        comm: An mpi4py communicator. By default the whole job.

    Raises:
        ValueError: On every rank, if their number, shapes or dtypes differ. Nothing is assigned.

    Examples:
        >>> sync_params([tf.Variable(1.0)])
    """

    def given() -> list[tf.Variable]:
        # Iterating over a lone variable would give its rows.
        members = [params] if listing.is_variable(params) else params
        if not isinstance(members, Iterable):
            raise ValueError(
                f"params must be a list of variables, not a {type(params).__name__}. For a "
                "model, use sync_all_params."
            )
        members = list(members.values() if isinstance(members, dict) else members)
        for position, member in enumerate(members):
            if not listing.is_variable(member):
                raise ValueError(f"params[{position}] is a {type(member).__name__}, no variable.")
        return [unwrapped(member) for member in members]

    _sync("sync_params", comm, given, by_name=False)


@tf.autograph.experimental.do_not_convert
def sync_all_params(*roots: Any, comm: Any = None) -> None:
    """Does `sync_params` for models, modules or optimizers, or by default every live variable.

    Args:
        *roots: The objects whose variables to set.
        comm: An mpi4py communicator. By default the whole job.

    Examples:
        >>> module = tf.Module()
        >>> module.weight = tf.Variable(1.0)
        >>> sync_all_params(module)
    """
    if roots:
        _sync("sync_all_params", comm, lambda: listing.variables_under(roots), by_name=False)
    else:
        _sync("sync_all_params", comm, listing.live_variables, by_name=True)


def copy_from_first(
    ranks: Workers,
    caller: str,
    variables: Sequence[tf.Variable],
    check: Callable[[], None] = lambda: None,
) -> None:
    """`check` runs first, whenever the copy does: in a graph, that is not when it is traced."""

    def broadcast(arrays: list[np.ndarray]) -> list[np.ndarray]:
        check()
        return [arrays[0], *ranks.broadcast_arrays(caller, arrays[1:])]

    # The leading constant gives a graph something to wait for, even with no variables.
    values = [tf.constant(0), *map(tf.convert_to_tensor, variables)]
    _, *received = ranks.on_host(caller, broadcast, values, [value.dtype for value in values])
    for variable, value in zip(variables, received, strict=True):
        variable.assign(value)


def _sync(caller: str, comm: Any, find: Callable[[], list[tf.Variable]], by_name: bool) -> None:
    ranks = ranks_of(comm, caller)
    try:
        variables, problem = find(), None
    except ValueError as error:
        variables, problem = [], str(error)
    if ranks.size == 1:
        raise_problems(caller, [problem])
        return
    labels = [
        f"{listing.portable_name(variable) if by_name else f'#{position}'} "
        f"{variable.dtype.name} {variable.shape}"
        for position, variable in enumerate(variables)
    ]

    def check() -> None:
        reports = ranks.gather_json(caller, [problem, labels])
        problems, labels_by_rank = zip(*reports, strict=True)
        raise_problems(caller, problems)
        _require_alike(caller, labels_by_rank)

    copy_from_first(ranks, caller, variables, check)


def _require_alike(caller: str, labels_by_rank: Sequence[list[str]]) -> None:
    first = labels_by_rank[0]
    for rank, labels in enumerate(labels_by_rank):
        if labels != first:
            raise ValueError(
                f"{caller} needs the same variables on every rank, but rank 0 has {len(first)} "
                f"and rank {rank} has {len(labels)}. Only on rank 0: {_surplus(first, labels)}. "
                f"Only on rank {rank}: {_surplus(labels, first)}. Nothing was assigned. Build the "
                "same variables in the same order, or pass only those that all ranks have."
            )


def _surplus(labels: list[str], others: list[str]) -> str:
    extra = list((collections.Counter(labels) - collections.Counter(others)).elements())
    more = f" and {len(extra) - _MAX_LISTED} more" if len(extra) > _MAX_LISTED else ""
    return (", ".join(extra[:_MAX_LISTED]) or "none") + more
