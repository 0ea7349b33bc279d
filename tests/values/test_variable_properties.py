"""Random sequences of writes and reads must give what a plain tf.Variable gives."""

import numpy as np
import tensorflow as tf
import values_fixtures as fx
from absl.testing import parameterized

SHAPE = (4, 3)
VARIABLES = {
    "distributed": lambda x: fx.distributed(x, x + 1),
    "packed": lambda x: fx.distributed(x, x + 1, enable_packed_handle=True),
    "mirrored": lambda x: fx.mirrored(x, fx.SUM, count=3),
    "sum": lambda x: fx.sync_on_read(x - 3, x * 0 + 1, x * 0 + 2),
    "first": lambda x: fx.sync_on_read(x, x + 1, aggregation=fx.FIRST),
    "mean": lambda x: fx.sync_on_read(x - 1, x + 1, aggregation=fx.MEAN),
}


def draw_writes(rng, dtype):
    """One call of each writing method, with random arguments, in a random order."""

    def numbers(*shape):
        return rng.integers(1, 9, shape).astype(dtype)

    rows = rng.permutation(4)[:2]
    points = np.stack([rng.permutation(4)[:3], rng.integers(0, 3, 3)], axis=1)
    calls = [(name, numbers(*SHAPE)) for name in ("assign", "assign_add", "assign_sub")]
    for name in ("update", "add", "sub", "min", "max", "mul", "div"):
        calls.append((f"scatter_{name}", tf.IndexedSlices(numbers(2, 3), rows)))
    for name in ("update", "add", "sub", "min", "max"):
        calls.append((f"scatter_nd_{name}", points, numbers(3)))
    batched = tf.IndexedSlices(numbers(4, 1), rng.integers(0, 3, (4, 1)))
    calls += [("batch_scatter_update", batched), ("slice", numbers(2))]
    return [calls[index] for index in rng.permutation(len(calls))]


def play(v, writes, scatter_between):
    seen = []
    for name, *arguments in writes:
        result = v[1:3, -1].assign(*arguments) if name == "slice" else getattr(v, name)(*arguments)
        seen.append(tf.convert_to_tensor(result))
        scatter_between()
    return seen + [v.sparse_read([2, 0]), v.gather_nd([[1, 2]]), 2 * v - v, -v[::2], v >= 3]


class PlainVariableParityTest(parameterized.TestCase):
    @parameterized.product(kind=list(VARIABLES), traced=[False, True], seed=[0, 1])
    def test_outside_a_replica(self, kind, traced, seed):
        rng = np.random.default_rng([seed, traced, len(kind)])
        dtype = np.int64 if seed and kind != "mean" else np.float64
        start = rng.integers(1, 9, SHAPE).astype(dtype)
        writes = draw_writes(rng, dtype)
        v = VARIABLES[kind](start)

        def move_between_parts():
            # Keeps the value, but stops a write that only works on tidy components from passing.
            if kind in ("sum", "mean"):
                v.values[0].assign_sub(start)
                v.values[1].assign_add(start)

        expected = play(tf.Variable(start), writes, lambda: None)
        actual = fx.call(lambda: play(v, writes, move_between_parts), traced)
        for got, want in zip(actual, expected, strict=True):
            fx.assert_close(got, want)
        if kind == "mirrored":
            fx.assert_holds(v, *[expected[len(writes) - 1]] * 3)

    @parameterized.parameters((fx.NONE, False), (fx.NONE, True), (fx.FIRST, True))
    def test_in_replicas_that_write_different_things(self, aggregation, traced):
        rng = np.random.default_rng(aggregation.value + traced)
        start = rng.normal(size=SHAPE)
        first = draw_writes(rng, np.float64)
        others = {name: (name, *arguments) for name, *arguments in draw_writes(rng, np.float64)}
        writes = [first, [others[name] for name, *_ in first]]
        v = fx.mirrored(start, aggregation)

        actual = fx.run(lambda replica: play(v, writes[replica], lambda: None), traced)
        for replica in range(2):
            followed = writes[replica if aggregation == fx.NONE else 0]
            expected = play(tf.Variable(start), followed, lambda: None)
            for got, want in zip(actual[replica], expected, strict=True):
                fx.assert_close(got, want)
