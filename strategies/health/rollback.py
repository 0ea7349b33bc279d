"""Takes back what a step wrote before one of its exchanges failed.

A write that waits for the step's last exchange either happens or not, with all the others. Only
the variables that a step may write earlier, such as a dropout's seed, are kept before each step.
"""

import functools
import graphlib
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from strategies.runtime import graphs
from tfdist_values import _tf

# The next write copies a variable that is kept, so more would slow the step.
MAX_KEPT_BYTES = 4 << 20


class Rollback:
    """One worker's means to get back to the end of its last finished step.

    Attributes:
        is_used: Whether steps are now traced for that.
        keeps_enough: Whether the last step could have been taken back.
    """

    def __init__(self) -> None:
        self.is_used, self.keeps_enough = False, True
        self._totals: dict[int, tf.Variable | None] = {}
        self.watch([], whole=False)

    def watch(self, variables: Sequence[Any], whole: bool) -> None:
        """Names the variables to take back. With `whole`, a step is more than one function."""
        totals = [total for total in self._totals.values() if total is not None]
        self._variables, self._whole = [*variables, *totals], whole
        self._early: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._all = _VariableSet(self._variables)
        self._kept: list[tuple[_VariableSet, list[tf.Tensor] | None]] | None = None

    def begin_step(self) -> None:
        self._kept = [(self._all, self._all.read())] if self._whole else []

    def end_step(self) -> None:
        if self._kept is not None:
            self.keeps_enough = all(values is not None for _, values in self._kept)
        self._kept = None

    def undo(self) -> bool:
        """Takes back the step in progress, if any. Returns False if too little was kept."""
        kept, self._kept = self._kept or [], None
        for variables, values in reversed(kept):
            if values is None:
                return False
            variables.assign(values)
        return True

    def note_trace(self) -> None:
        """Has the step that is being traced keep what it writes early, whenever it is called."""
        if self.is_used and not tf.executing_eagerly():
            graphs.on_each_call(self._before_call)

    def keep_total(self, part: tf.Variable, total: tf.Tensor | None) -> None:
        """Has a step store a summed variable's total, of which a dead worker takes its part away.

        Args:
            part: This worker's first component.
            total: None if the step changes the variable without learning its total.
        """
        if id(part) not in self._totals:
            weakref.finalize(part, self._totals.pop, id(part), None)
            with tf.init_scope():
                zeros = tf.zeros([2, *part.shape], part.dtype)
            self._totals[id(part)] = graphs.plain_variable(zeros, part.device, "tfdist_total")
        if total is None:
            self._totals[id(part)] = None
        elif (kept := self._totals[id(part)]) is not None:
            tf.raw_ops.AssignVariableOp(resource=kept.handle, value=tf.stack([total, part]))

    def total(self, part: tf.Variable) -> tf.Tensor | None:
        """Returns the total after the last step, or None if that is not known."""
        if id(part) not in self._totals:
            return part.read_value()
        kept = self._totals[id(part)]
        return None if kept is None else kept.read_value()[0]

    def current_total(self, part: tf.Variable) -> tf.Tensor | None:
        """Returns the total that a step has stored, unless the part has changed since."""
        kept = self._totals.get(id(part))
        is_current = kept is not None and bool(tf.reduce_all(kept[1] == part))
        return self.total(part) if is_current else None

    def _before_call(self, function: Any) -> None:
        if self._kept is None or self._whole or not tf.executing_eagerly():
            return
        if (early := self._early.get(function.graph)) is None:
            handles = early_writes(function.graph)
            written = [v for v in self._variables if id(_components(v)[0].handle) in handles]
            early = self._early[function.graph] = _VariableSet(written)
        self._kept.append((early, early.read()))


class _VariableSet:
    """Reads and sets the variables whose components are alike."""

    def __init__(self, variables: Sequence[Any]) -> None:
        self._variables = variables
        self._firsts = [(c.handle, c.dtype) for c in (_components(v)[0] for v in variables)]
        self._fits = sum(map(graphs.nbytes, variables)) <= MAX_KEPT_BYTES

    def read(self) -> list[tf.Tensor] | None:
        read = _tf.resource_variable_ops.gen_resource_variable_ops.read_variable_op
        return [read(*first) for first in self._firsts] if self._fits else None

    def assign(self, values: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            for component in _components(variable):
                with tf.device(component.device):
                    component.assign(value, read_value=False)


def _components(variable: Any) -> Sequence[tf.Variable]:
    is_distributed = isinstance(variable, tf.distribute.DistributedValues)
    return variable.values if is_distributed else [variable]


def early_writes(graph: Any) -> set[int]:
    """Returns the ids of the handles that a function may write before all its exchanges end."""
    needs = {op: graphs.needs(op) for op in graph.get_operations()}
    bits = {op: 1 << i for i, op in enumerate(op for op in needs if _exchanges(op.node_def))}
    outer = {id(inner): id(handle) for handle, inner in graph.captures}
    after: dict[tf.Operation, int] = {}
    handles = set()
    for op in graphlib.TopologicalSorter(needs).static_order():
        after[op] = 0
        for earlier in needs[op]:
            after[op] |= after[earlier] | bits.get(earlier, 0)
        if after[op] != (1 << len(bits)) - 1 and op.type != "DisableCopyOnRead":
            written = _tf.auto_control_deps.utils.get_read_write_resource_inputs(op)[1]
            handles |= {outer[id(tensor)] for tensor in written if id(tensor) in outer}
    return handles


def _exchanges(node: Any) -> bool:
    if node.op.startswith("Collective") or (node.op == "PyFunc" and "tfdist_" in node.name):
        return True
    called = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
    return any(_function_exchanges(name) for name in called if name)


@functools.lru_cache(maxsize=256)
def _function_exchanges(name: str) -> bool:
    return any(map(_exchanges, _tf.context.context().get_function_def(name).node_def))
