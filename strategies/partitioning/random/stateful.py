"""Makes `tf.random` draw on every replica what it draws on one device.

A stateful operation equals the stateless one whose key is its first seed, and whose counter holds
its second seed and what it has drawn so far. In a traced step, each is replaced by that stateless
one and a variable. A replica can then draw just its own rows, and a backup can hold the count.
"""

import collections
import contextlib
import copy
import functools
import inspect
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategies.partitioning.random import catching_up
from strategies.partitioning.random.state import RandomState
from strategies.replicas.context import CallState, ReplicaContext, current_replica
from strategies.runtime.patching import Patch, Wrapper, setting
from tfdist_values import _tf

_MAX_SEED = 2**31 - 1
# How far a kernel moves its counter for each element, whether it needs that many bits or not.
_BLOCKS_FOR_AN_ELEMENT = 256
_STATELESS = {
    "random_gamma": tf.raw_ops.StatelessRandomGammaV3,
    "random_shuffle": tf.raw_ops.StatelessShuffle,
    "random_standard_normal": tf.raw_ops.StatelessRandomNormalV2,
    "random_uniform": tf.raw_ops.StatelessRandomUniformV2,
    "random_uniform_int": tf.raw_ops.StatelessRandomUniformIntV2,
    "truncated_normal": tf.raw_ops.StatelessTruncatedNormalV2,
}


class Draws(CallState):
    """One replica's draws in one trace, or one eager call, of a step.

    Attributes:
        state: That of the step. It is None in a plain `strategy.run`.
        eager_seeds: This replica's copy of the source of eager operations' seeds.
        is_vectorized: Whether `tf.vectorized_map` is tracing. It repeats a stateful operation for
            each row, but would run a stateless one only once.
    """

    def __init__(self, replica: ReplicaContext) -> None:
        super().__init__(replica)
        self.state: RandomState | None = None
        self.is_vectorized = False
        self.eager_seeds: random.Random | None = None
        self._serial = 0
        self._function: object = None
        self._numbered: collections.Counter[Any] = collections.Counter()
        self._made_up: set[tuple[int, int]] = set()
        self._kernels: collections.Counter[tuple[int, int]] = collections.Counter()

    def begin(self, state: RandomState, serial: int) -> None:
        """Starts a step's trace or eager call. No two of those have the same `serial`."""
        self.state, self._serial = state, serial
        self.eager_seeds = copy.copy(state.eager_seeds)

    def in_function(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a nested `tf.function` that is inlined, whose operations count from zero."""
        return setting(self, _function=object())

    def are_shared(self) -> bool:
        """Returns whether all replicas are to draw the same numbers now: those of one device."""
        view = self.replica.view
        is_apart = view is not None and view.draws_apart()
        return self.state is not None and not is_apart and not self.replica.is_setting_up()

    def seeds(self, op_seed: int | None) -> tuple[int, int]:
        """Returns the two seeds that one device gives the next operation."""
        assert self.state is not None
        seed = self.state.seed
        if seed is None and op_seed is None:
            made_up = self.state.entropy + self._serial, len(self._made_up) + 1
            self._made_up.add(made_up)
            return made_up
        if op_seed is None and tf.executing_eagerly() and self.eager_seeds:
            op_seed = self.eager_seeds.randint(0, _MAX_SEED)
        elif op_seed is None:
            place = tf.compat.v1.get_default_graph(), self._function
            op_seed, self._numbered[place] = self._numbered[place], self._numbered[place] + 1
        seed = _tf.random_seed.DEFAULT_GRAPH_SEED if seed is None else seed
        seeds = seed % _MAX_SEED, int(op_seed) % _MAX_SEED
        return seeds if any(seeds) else (0, _MAX_SEED)  # Two zeros would ask for a random seed.

    def is_seeded(self, seeds: tuple[int, int]) -> bool:
        """Returns whether an operation's seeds are the user's, so that a resume must repeat it."""
        return seeds not in self._made_up

    def reserve(self, seeds: tuple[int, int], amount: tf.Tensor) -> tf.Tensor:
        """Moves an operation's count on, and returns what the count was."""
        assert self.state is not None
        kernel = (*seeds, self._kernels[seeds])
        self._kernels[seeds] += 1
        handle = self.state.counter(kernel, self.replica.index, self.is_seeded(seeds)).handle
        drawn = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)
        drawn.set_shape([])
        tf.raw_ops.AssignVariableOp(resource=handle, value=drawn + amount)
        return drawn


def current_draws() -> Draws | None:
    """Returns the draws of the step in progress, if all replicas are to draw the same now."""
    replica = current_replica()
    draws = None if replica is None else replica.state(Draws)
    return draws if draws is not None and draws.are_shared() else None


def note_generator(state: tf.Variable) -> None:
    """Has backups include the state of a generator from which the step in progress draws."""
    replica = current_replica()
    if replica is not None and (random_state := replica.state(Draws).state) is not None:
        random_state.note_generator(state)


