"""`RandomState`, which holds what a step's next random numbers depend on."""

import random
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.runtime import graphs
from tfdist_values import _tf

# An operation's two seeds, and how many before it in the trace have the same two.
Kernel: TypeAlias = tuple[int, int, int]


class Trace(NamedTuple):
    """What tells one trace of a `tf.function` from another: Python arguments, and shapes."""

    python_values: str = ""
    shapes: tuple[tuple[int | None, ...], ...] = ()

    def joined(self, other: "Trace") -> "Trace | None":
        """Returns the most specific trace that serves the calls of both, if there is one."""
        ranks = [list(map(len, each.shapes)) for each in (self, other)]
        if self.python_values != other.python_values or ranks[0] != ranks[1]:
            return None
        return self._replace(shapes=tuple(map(common_shape, self.shapes, other.shapes)))


def common_shape(a: Sequence[int | None], b: Sequence[int | None]) -> tuple[int | None, ...]:
    """Returns a shape of the same rank, which leaves open each length in which two differ."""
    return tuple(n if n == m else None for n, m in zip(a, b, strict=True))


class RandomState:
    """The seeds, counters and generators of one step, which are the same on all replicas.

    On one device, each `tf.random` operation in each trace has a hidden counter that starts at
    zero. The replicas may need other traces than one device does, and a resumed job certainly
    does. So this class follows the traces that one device would make, and before each call loads
    the counts of the right one into variables.

    Args:
        communicator: The replicas.
        relaxes: Whether one device would trace with `reduce_retracing`.
        is_alone: Whether this worker runs the step without the others.

    Attributes:
        entropy: A random number that all workers share, for a program that sets no seed.
        eager_seeds: While the step runs eagerly with a seed, the source of its operations' seeds.
    """

    def __init__(self, communicator: Communicator, relaxes: bool, is_alone: bool) -> None:
        self._communicator, self._relaxes, self._is_alone = communicator, relaxes, is_alone
        self.entropy = 0
        self.eager_seeds: random.Random | None = None
        self._seeds: list[int | None] = []
        self._counters: dict[Kernel, list[tf.Variable]] = {}
        self._unseeded: set[Kernel] = set()
        self._counts: dict[Trace, dict[Kernel, int]] = {}
        self._current: Trace | None = None
        self._last_seeding = _seeding()
        self._generators: dict[int, tf.Variable] = {}
        self._saved_generators: list[Any] = []
        self._restored: set[int] = set()

    @property
    def seed(self) -> int | None:
        """The seed of `tf.random`: the chief's, if the workers had different ones."""
        return self._seeds[0] if len(set(self._seeds)) > 1 else _own_seed()

    def agree(self, eagerly: bool) -> None:
        """Takes over the chief's seeds: before the first trace, and before each eager call."""
        if self._seeds and not eagerly:
            return
        workers, seeding = self._communicator.workers, _seeding()
        sends_state = eagerly and _own_seed() is not None and (self._is_alone or not workers.index)
        state = seeding.getstate()[1] if sends_state else None
        rows: list[Any] = [[_own_seed(), secrets.randbits(30), state]]
        if not self._is_alone:
            with tf.init_scope():
                rows = workers.gather_json("the step's seed", rows[0])
        self._seeds, (_, self.entropy, state) = [row[0] for row in rows], rows[0]
        self.eager_seeds = None if state is None else _with_state(seeding or random.Random(), state)

    def end_eager_call(self, used: random.Random | None) -> None:
        """Moves the source of eager seeds on as far as a replica's copy, as one device would."""
        if self.eager_seeds and used:
            self.eager_seeds.setstate(used.getstate())

    def begin_call(self, call: Trace) -> None:
        """Loads the counts of the trace with which one device would serve a call."""
        if self._last_seeding is not _seeding():  # `set_seed` starts every kernel anew.
            self._last_seeding, self._current = _seeding(), None
            self._counts = {trace: {} for trace in self._counts}
        trace = self._trace_for(call)
        if trace != self._current:
            self._store_counts()
            self._current, counts = trace, self._counts.setdefault(trace, {})
            for kernel in self._counters.keys() - self._unseeded:
                for counter in self._counters[kernel]:
                    counter.assign(counts.get(kernel, 0), read_value=False)

    def counter(self, kernel: Kernel, replica: int, is_seeded: bool) -> tf.Variable:
        """Returns the variable in which a replica counts what an operation has drawn."""
        if kernel not in self._counters:
            start = self._counts.get(self._current or Trace(), {}).get(kernel, 0)
            with tf.init_scope():
                value = tf.constant(start, tf.int64)
            devices = self._communicator.devices
            self._counters[kernel] = [graphs.plain_variable(value, d, "draws") for d in devices]
            if not is_seeded:
                self._unseeded.add(kernel)
        return self._counters[kernel][replica]

    def note_generator(self, state: tf.Variable) -> None:
        """Has backups include the state of a generator from which the step is about to draw."""
        if id(state) not in self._generators:
            self._generators[id(state)] = state
            self._restore_generators()

    def snapshot(self, saved_elsewhere: set[int]) -> dict[str, Any]:
        """Returns the state as a nest, without the generators whose variables have these ids."""
        self._store_counts()
        generators = [
            None if key in saved_elsewhere else getattr(state, "values", [state])[0].read_value()
            for key, state in self._generators.items()
        ]
        return {
            "traces": [
                [*trace, [[*kernel, count] for kernel, count in counts.items()]]
                for trace, counts in self._counts.items()
            ],
            "generators": generators + self._saved_generators[len(generators) :],
            "eager_seeds": self.eager_seeds and self.eager_seeds.getstate()[1],
        }

    def restore(self, snapshot: dict[str, Any], restored: set[int]) -> None:
        """Goes back to a snapshot. A generator is set once the step first uses it.

        Args:
            snapshot: What `snapshot` returned, in any process and on any number of replicas.
            restored: The ids of the generators' variables that are not to be set again. Steps
                that may share a generator share this set.
        """
        self._counts = {
            Trace(values, tuple(map(tuple, shapes))): {(a, b, c): n for a, b, c, n in counts}
            for values, shapes, counts in snapshot["traces"]
        }
        self._current, self._last_seeding = None, _seeding()
        self._saved_generators, self._restored = list(snapshot["generators"]), restored
        self._restore_generators()
        if snapshot["eager_seeds"] and _seeding() is not None:
            _with_state(_seeding(), snapshot["eager_seeds"])

    def _trace_for(self, call: Trace) -> Trace:
        """Chooses as `tf.function` does: the most specific trace that fits, or else a new one."""
        if call in self._counts or not self._relaxes:
            return call
        best = None
        for trace in self._counts:
            if trace.joined(call) == trace and (best is None or best.joined(trace) == best):
                best = trace
        for trace in self._counts if best is None else ():
            call = call.joined(trace) or call
        return best or call

    def _store_counts(self) -> None:
        if self._current is not None:
            seeded = self._counters.keys() - self._unseeded
            self._counts[self._current] |= {k: int(self._counters[k][0]) for k in seeded}

    def _restore_generators(self) -> None:
        pairs = zip(self._generators.items(), self._saved_generators, strict=False)
        for (key, state), value in pairs:
            if key not in self._restored and value is not None:
                self._restored.add(key)
                with tf.init_scope():
                    for component in getattr(state, "values", [state]):
                        component.assign(value, read_value=False)


def _own_seed() -> int | None:
    seed = _tf.context.global_seed()
    return None if seed is None else int(seed)


def _seeding() -> Any:
    """Returns the source of eager operations' seeds, which each `tf.random.set_seed` replaces."""
    return getattr(_tf.context.context(), "_rng", None)


def _with_state(source: random.Random, state: Sequence[int]) -> random.Random:
    source.setstate((source.VERSION, tuple(map(int, state)), None))
    return source
