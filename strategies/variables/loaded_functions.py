"""Makes the functions of a loaded SavedModel write all copies of a variable, and not just one."""

import functools
import weakref
from typing import Any

import tensorflow as tf

from strategies.replicas.context import current_replica, in_run
from strategies.runtime.patching import Patch, Wrapper
from strategies.variables.group import VariableGroup
from tfdist_values import MirroredVariable, _tf

_known: "weakref.WeakKeyDictionary[Any, set[int]]" = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    """Sets the patch. It only acts on functions that write a variable of one of our strategies."""
    Patch(_tf.saved_model_load._WrapperFunction, "_call_flat", _call).apply()


def _call(original: Wrapper, function: Any, args: Any, captured_inputs: Any) -> Any:
    replica, written = current_replica(), _written(function, captured_inputs)
    sees_all_rows = replica is not None and replica.view is not None and replica.view.region is None
    if not written or sees_all_rows or _tf.save_context.in_save_context():
        return original(function, args, captured_inputs)
    if replica is not None:
        return _in_replica(functools.partial(original, function, args, captured_inputs), written)
    if in_run():
        return original(function, args, captured_inputs)
    for variable in written:
        if not isinstance(variable, MirroredVariable):
            raise ValueError(
                f"This function of a SavedModel writes {variable.name!r}, of which each replica "
                "holds only a part. Call it in strategy.function or strategy.run, or load the "
                "model outside the strategy's scope."
            )
    results = original(function, args, captured_inputs)
    for variable in written:
        variable.assign(tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype))
    return results


def _in_replica(call: Any, written: list[Any]) -> Any:
    """Combines the replicas' writes as each variable's aggregation says."""
    none = tf.VariableAggregation.NONE
    combined = [v for v in written if isinstance(v, MirroredVariable) and v.aggregation != none]
    before = [variable.read_value() for variable in combined]
    results = call()
    for variable, old in zip(combined, before, strict=True):
        new = variable.read_value()
        if variable.aggregation == tf.VariableAggregation.SUM:
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=old)
            variable.assign_add(new - old)
        else:
            variable.assign(new)
    return results


def _written(function: Any, captured: Any) -> list[Any]:
    """Returns the variables with several replicas that a function may write."""
    by_handle = {
        id(component.handle): variable
        # The public `variables` raises if one is gone, though the function still has its handle.
        for variable in (reference() for reference in function.graph._weak_variables)
        if isinstance(getattr(variable, "_group", None), VariableGroup)
        and variable._group.num_replicas > 1
        for component in variable.values
    }
    handles = enumerate(map(id, captured), -len(captured))
    ours = {position: by_handle[handle] for position, handle in handles if handle in by_handle}
    read_only = _read_only(function.graph) if ours else ()
    return [variable for position, variable in ours.items() if position not in read_only]


def _read_only(graph: Any) -> set[int]:
    """Returns the positions, counted from the end, of the resources that a graph only reads."""
    if graph not in _known:
        positions = _tf.auto_control_deps.utils.get_read_only_resource_input_indices_graph(graph)
        _known[graph] = {position - len(graph.inputs) for position in positions}
    return _known[graph]