def patches() -> Iterator[Patch]:
    """Yields the patches of TensorFlow that are set while replicas run."""
    yield Patch(_tf.random_seed, "get_seed", _seeds)
    yield Patch(tf.random.Generator, "_preprocess_key", _generator_key)
    yield Patch(tf.random.Generator, "skip", _advance_generator)
    for name, stateless in _STATELESS.items():
        yield Patch(_tf.gen_random_ops, name, functools.partial(_draw, stateless))
    for name, kernel in catching_up.KERNELS.items():
        yield Patch(_tf.gen_random_ops, name, functools.partial(_draw_with_kernel, kernel))


def _seeds(original: Wrapper, op_seed: Any) -> Any:
    """Gives replicas the same seeds in a step, and different ones where each has its own batch."""
    replica = current_replica()
    if replica is None or replica.is_setting_up() or tf.is_tensor(op_seed):
        return original(op_seed)
    if draws := current_draws():
        if op_seed is None and draws.state and draws.state.seed is None:
            original(op_seed)  # It raises if the user has asked for determinism.
        return draws.seeds(op_seed)
    seed, seed2 = original(op_seed)
    if seed is None or replica.global_index == 0:
        return seed, seed2
    return seed, zlib.crc32(b"%d %d" % (seed2, replica.global_index)) % _MAX_SEED or 1


def _generator_key(original: Wrapper, generator: Any, key: tf.Tensor) -> tf.Tensor:
    """Keeps a generator from mixing the replica's number into its key, where all draw the same."""
    replica = current_replica()
    if replica is None:
        return original(generator, key)
    if current_draws() or (replica.view is not None and not replica.view.draws_apart()):
        return key
    with replica.seeing(None):
        return original(generator, key)


def _advance_generator(original: Wrapper, generator: Any, delta: Any) -> tf.Tensor:
    note_generator(generator.state)
    if (draws := current_draws()) is not None:
        delta = _of_whole_batch(draws, delta)
    return original(generator, delta)


def _counted_draws(arguments: dict[str, Any]) -> tuple[Draws, tuple[int, int]] | None:
    """Returns the step's draws and an operation's seeds, if the step is to keep its count."""
    draws = None if tf.executing_eagerly() else current_draws()
    seed, seed2 = arguments.get("seed"), arguments.get("seed2")
    if draws is None or draws.is_vectorized:
        return None
    return (draws, (seed, seed2)) if isinstance(seed, int) and isinstance(seed2, int) else None


def _draw(stateless: Callable[..., Any], original: Wrapper, *args: Any, **kwargs: Any) -> Any:
    """Draws with an operation's stateless equivalent."""
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    if (counted := _counted_draws(arguments)) is None:
        return original(*args, **kwargs)
    draws, seeds = counted
    del arguments["seed"], arguments["seed2"]
    if "value" in arguments:  # A shuffle of n rows takes 32 bits for each but the last.
        value = arguments["value"] = tf.convert_to_tensor(arguments["value"])
        if value.shape.rank == 0:
            return value
        blocks = (tf.shape(value, tf.int64)[0] + 2) // 4
    else:
        if "alpha" in arguments:
            alphas = tf.shape(arguments["alpha"], arguments["shape"].dtype)
            arguments["shape"] = tf.concat([arguments["shape"], alphas], 0)
        elements = tf.reduce_prod(tf.cast(arguments["shape"], tf.int64))
        blocks = _of_whole_batch(draws, elements) * _BLOCKS_FOR_AN_ELEMENT
    key = tf.constant(seeds[:1], tf.uint64)
    counter = tf.bitcast(tf.stack([draws.reserve(seeds, blocks), seeds[1]]), tf.uint64)
    return stateless(key=key, counter=counter, alg=tf.random.Algorithm.PHILOX.value, **arguments)


def _draw_with_kernel(
    kernel: catching_up.Kernel, original: Wrapper, *args: Any, **kwargs: Any
) -> Any:
    """Keeps the count of a seeded operation that has no stateless equivalent."""
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    if (counted := _counted_draws(arguments)) is None:
        return original(*args, **kwargs)
    draws, seeds = counted
    # Under XLA, one device does not repeat its own draws.
    if not draws.is_seeded(seeds) or getattr(draws.replica.view, "compiled", False):
        return original(*args, **kwargs)
    inputs = [tf.convert_to_tensor(arguments.pop(name)) for name in kernel.inputs]
    units = kernel.units(*inputs)
    behind = catching_up.units_behind(draws.reserve(seeds, units), units, draws.replica.device)
    return catching_up.draw(kernel, functools.partial(original, **arguments), inputs, behind)


def _of_whole_batch(draws: Draws, elements: Any) -> Any:
    """Returns how many elements one device draws, where a layer on own rows draws `elements`."""
    region = getattr(draws.replica.view, "region", None)
    if region is None:
        return elements
    size, rows = (tf.cast(n, tf.int64) for n in (region.size, region.rows))
    return tf.cast(elements, tf.int64) // tf.maximum(size, 1) * rows
