"""One call of a function on each local replica."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.replicas import outer_tape
from strategies.replicas.context import ReplicaContext
from strategies.replicas.control_deps import Segment
from strategies.replicas.scheduler import Scheduler, SyncPoint
from strategies.replicas.thread_state import ThreadState
from strategies.runtime import graphs, patching, timeline, xla
from tfdist_values import _tf, select_replica


class Run:
    def __init__(self, strategy: tf.distribute.Strategy, communicator: Communicator) -> None:
        self.strategy, self.communicator = strategy, communicator
        self.eager = tf.executing_eagerly()
        self.graph = tf.compat.v1.get_default_graph()
        self._scheduler: Scheduler | None = None
        self._segment: Segment | None = None
        self._variables: dict[tuple, list[Any]] = {}

    @timeline.computing
    def __call__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> list[Any]:
        tapes = outer_tape.recording_tapes()
        with patching.IN_REPLICAS.applied():
            results = self._call_all(function, args, kwargs, tapes)
        for tape in tapes:
            outer_tape.join_copies(tape.watched_variables())
        if not self.eager:
            graphs.on_each_call(_join_copies_of_function)
        return results

    def _call_all(
        self, function: Callable[..., Any], args: Any, kwargs: Any, tapes: list[tf.GradientTape]
    ) -> list[Any]:
        count = len(self.communicator.devices)

        def call(replica: int) -> Any:
            context = ReplicaContext(self, replica)
            with context, tf.device(context.device):
                result = function(*select_replica(replica, args), **select_replica(replica, kwargs))
                context.finish()
                return result

        if count == 1:
            return [call(0)]
        state = ThreadState(tapes)

        def call_on_thread(replica: int) -> Any:
            with (
                state.entered(replica),
                tf.variable_creator_scope(self._sharing_creator()),
                tf.name_scope(f"replica_{replica}") if replica else contextlib.nullcontext(),
            ):
                return call(replica)

        self._scheduler = Scheduler(
            count, self.communicator.first_replica, self._note_switch, self._interrupt
        )
        if self.eager:
            return self._scheduler.run(call_on_thread)
        graphs.require()
        self._segment = Segment(self.graph)
        results = self._scheduler.run(call_on_thread)
        self._close_segment()
        return results

    def is_top_level(self) -> bool:
        """Whether the replica is outside any control flow or function of its own."""
        graph = tf.compat.v1.get_default_graph()
        if self.eager:
            return tf.executing_eagerly() and (graph is self.graph or not graph.building_function)
        return graph is self.graph and not tf.executing_eagerly()

    def is_lifted(self) -> bool:
        """Whether the replica is in a `tf.init_scope` at the top level of a traced step."""
        in_step = tf.compat.v1.get_default_graph() is self.graph
        return not self.eager and in_step and tf.executing_eagerly()

    def synchronize(self, replica: int, point: SyncPoint) -> Any:
        """Waits until every local replica is at `point`, and returns this one's result."""
        if self._scheduler is None:
            return point.resolve([point.payload])[0]
        if self.eager:
            return self._scheduler.synchronize(replica, point)

        def between_segments(payloads: list[Any]) -> Sequence[Any]:
            self._close_segment()
            results = point.resolve(payloads)
            self._segment = Segment(self.graph)
            return results

        return self._scheduler.synchronize(
            replica, SyncPoint(point.name, point.payload, between_segments)
        )

    @contextlib.contextmanager
    def away(self, replica: int) -> Iterator[None]:
        if self._scheduler is None or not self.eager or not self.is_top_level():
            yield
        else:
            with self._scheduler.away(replica):
                yield

    def _note_switch(self, replica: int) -> None:
        if self._segment is not None:
            self._segment.switch_to(replica)
            xla.note_replica(self.graph, replica)

    def _interrupt(self) -> None:
        cause = tf.errors.CancelledError(None, None, "Another replica has failed.")
        self.communicator.local.interrupt(cause)

    def _close_segment(self) -> None:
        assert self._segment is not None
        xla.note_replica(self.graph, None)
        if graphs.has_guard(self.communicator.local):
            self._segment.close()

    def _sharing_creator(self) -> Callable[..., Any]:
        """A variable that every replica creates at the same place in the code is created once."""
        counts: dict[tuple, int] = {}

        def creator(next_creator: Callable[..., Any], **kwargs: Any) -> Any:
            place = tuple(_call_stack())
            position = counts[place] = counts.get(place, -1) + 1
            made = self._variables.setdefault(place, [])
            if position == len(made):
                made.append(next_creator(**kwargs))
            return made[position]

        return creator


def _join_copies_of_function(function: Any) -> None:
    if _tf.record.could_possibly_record():  # Listing the variables would slow every step.
        outer_tape.join_copies(function.graph.variables)


def _call_stack() -> Iterator[tuple[str, int]]:
    """The user's part of it: TensorFlow takes other paths the second time through.

    Nothing else tells two replicas' variables apart: names repeat, and a replica that finds a
    layer built already skips some that the first one created.
    """
    frame: Any = sys._getframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("tensorflow."):
            yield frame.f_code.co_name, frame.f_lineno
        frame = frame.f_back
