"""The number of replicas, as a number that knows to be 1 in a step that sees the whole batch.

Code that was written for tf.distribute may read the count long before its step divides by it.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from strategies.runtime.logs import logger

_OPERATORS = ("add", "floordiv", "mod", "mul", "pow", "sub", "truediv")


def _sees_whole_batch() -> bool:
    return getattr(tf.distribute.get_replica_context(), "view", None) is not None


class _Dependent:
    """A number that would be `alone` on one device."""

    alone: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).__bases__[1], (_plain(self),)

    def __deepcopy__(self, memo: dict) -> "_Dependent":
        return self

    def __float__(self) -> float:
        return float(current(self))

    # Keras and NumPy promote types by the exact class of a number, and know no subclass.

    @property
    def dtype(self) -> type:
        return type(_plain(self))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tf.nest.map_structure(current, (args, kwargs))
        return function(*args, **kwargs)


class ReplicaCount(_Dependent, int):
    """What `num_replicas_in_sync` returns."""

    alone = 1


class _IntQuotient(_Dependent, int):
    """A number that was divided by the count, such as a replica's part of the batch size."""


class _FloatQuotient(_Dependent, float):
    """The same, such as `1 / count`."""


def _plain(number: Any) -> Any:
    return number.real  # That of a subclass is a plain int or float.


def _alone(number: Any) -> Any:
    return number.alone if isinstance(number, _Dependent) else number


def current(value: Any) -> Any:
    """Returns a number, or a short list such as a shape, as the running code should see it."""
    if isinstance(value, _Dependent):
        return value.alone if _sees_whole_batch() else _plain(value)
    is_short = type(value) in (list, tuple) and len(value) <= 8
    if is_short and any(isinstance(item, _Dependent) for item in value):
        return list(map(current, value))
    return value


def _arithmetic(name: str, reflected: bool) -> Callable[[Any, Any], Any]:
    apply = getattr(operator, name)

    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented  # A tensor converts this number by itself.
        left, right = (other, self) if reflected else (self, other)
        if _sees_whole_batch():
            if name == "mul" and isinstance(self, ReplicaCount) and type(other) is int:
                _warn_of_product(other)
            return apply(_alone(left), _alone(right))
        result = apply(_plain(left), _plain(right))
        # A product such as the global batch size is the same for the one-device program.
        by_count = isinstance(right, ReplicaCount) and name.endswith("div")
        if not by_count and not any(
            isinstance(n, (_IntQuotient, _FloatQuotient)) for n in (left, right)
        ):
            return result
        quotient = (_IntQuotient if isinstance(result, int) else _FloatQuotient)(result)
        quotient.alone = apply(_alone(left), _alone(right))
        return quotient

    return method


for _name in _OPERATORS:
    setattr(_Dependent, f"__{_name}__", _arithmetic(_name, reflected=False))
    setattr(_Dependent, f"__r{_name}__", _arithmetic(_name, reflected=True))


@functools.cache
def _warn_of_product(factor: int) -> None:
    logger.warning(
        "A Keras step multiplies %d by the number of replicas, which is 1 there, as the step sees "
        "the whole batch. If that is meant to give the global batch size, multiply before fit.",
        factor,
    )
