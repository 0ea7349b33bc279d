"""How a strategy's variables reach the other replicas."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from strategies.collectives import request
from strategies.collectives.communicator import Communicator
from strategies.replicas.context import current_replica
from strategies.runtime import graphs
from tfdist_values import SyncOnReadVariable, _tf

_OPS = {"SUM": "SUM", "MEAN": "MEAN", "ONLY_FIRST_REPLICA": "FIRST"}


class VariableGroup:
    """Implements the values layer's `ReplicaGroup`."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self.num_replicas, self.first_replica = (
            communicator.num_replicas,
            communicator.first_replica,
        )

    def __deepcopy__(self, memo: dict) -> "VariableGroup":
        return self

    def combine_in_replica(self, aggregation: tf.VariableAggregation, value: Any) -> Any:
        context = current_replica()
        assert context is not None
        if context.view is not None and context.view.region is None:
            return value  # It is that of the whole batch already.
        return context.reduce(_OPS[aggregation.name], [value], "variable update")[0]

    def combine(self, aggregation: tf.VariableAggregation, values: Sequence[Any]) -> tf.Tensor:
        return self._combine([aggregation], [[value] for value in values])[0]

    def before_use(self, variable: SyncOnReadVariable) -> None:
        context = current_replica()
        if context is None or context.is_setting_up():
            return
        variable._is_used_in_replica = True
        if (
            context.view is not None
            and variable.aggregation == tf.VariableAggregation.SUM
            and variable._own_replica() is not None
        ):
            context.view.summed.use(variable)

    def writes_everywhere(self) -> bool:
        context = current_replica()
        return context is not None and context.is_setting_up()

    def read_total(self, variable: SyncOnReadVariable) -> tf.Tensor:
        view = getattr(current_replica(), "view", None)
        if view is not None and view.region is None:
            return variable._read_component()  # The step sees the total as it is.
        if not self._can_read_at_call(variable):
            return self.read_totals([variable])[0]
        # Not `capture_call_time_value`, which would make a calling function read it at its start.
        captures, key = tf.compat.v1.get_default_graph().function_captures, variable._identity
        if key not in captures.by_ref_internal:
            spec = tf.TensorSpec(variable.shape, variable.dtype)
            placeholder = tf.compat.v1.placeholder(spec.dtype, spec.shape)
            read = functools.partial(self._read_at_call, variable)
            captures.add_or_replace(key, read, placeholder, spec, is_by_ref=True)
        return captures.by_ref_internal[key]

    def _can_read_at_call(self, variable: SyncOnReadVariable) -> bool:
        """Whether the function being traced can be handed the total, and so hold no exchange.

        It can then be exported, as a signature that reads a running mean must be. The function
        must not have used the variable yet, for it may have changed it.
        """
        communicator = self._communicator
        needs_exchange = communicator.workers.size > 1 or communicator.has_device_collectives
        if not needs_exchange or not variable._exports_all_handles():
            return False
        if not tf.inside_function() or graphs.in_control_flow() or current_replica() is not None:
            return False
        if _tf.trackable_resource._RESOURCE_TRACKER_STACK:
            return False  # A function of tf.data would be handed it once, and not at each call.
        captured = set(map(id, tf.compat.v1.get_default_graph().external_captures))
        return not any(id(component.handle) in captured for component in variable.values)

    def _read_at_call(self, variable: SyncOnReadVariable) -> tf.Tensor:
        if _tf.save_context.in_save_context():
            return variable.values[0].value()  # It stands for the saved total.
        return self.read_totals([variable])[0]

    def read_totals(self, variables: Sequence[SyncOnReadVariable]) -> list[tf.Tensor]:
        """Reads sync-on-read variables in one exchange, outside or inside a replica."""
        if not variables:
            return []
        aggregations = [variable.aggregation for variable in variables]
        if (context := current_replica()) is not None:
            own = [variable._read_component() for variable in variables]
            return context.exchange(self._request(aggregations, own))
        parts = [_components(variable) for variable in variables]
        totals = self._combine(aggregations, list(zip(*parts, strict=True)))
        if tf.executing_eagerly() and self._communicator.workers.size > 1:
            for variable, part, total in zip(variables, parts, totals, strict=True):
                variable._last_total = (part, total)
        return totals

    def read_for_saving(self, variable: SyncOnReadVariable) -> tf.Tensor:
        return self.read_all_for_saving([variable])[0]

    def read_all_for_saving(
        self, variables: Sequence[SyncOnReadVariable], or_own_parts: bool = False
    ) -> list[tf.Tensor]:
        """Reads variables for a worker that may be saving alone, and so must not wait for others.

        Raises:
            RuntimeError: If it is alone and does not know a total, unless `or_own_parts` is set.
        """
        workers = self._communicator.workers
        group = workers.process_group
        if group is None or not tf.executing_eagerly() or group.election.all_request("saving"):
            return self.read_totals(variables)
        totals = list(map(self._known_total, variables))
        for position, variable in enumerate(variables):
            if totals[position] is None and not or_own_parts:
                raise RuntimeError(
                    f"Worker {workers.index} saves {variable.name!r} alone, but holds only its own "
                    "part of it. Save on every worker: they may all name one path. Or read the "
                    "variable on every worker first, as with metric.result()."
                )
            if totals[position] is None:
                totals[position] = tf.add_n(_components(variable))
        return totals

    def _known_total(self, variable: SyncOnReadVariable) -> tf.Tensor | None:
        """Returns a variable's value if this worker knows it without the others."""
        parts, aggregation = _components(variable), variable.aggregation.name
        last_parts, total = getattr(variable, "_last_total", (None, None))
        if last_parts is not None and np.array_equal(parts, last_parts):
            return total
        total = self._communicator.workers.rollback.current_total(variable.values[0])
        if total is not None:
            return total
        is_first, is_reset = self.first_replica == 0, not np.any(parts)
        # Until a replica uses it, a sum is whole on the first replica, and anything else on each.
        is_unused = not variable._is_used_in_replica and (is_first or aggregation != "SUM")
        is_known = is_reset or is_unused or (is_first and aggregation == "ONLY_FIRST_REPLICA")
        return parts[0] if is_known else None

    def _combine(
        self,
        aggregations: Sequence[tf.VariableAggregation],
        by_replica: Sequence[Sequence[tf.Tensor]],
    ) -> list[tf.Tensor]:
        requests = [self._request(aggregations, values) for values in by_replica]
        return requests[0].open(self._communicator.across_replicas(requests)[0])

    def _request(
        self, aggregations: Sequence[tf.VariableAggregation], values: Sequence[tf.Tensor]
    ) -> request.Request:
        result = request.Request("the read of sync-on-read variables")
        for aggregation, value in zip(aggregations, values, strict=True):
            # Keras gives a metric's flag the aggregation SUM too. It is set if any part is.
            is_flag = aggregation.name == "SUM" and value.dtype.is_bool
            op = "MAX" if is_flag else _OPS[aggregation.name]
            request.add_dense(result, op, value, self.num_replicas)
        return result


def _components(variable: SyncOnReadVariable) -> list[tf.Tensor]:
    values = []
    for component in variable.values:
        with tf.device(component.device):
            values.append(component.value())
    return values
