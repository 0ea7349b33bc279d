"""Turns the `update_step` of Keras's own optimizers into a function of tensors."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from strategies.keras_support.scope import is_keras
from strategies.runtime import xla
from strategies.runtime.patching import Wrapper

# Their rules treat each element by itself. A subclass may not.
_ELEMENTWISE = tuple(
    getattr(keras.optimizers, name)
    for name in "Adadelta Adagrad Adam AdamW Adamax Ftrl Lion Nadam RMSprop SGD".split()  # noqa: SIM905
)
_NOT_OF_THE_RULE = (
    "_accumulated_gradients",
    "_learning_rate",
    "_model_variables_moving_average",
    "_trainable_variables",
    "_variables",
    "name",
)
_OF_NAMED_ROWS = "_tfdist_of_named_rows"  # Marks indices into a state whose other rows are padding.
_PLAIN = (int, float, str, type(None))
DTYPES = (tf.float32, tf.float64)  # XLA would round half precision less often than one device.


class _Form(NamedTuple):
    """All that a trace of the rule depends on: the class, and its attributes by what they hold."""

    kind: type
    settings: tuple[tuple[str, Any], ...]
    scalars: tuple[str, ...]
    slots: tuple[str, ...]


def is_elementwise(optimizer: keras.Optimizer) -> bool:
    """Whether an optimizer is one of Keras's that can be fused, with nothing put in by the user."""
    if type(optimizer) not in _ELEMENTWISE or not is_keras(type(optimizer).update_step):
        return False
    return not any(_is_foreign(name, value) for name, value in vars(optimizer).items())


def _is_foreign(name: str, value: Any) -> bool:
    """Returns whether an attribute may be part of the rule, and yet not reach its trace."""
    if isinstance(value, (tf.Variable, tf.Tensor)):
        return True
    if name in ("update_step", "assign", "assign_add", "assign_sub"):
        return True
    is_scalar = _is_setting(value) or (isinstance(value, keras.Variable) and value.shape == ())
    return name in _hyperparameters() and not is_scalar


@functools.cache
def _hyperparameters() -> frozenset[str]:
    return frozenset(name for kind in _ELEMENTWISE for name in inspect.signature(kind).parameters)


def slot_names(optimizer: keras.Optimizer) -> tuple[str, ...]:
    """The attributes that list a variable of the rule's for each of the model's."""
    return tuple(
        name
        for name, value in vars(optimizer).items()
        if name not in _NOT_OF_THE_RULE
        and isinstance(value, list)
        and any(isinstance(item, keras.Variable) for item in value)
    )


class KerasRule:
    """Implements `optimization.fused.Rule` for one step of an optimizer that `is_elementwise`.

    The formula stays Keras's own: its `update_step` is traced on a copy of the optimizer whose
    variables are tensors.
    """

    def __init__(self, optimizer: keras.Optimizer, learning_rate: Any) -> None:
        own = {name: v for name, v in vars(optimizer).items() if name not in _NOT_OF_THE_RULE}
        scalars = {name: v for name, v in own.items() if isinstance(v, keras.Variable)}
        # An array with no axes cannot be hashed, but its one element can.
        plain = {name: v[()] if isinstance(v, np.ndarray) else v for name, v in own.items()}
        settings = tuple((name, v) for name, v in plain.items() if _is_setting(v))
        self._optimizer = optimizer
        self._form = _Form(type(optimizer), settings, tuple(scalars), slot_names(optimizer))
        self._scalars = list(map(tf.convert_to_tensor, [learning_rate, *scalars.values()]))

    def slots(self, variable: tf.Variable) -> list[tf.Variable]:
        index = self._optimizer._get_variable_index(variable)
        return [getattr(self._optimizer, name)[index]._value for name in self._form.slots]

    def on_values(
        self,
        gradient: tf.Tensor | tf.IndexedSlices,
        state: Sequence[tf.Tensor],
        decays: bool,
        compiled: bool,
    ) -> list[tf.Tensor]:
        if not isinstance(gradient, tf.IndexedSlices):
            return self._call(_next_state, gradient, state, decays, compiled)
        if compiled:
            return self._call(_next_rows, (gradient.values, gradient.indices), state, decays, True)
        return _next_state(self._form, decays, gradient, state, self._scalars)

    def in_place(
        self, gradient: tf.Tensor, state: Sequence[tf.Tensor], decays: bool
    ) -> list[tf.Tensor]:
        return self._call(_update_in_place, gradient, state, decays, compiled=True)

    def on_other_rows(self, variables: Sequence[tf.Variable], decays: bool) -> None:
        no_rows = tf.zeros([0, *variables[0].shape[1:]], variables[0].dtype)
        if decays or _moves_other_rows(self._form, tuple(map(_open_spec, self._scalars))):
            self._call(_update_other_rows, no_rows, [v.handle for v in variables], decays, True)

    def _call(
        self, body: Any, gradient: Any, state: Sequence[Any], decays: bool, compiled: bool
    ) -> Any:
        tensors = (gradient, tuple(state), tuple(self._scalars))
        specs = tf.nest.map_structure(_open_spec, tensors)
        return _traced(body, self._form, decays, compiled and xla.is_available(), specs)(*tensors)


def _is_setting(value: Any) -> bool:
    is_array = isinstance(value, (np.ndarray, np.generic))
    return value.ndim == 0 if is_array else isinstance(value, _PLAIN)


def _open_spec(tensor: tf.Tensor) -> tf.TensorSpec:
    rank = tensor.shape.rank
    return tf.TensorSpec(None if rank is None else [None] * rank, tensor.dtype)


