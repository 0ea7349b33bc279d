"""Tells a hook whether it has anything to do."""

from typing import Any

from strategies.extended import Extended
from strategies.replicas.context import ReplicaContext, current_replica


def extended_of(model: Any) -> Extended | None:
    """The model's strategy, if it is one of ours."""
    extended = getattr(getattr(model, "distribute_strategy", None), "extended", None)
    return extended if isinstance(extended, Extended) else None


def distributed_replica() -> ReplicaContext | None:
    """The replica in progress, if it is ours and has others to agree with."""
    replica = current_replica()
    return replica if replica is not None and replica.count > 1 else None
