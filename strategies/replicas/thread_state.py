"""Carries the caller's thread-local state over to a replica's thread."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from strategies.transport import callers
from tfdist_values import _tf

_SUMMARY_FIELDS = ("step", "writer", "is_recording", "is_recording_distribution_strategy")

# Libraries such as Keras have thread-local settings too. Each of these is called on the caller's
# thread, and what it returns gives a replica's thread the same settings.
capturers: list[Callable[[], Callable[[], contextlib.AbstractContextManager[None]]]] = []


class ThreadState:
    """The settings of the thread that makes this, for other threads to enter."""

    def __init__(self, tapes: Sequence[tf.GradientTape]) -> None:
        context = _tf.context.context()
        self._eager = tf.executing_eagerly()
        self._graph = graph = tf.compat.v1.get_default_graph()
        if not self._eager:
            graph.switch_to_thread_local()
        self._creators = list(graph._variable_creator_stack)
        self._dependencies = list(graph._control_dependencies_stack)
        self._name_scope = tf.get_current_name_scope()
        self._variable_scope = tf.compat.v1.get_variable_scope()
        summary = _tf.summary_ops_v2._summary_state
        self._summary = {field: getattr(summary, field) for field in _SUMMARY_FIELDS}
        self._op_callbacks = context.op_callbacks
        self._device_policy = context.device_policy
        self._filters_tracebacks = tf.debugging.is_traceback_filtering_enabled()
        self._tapes = [tape._tape for tape in tapes]
        self._caller = callers.calling_thread()
        self._restorers = [capture() for capture in capturers]

    @contextlib.contextmanager
    def entered(self, replica: int) -> Iterator[None]:
        """Applies the settings to a new thread, which then ends and so needs little undoing."""
        for field, value in self._summary.items():
            setattr(_tf.summary_ops_v2._summary_state, field, value)
        for callback in self._op_callbacks:
            _tf.context.context().add_op_callback(callback)
        if not self._filters_tracebacks:
            tf.debugging.disable_traceback_filtering()
        with contextlib.ExitStack() as stack:
            stack.enter_context(callers.working_for(self._caller))
            for restored in self._restorers:
                stack.enter_context(restored())
            if not self._eager:
                # A FuncGraph's own `as_default` swaps state that the threads share.
                stack.enter_context(tf.Graph.as_default(self._graph))
                self._graph._control_dependencies_stack = list(self._dependencies)
            tf.compat.v1.get_default_graph()._variable_creator_stack = list(self._creators)
            stack.enter_context(_tf.context.device_policy(self._device_policy))
            reuse = tf.compat.v1.AUTO_REUSE if replica else None  # The first one has made them.
            stack.enter_context(
                tf.compat.v1.variable_scope(
                    self._variable_scope, reuse=reuse, auxiliary_name_scope=False
                )
            )
            if self._name_scope:
                stack.enter_context(tf.name_scope(f"{self._name_scope}/"))
            for tape in self._tapes:
                _tf.tape.push_tape(tape)
                stack.callback(_tf.tape.pop_tape, tape)
            yield
