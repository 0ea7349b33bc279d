"""Reads a scalar that was written for one device as a sum of terms that replicas can combine.

`mean(errors) + sum(penalties) + l2(weights)` needs three treatments: the first term is weighed by
the replica's rows, the second is added up, and the third must count once.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from strategies.cluster.report import logger
from tfdist_values import _tf

_ADDITIONS = ("Add", "AddV2", "AddN", "Pack")
_KEEPS_VALUE = ("Identity", "Cast", "Reshape", "Squeeze")
_DIVISIONS = ("RealDiv", "Div", "DivNoNan")


class Parts(NamedTuple):
    """The one-device value is `whole`, plus the row-weighted mean of `mean`, plus the sum of `sum`.

    `whole` is the same on every replica, and the replicas' gradients of it add up to its own.
    """

    whole: Any = None
    mean: Any = None
    sum: Any = None

    def map(self, function: Callable[[tf.Tensor], tf.Tensor]) -> "Parts":
        return Parts(*(None if part is None else function(part) for part in self))

    def plus(self, other: "Parts") -> "Parts":
        pairs = zip(self, other, strict=True)
        return Parts(*(a if b is None else b if a is None else a + b for a, b in pairs))


class Terms:
    def __init__(self, strategy: Any, data: Any) -> None:
        self._strategy, self._replicas = strategy, strategy.num_replicas_in_sync
        self._requests_before = strategy._count_requests
        self._data = {id(leaf) for leaf in tf.nest.flatten(data, expand_composites=True)}
        self._producers: dict[int, tuple[str, Sequence[Any], Any]] = {}
        self._readings: dict[int, tuple[str, tf.Tensor]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Eager tensors do not know where they came from, so take notes."""
        if not tf.executing_eagerly():
            yield
            return

        def note(op_type: Any, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
            for output in outputs:
                self._producers[id(output)] = (tf.compat.as_str(op_type), inputs, output)

        _tf.op_callbacks.add_op_callback(note)
        try:
            yield
        finally:
            _tf.context.context().remove_op_callback(note)

    def declare(self, scalar: tf.Tensor, reading: str) -> tf.Tensor:
        """Settles that a scalar is a "whole", a "mean" or a "sum", or stands "in a loss"."""
        self._readings[id(scalar)] = (reading, scalar)
        return scalar

    def is_whole(self, value: Any) -> bool:
        return self._readings.get(id(value), ("",))[0] == "whole"

    def split(self, scalar: tf.Tensor, as_loss: bool, has_rows: tf.Tensor) -> Parts:
        """A term that says nothing clear is read as tf.distribute reads it.

        That is as a sum in a loss (`as_loss`), and as a mean in an added loss or a log.
        """
        reading = self._readings.get(id(scalar), ("",))[0]
        op, inputs = self._producer(scalar)
        split = functools.partial(self.split, as_loss=as_loss, has_rows=has_rows)
        if reading in Parts._fields:
            pass
        elif not (sources := self._sources(scalar)):
            return Parts(whole=self._counted_once(scalar, as_loss))
        elif op in _ADDITIONS and all(map(_is_scalar, inputs)):
            return functools.reduce(Parts.plus, map(split, _tensors(inputs, scalar)))
        elif op == "Sum" and self._producer(inputs[0])[0] == "Pack" and inputs[0].shape.rank == 1:
            return split(inputs[0])
        elif op in (*_KEEPS_VALUE, "Sum") and _is_scalar(inputs[0]) and inputs[0].dtype.is_floating:
            return split(inputs[0]).map(lambda part: tf.cast(part, scalar.dtype))
        elif op in ("Sub", "Neg"):
            *first, second = map(split, _tensors(inputs, scalar))
            return functools.reduce(Parts.plus, first, second.map(tf.negative))
        elif parts := self._split_scaled(op, inputs, scalar, as_loss, split):
            return parts
        else:
            reading = self._guess(op, inputs, sources, as_loss)
            if as_loss:
                self.declare(scalar, reading)
        if reading == "mean":  # The mean of no rows is NaN.
            scalar = tf.where(has_rows, scalar, tf.zeros_like(scalar))
        return Parts(**{reading: scalar})

    def _split_scaled(
        self, op: str, inputs: Sequence[Any], scalar: tf.Tensor, as_loss: bool, split: Any
    ) -> Parts | None:
        """Splits a product or quotient with a factor that does not depend on the batch."""
        if op != "Mul" and op not in _DIVISIONS:
            return None
        term, factor = _tensors(inputs, scalar)
        if op == "Mul" and self._sources(factor):
            term, factor = factor, term
        if self._sources(factor):
            return None
        apply = {"Mul": tf.multiply, "DivNoNan": tf.math.divide_no_nan}.get(op, tf.divide)
        whole, mean, total = split(term)
        in_loss = as_loss or self._readings.get(id(scalar), ("",))[0] == "in a loss"
        if as_loss:
            self.declare(scalar, "in a loss")
        if not in_loss and op != "Mul" and total is not None:
            # The divisor may well be the number of this replica's rows.
            mean, total = Parts(mean=mean).plus(Parts(mean=total)).mean, None
        scaled = Parts(mean=mean, sum=total).map(lambda part: apply(part, factor))
        if in_loss and mean is not None and self._divides_by_replicas(op, factor):
            scaled = scaled._replace(mean=mean)
        return scaled._replace(whole=None if whole is None else apply(whole, self._shared(factor)))

    def _counted_once(self, scalar: tf.Tensor, as_loss: bool) -> tf.Tensor:
        """For a term that every replica computes alike, such as a penalty on the weights."""
        op, inputs = self._producer(scalar)
        if as_loss and (op == "Mul" or op in _DIVISIONS):
            term, factor = _tensors(inputs, scalar)
            if self._divides_by_replicas(op, factor):
                return self._shared(term)
        return self._shared(scalar)

    def _shared(self, value: tf.Tensor) -> tf.Tensor:
        return with_gradient_of(value, value / self._replicas)

    def _divides_by_replicas(self, op: str, factor: tf.Tensor) -> bool:
        """Whether this is the scaling that tf.distribute asks its users to write."""
        value = tf.get_static_value(factor)
        expected = 1 / self._replicas if op == "Mul" else self._replicas
        requests = self._strategy._count_requests
        if not requests or value is None or not math.isclose(value, expected, rel_tol=1e-3):
            return False
        if requests == self._requests_before:
            _warn_of_doubt(self._replicas)
        return True

    def _guess(self, op: str, inputs: Sequence[Any], sources: set[str], as_loss: bool) -> str:
        if sources == {"whole"}:
            return "whole"
        if op in ("Sum", "L2Loss"):
            return "sum"
        if "rows" not in sources or not as_loss:
            return "mean"
        # A ratio of two things from the batch is a mean, unless the replicas are in its divisor.
        aware = self._strategy._count_requests > self._requests_before
        return "mean" if op in _DIVISIONS and not aware else "sum"

    def _producer(self, tensor: Any) -> tuple[str, Sequence[Any]]:
        if tf.is_symbolic_tensor(tensor):
            return tensor.op.type, tensor.op.inputs
        op, inputs, _ = self._producers.get(id(tensor), ("", (), None))
        return op, tf.nest.flatten(inputs)

    def _sources(self, tensor: tf.Tensor) -> set[str]:
        """Which of "whole" scalars, "mean" scalars and other "rows" of the batch it comes from."""
        found: set[str] = set()
        seen, waiting = {id(tensor)}, [tensor]
        while waiting:
            current = waiting.pop()
            op, inputs = self._producer(current)
            reading = self._readings.get(id(current), ("",))[0]
            if reading == "sum":
                return {"rows"}
            if reading in ("whole", "mean") or (op == "Mean" and _is_scalar(current)):
                found.add("whole" if reading == "whole" else "mean")
            elif id(current) in self._data or "Random" in op or op == "Placeholder":
                return {"rows"}
            else:
                fresh = [t for t in inputs if isinstance(t, tf.Tensor) and id(t) not in seen]
                seen.update(map(id, fresh))
                waiting += [t for t in fresh if t.dtype != tf.resource]
        return found


def with_gradient_of(value: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    """Returns `value`, with the gradient of `share`. Exact for infinities too."""

    @tf.custom_gradient
    def swap(share: tf.Tensor, value: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return tf.identity(value), lambda upstream: (upstream, None)

    return swap(share, tf.stop_gradient(value))


def _is_scalar(value: Any) -> bool:
    return getattr(value, "shape", ()) in ((), tf.TensorShape([]))


def _tensors(inputs: Sequence[Any], like: tf.Tensor) -> list[tf.Tensor]:
    """An eager operation reports its inputs as they were given, Python numbers too."""
    return [tf.convert_to_tensor(value, like.dtype) for value in inputs]


@functools.cache
def _warn_of_doubt(replicas: int) -> None:
    logger.warning(
        "A term of a loss is divided by %d, which is taken to be the number of replicas. If it is "
        "a weight that you chose, apply it to the values before their mean is taken.",
        replicas,
    )