@functools.lru_cache(maxsize=64)
def _traced(body: Any, form: _Form, decays: bool, compiled: bool, specs: Any) -> Any:
    """One trace serves every shape, replica and optimizer."""

    def update(gradient: Any, state: Any, scalars: Any) -> Any:
        return body(form, decays, gradient, state, scalars)

    function = tf.function(update, autograph=False, jit_compile=compiled or None)
    with tf.init_scope(), tf.device(None):
        return function.get_concrete_function(*specs)


class _Value(keras.Variable):
    """A tensor that Keras's operations take for a variable."""

    def __init__(self, value: tf.Tensor) -> None:
        self._value, self._shape, self._dtype = value, value.shape, value.dtype.name
        self._autocast = self.is_written_whole = False

    def combine(self, other: Any, dense: Any, sparse: Any) -> None:
        other = tf.cast(other, self._dtype)
        if isinstance(other, tf.IndexedSlices):
            self._value = sparse(self._value, other.indices[:, None], other.values)
        else:
            self._value, self.is_written_whole = dense(self._value, other), True


_WRITES = {
    "assign": (lambda old, new: new, tf.tensor_scatter_nd_update),
    "assign_add": (tf.add, tf.tensor_scatter_nd_add),
    "assign_sub": (tf.subtract, tf.tensor_scatter_nd_sub),
}


def _next_state(
    form: _Form, decays: bool, gradient: Any, state: Sequence[Any], scalars: Sequence[Any]
) -> list[tf.Tensor]:
    return [value._value for value in _stepped(form, decays, gradient, state, scalars)]


def _next_rows(
    form: _Form, decays: bool, gradient: Any, state: Sequence[Any], scalars: Sequence[Any]
) -> list[tf.Tensor]:
    values, places = gradient
    setattr(places, _OF_NAMED_ROWS, True)
    sparse = tf.IndexedSlices(values, places, tf.shape(state[0]))
    return _next_state(form, decays, sparse, state, scalars)


def divide(original: Wrapper, x1: Any, x2: Any) -> Any:
    """Divides a rule's sparse gradient by only the rows that it names.

    Keras also searches the divisor's other rows for zeros, with operations that XLA cannot compile.
    """
    is_marked = isinstance(x1, tf.IndexedSlices) and hasattr(x1.indices, _OF_NAMED_ROWS)
    if is_marked and isinstance(x2, tf.Tensor) and x2.shape.rank:
        quotients = original(x1.values, tf.gather(x2, x1.indices))
        return tf.IndexedSlices(quotients, x1.indices, x1.dense_shape)
    return original(x1, x2)


def _stepped(
    form: _Form, decays: bool, gradient: Any, state: Sequence[Any], scalars: Sequence[Any]
) -> list[_Value]:
    (weights, *slots), (rate, *others) = state, scalars
    optimizer: Any = object.__new__(form.kind)
    attributes = vars(optimizer)
    attributes.update(form.settings)
    attributes.update(zip(form.scalars, map(_Value, others), strict=True))
    if decays:
        weights -= (
            weights * tf.cast(optimizer.weight_decay, weights.dtype) * tf.cast(rate, weights.dtype)
        )
    values = list(map(_Value, (weights, *slots)))
    attributes.update(zip(form.slots, ([value] for value in values[1:]), strict=True))
    attributes["_get_variable_index"] = lambda variable: 0
    for name, (dense, sparse) in _WRITES.items():
        attributes[name] = functools.partial(_Value.combine, dense=dense, sparse=sparse)
    optimizer.update_step(gradient, values[0], rate)
    return values


def _update_in_place(
    form: _Form, decays: bool, gradient: Any, state: Sequence[Any], scalars: Sequence[Any]
) -> list[tf.Tensor]:
    handles = {i: part for i, part in enumerate(state) if part.dtype == tf.resource}
    values = list(state)
    for i, handle in handles.items():
        values[i] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=gradient.dtype)
        values[i].set_shape(gradient.shape)
    new = _next_state(form, decays, gradient, values, scalars)
    for i, handle in handles.items():
        tf.raw_ops.AssignVariableOp(resource=handle, value=new[i])
    return [value for i, value in enumerate(new) if i not in handles]


def _update_other_rows(
    form: _Form, decays: bool, no_rows: tf.Tensor, handles: Sequence[Any], scalars: Sequence[Any]
) -> None:
    values = [tf.raw_ops.ReadVariableOp(resource=each, dtype=no_rows.dtype) for each in handles]
    for value in values:
        value.set_shape(no_rows.shape)
    new = _next_state(form, decays, tf.zeros_like(values[0]), values, scalars)
    for handle, value in zip(handles, new, strict=True):
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)


@functools.lru_cache(maxsize=64)
def _moves_other_rows(form: _Form, scalar_specs: Sequence[tf.TensorSpec]) -> bool:
    """Traces the rule with a sparse gradient, and returns whether it writes any variable whole."""
    found: list[bool] = []

    def trial(*scalars: tf.Tensor) -> None:
        gradient = tf.IndexedSlices(tf.ones([1, 1]), tf.constant([0]), tf.constant([2, 1]))
        state = [tf.ones([2, 1]) for _ in range(1 + len(form.slots))]
        found.extend(v.is_written_whole for v in _stepped(form, False, gradient, state, scalars))

    with tf.init_scope():
        tf.function(trial, autograph=False).get_concrete_function(*scalar_specs)
    return any(found)
