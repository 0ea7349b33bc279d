"""The number of replicas, as a number that knows to be 1 in a step that sees the whole batch.

Code that was written for tf.distribute may read the count long before its step divides by it. The
count is a NumPy integer, because Python's floats give a subclass of `int` no say in `1.0 / count`.
"""

import functools
import linecache
import math
import operator
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from strategies.replicas.context import in_run
from strategies.runtime import user_code
from strategies.runtime.logs import logger
from strategies.runtime.patching import Wrapper

_OPERATORS = {
    "add": np.add,
    "floordiv": np.floor_divide,
    "lshift": np.left_shift,
    "mod": np.remainder,
    "mul": np.multiply,
    "pow": np.power,
    "sub": np.subtract,
    "truediv": np.true_divide,
}
_NUMBERS = (int, float, np.integer, np.floating)
_CONVERSION = re.compile(r"\b(?:float|int|cast|constant|convert_to_tensor|array)\d*\(")
_LITERAL = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?")
_SCALING = re.compile(r"binary_op_wrapper|multiply|divide|truediv|scalar_mul|__r?mul__")
_DISPATCH = re.compile(r"error_handler|dispatch|converted|^wrapper$|^patched$|^__call__$|^call$")

# The numbers into which a user has turned a strategy's count, or its inverse, and the line of each.
Conversions: TypeAlias = dict[float, str]


def _sees_whole_batch() -> bool:
    return getattr(tf.distribute.get_replica_context(), "view", None) is not None


class _Dependent:
    """A number that is `plain` on the replicas, and would be `alone` on one device."""

    plain: Any
    alone: Any
    conversions: Conversions

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.plain), (self.plain,)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __repr__(self) -> str:
        return repr(self.plain)

    __str__ = __repr__

    def __format__(self, specification: str) -> str:
        return format(self.plain, specification)

    def __float__(self) -> float:
        return float(_leaving(self))

    def __int__(self) -> int:
        return int(_leaving(self))

    # Keras and NumPy are to promote types as for a Python number.

    @property
    def dtype(self) -> Any:
        return type(self.plain)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = next((name for name, each in _OPERATORS.items() if each is ufunc), None)
        if name and method == "__call__" and not kwargs and all(map(_is_number, args)):
            return _calculate(name, args[0], args[1], ufunc)
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tf.nest.map_structure(current, (args, kwargs))
        return function(*args, **kwargs)


class _Integer(np.int32):
    """A `_Dependent` integer, of the dtype that `tf.constant` gives a Python integer.

    NumPy crashes on a scalar whose first base class is not its own.
    """


class _IntQuotient(_Integer, _Dependent):
    """An integer that was divided by the count, such as a replica's part of the batch size."""


class _FloatQuotient(_Dependent, float):
    """A fraction such as `1 / count`, or the count as a float."""


class ReplicaCount(_Integer, _Dependent):
    """What `num_replicas_in_sync` returns."""

    alone = 1

    @classmethod
    def of(cls, count: int, conversions: Conversions) -> "ReplicaCount":
        """Returns a strategy's count, given the strategy's record of conversions."""
        result = cls(count)
        result.conversions = conversions
        return result

    @property
    def plain(self) -> int:
        return operator.index(self)


def current(value: Any) -> Any:
    """Returns a number, or a short list such as a shape, as the running code should see it."""
    if isinstance(value, _Dependent):
        return value.alone if _sees_whole_batch() else value.plain
    is_short = type(value) in (list, tuple) and len(value) <= 8
    if is_short and any(isinstance(item, _Dependent) for item in value):
        return list(map(current, value))
    return value


def scale(original: Wrapper, x: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps multiplication and division, and refuses a factor that may be a converted count."""
    conversions = getattr(tf.distribute.get_strategy(), "_count_conversions", None)
    if conversions and _sees_whole_batch():
        for operand in (x, y):
            _check_factor(operand, conversions)
    return original(x, y, *args, **kwargs)


def _is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS)


def _calculate(name: str, left: Any, right: Any, apply: Callable[[Any, Any], Any]) -> Any:
    plain, alone = ([getattr(n, kind, n) for n in (left, right)] for kind in ("plain", "alone"))
    is_by_count = isinstance(right, ReplicaCount) and name.endswith("div")
    has_quotient = any(isinstance(n, (_IntQuotient, _FloatQuotient)) for n in (left, right))
    if _sees_whole_batch():
        if name == "mul" and not has_quotient and int in (type(left), type(right)):
            _warn_of_product(left if type(left) is int else right)
        return apply(*alone)
    result = apply(*plain)
    # `1.0 * count`, `count / 1` and `count ** -1` only change the count's type, or invert it.
    count = next((n.plain for n in (left, right) if isinstance(n, ReplicaCount)), math.nan)
    is_count = not isinstance(result, (int, np.integer)) and result in (count, 1 / count)
    # Any other product, such as the global batch size, is the same for the one-device program.
    if not (is_by_count or has_quotient or (is_count and apply(*alone) == 1)):
        return result
    is_integer = isinstance(result, (int, np.integer))
    if is_integer and abs(result) > np.iinfo(np.int32).max:
        return result
    quotient: Any = (_IntQuotient if is_integer else _FloatQuotient)(result)
    quotient.plain, quotient.alone = (int if is_integer else float)(result), apply(*alone)
    quotient.conversions = (left if isinstance(left, _Dependent) else right).conversions
    return quotient


def _arithmetic(name: str, reflected: bool) -> Callable[[Any, Any], Any]:
    apply = getattr(operator, name)

    def method(self: Any, other: Any) -> Any:
        if _is_number(other):
            return _calculate(name, *((other, self) if reflected else (self, other)), apply)
        return apply(other, current(self)) if reflected else apply(current(self), other)

    return method


for _name in _OPERATORS:
    setattr(_Dependent, f"__{_name}__", _arithmetic(_name, reflected=False))
    setattr(_Dependent, f"__r{_name}__", _arithmetic(_name, reflected=True))
for _name, _member in vars(_Dependent).items():
    if callable(_member) or isinstance(_member, property):
        setattr(_Integer, _name, _member)


def _to_tensor(
    number: _Dependent, dtype: Any = None, name: Any = None, as_ref: bool = False
) -> Any:
    return tf.constant(_leaving(number), dtype, name=name or "Const")


tf.register_tensor_conversion_function(_Dependent, _to_tensor, priority=0)


def _leaving(number: _Dependent) -> Any:
    """Returns a number for a conversion that loses track of it, and notes if a user asked."""
    is_count = number.alone == 1 and number.plain != 1
    if is_count and not in_run():
        frame, _ = user_code.innermost()
        # Libraries convert numbers too, as for a batch size. Only the user's own line counts.
        if frame is not None and (not _source(frame) or _CONVERSION.search(_source(frame))):
            for value in (number.plain, 1 / number.plain):
                number.conversions.setdefault(value, user_code.place(frame))
    return current(number)


def _source(frame: Any) -> str:
    return linecache.getline(frame.filename, frame.lineno)


def _check_factor(operand: Any, conversions: Conversions) -> None:
    value = tf.get_static_value(operand) if tf.is_tensor(operand) else operand
    if (
        isinstance(value, _Dependent)
        or np.size(value) != 1
        or np.asarray(value).dtype.kind not in "if"
    ):
        return
    value = float(np.asarray(value).item())
    known = next((number for number in conversions if math.isclose(number, value, rel_tol=1e-6)), 0)
    if not known:
        return
    frame, called = user_code.innermost()
    outermost = next((name for name in reversed(called) if not _DISPATCH.search(name)), "")
    if frame is None or not _SCALING.search(outermost):
        return  # A library has chosen this factor.
    literals = list(map(float, _LITERAL.findall(_source(frame))))
    if not any(math.isclose(literal, n) for literal in literals for n in (known, 1 / known)):
        raise ValueError(
            f"The step scales by {value:g}{user_code.place(frame)}, and the number of replicas was "
            f"turned into a plain number{conversions[known]}. The step sees the whole batch, where "
            "that count must be 1, so the result could be off by this factor. Use "
            "num_replicas_in_sync without converting it. If the two lines have nothing to do with "
            "each other, convert it with operator.index()."
        )


@functools.cache
def _warn_of_product(factor: int) -> None:
    logger.warning(
        "A step multiplies %d by the number of replicas, which is 1 there, as the step sees the "
        "whole batch. If that is meant to give the global batch size, multiply before the step.",
        factor,
    )
