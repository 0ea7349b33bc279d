"""Has Keras initialize, save and load a sharded weight piece by piece."""

import dataclasses
import math
import os
import weakref
from collections.abc import Iterator
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf
from keras.src.saving import saving_lib

from strategies.collectives.communicator import Communicator
from strategies.keras_support.scope import communicator_of
from strategies.runtime.patching import Patch, Wrapper, override, setting
from strategies.variables.sharded_creation import Initializer
from strategies.variables.sharded_weight import ShardedWeight
from tfdist_values import _tf

_CONSTANT = ("Constant", "Ones", "Zeros")
# Each makes one stateless draw of the whole shape, and then treats each element by itself.
_DRAWN = (
    *("GlorotNormal", "GlorotUniform", "HeNormal", "HeUniform", "LecunNormal", "LecunUniform"),
    *("RandomNormal", "RandomUniform", "TruncatedNormal", "VarianceScaling"),
)
# How far a truncated normal moves its counter for each element, which leaves room to retry.
_TRUNCATED_STRIDE = 64
_DRAWS = [
    f"stateless_{kind}_v2" for kind in ("random_uniform", "random_normal", "truncated_normal")
]

_live: "weakref.WeakValueDictionary[int, ShardedWeight]" = weakref.WeakValueDictionary()


def initialize_with(original: Wrapper, self: keras.Variable, initializer: Any) -> None:
    """Wraps the creation of a Keras variable from an initializer."""
    strategy = tf.distribute.get_strategy()
    if communicator_of(strategy) is None or not strategy._shard_weights or None in self._shape:
        return original(self, initializer)
    self._initialize(_KerasInitializer(initializer, tuple(self._shape), self._dtype))


def attach(variable: keras.Variable) -> None:
    """Sets the hook of a Keras variable, if it is sharded."""
    if isinstance(variable._value, ShardedWeight):
        _live[id(variable._value)] = variable._value
        override(variable, "assign", _assign)


class _KerasInitializer(Initializer):
    """Computes slices of what a built-in initializer returns, bit for bit."""

    def __init__(self, initializer: Any, shape: tuple[int, ...], dtype: str) -> None:
        self._initializer, self.shape, self.dtype = initializer, shape, tf.as_dtype(dtype)
        self._seed: int | None = None

    def __call__(self) -> tf.Tensor:
        return self._initializer(self.shape, dtype=self.dtype.name)

    def pieces(self, communicator: Communicator) -> Any:
        initializer = self._initializer
        name = type(initializer).__name__
        if type(initializer) is not getattr(keras.initializers, name, None):
            return None
        if name in _CONSTANT and np.ndim(getattr(initializer, "value", 0)) == 0:
            return self
        if name not in _DRAWN or not isinstance(initializer.seed, int):
            return None
        self._seed = communicator.workers.gather_json("a sharded variable", initializer.seed)[0]
        return self

    def __getitem__(self, rows: slice) -> np.ndarray:
        shape = (rows.stop - rows.start, *self.shape[1:])
        with tf.device("CPU:0"):
            if self._seed is None:
                return self._initializer(shape, dtype=self.dtype.name)._numpy()
            with setting(self._initializer, seed=self._seed):
                return self._drawn(rows.start * math.prod(shape[1:]), shape)._numpy()

    def _drawn(self, offset: int, shape: tuple[int, ...]) -> tf.Tensor:
        """Calls the initializer, whose draw starts at element `offset` and has that shape."""
        in_block = 2 if self.dtype.size == 8 else 4
        blocks, skipped = divmod(offset, in_block)

        def draw(original: Wrapper, _: Any = None, **arguments: Any) -> tf.Tensor:
            stride = _TRUNCATED_STRIDE * in_block if "truncated" in original.__name__ else 1
            low, high = arguments["counter"].numpy().tolist()
            high, low = divmod((high << 64) + low + blocks * stride, 1 << 64)
            arguments["counter"] = tf.constant([low, high % (1 << 64)], tf.uint64)
            arguments["shape"] = [math.prod(shape) + skipped]
            return tf.reshape(original(**arguments)[skipped:], shape)

        undo = [Patch(_tf.gen_stateless_random_ops_v2, name, draw).apply() for name in _DRAWS]
        try:
            return self()
        finally:
            for each in undo:
                each()


class _Stored(np.lib.mixins.NDArrayOperatorsMixin):
    """An array in a weights file, which is only read when, and as far as, it is used."""

    def __init__(self, dataset: Any, read_all: Any) -> None:
        self._dataset, self._read_all, self.shape = dataset, read_all, dataset.shape

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self._read_all(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = [np.asarray(each) if isinstance(each, _Stored) else each for each in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, index: Any) -> np.ndarray:
        if not isinstance(index, slice) or index.step is not None:
            return np.asarray(self)[index]
        return _read_rows(self._dataset, index)

    def in_file(self) -> "_InFile":
        return _InFile(os.path.abspath(self._dataset.file.filename), self._dataset.name)


@dataclasses.dataclass
class _InFile:
    """Yields slices of an array in a weights file that Keras has closed."""

    path: str
    name: str

    def __getitem__(self, rows: slice) -> np.ndarray:
        with h5py.File(self.path, "r") as file:
            return _read_rows(file[self.name], rows)


def _read_rows(dataset: Any, rows: slice) -> np.ndarray:
    is_bfloat16 = dataset.attrs.get("dtype") == "bfloat16"
    return dataset[rows].view(tf.bfloat16.as_numpy_dtype) if is_bfloat16 else dataset[rows]


tf.register_tensor_conversion_function(
    _Stored, lambda value, dtype=None, **_: tf.convert_to_tensor(np.asarray(value), dtype)
)


def _assign(original: Wrapper, self: keras.Variable, value: Any) -> Any:
    """Keras would first make a tensor of the whole value."""
    weight = self._value
    is_array = isinstance(value, (_Stored, np.ndarray)) and tuple(value.shape) == tuple(self.shape)
    is_outside = not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context()
    if not (
        is_array and is_outside and tf.executing_eagerly() and isinstance(weight, ShardedWeight)
    ):
        return original(self, value)
    weight.assign_pieces(value, file=value.in_file() if isinstance(value, _Stored) else None)
    return value


def read_entry(original: Wrapper, self: Any, key: str) -> Any:
    """Wraps a weights file's `store[key]`, and puts off reading what may be a sharded weight's."""
    group = self._h5_entry_group
    if not _live or key not in group:
        return original(self, key)
    checked = getattr(saving_lib, "safe_get_h5_dataset", lambda group, key: group[key])
    dataset = checked(group, key)
    if not any(weight.shape == dataset.shape for weight in list(_live.values())):
        return original(self, key)
    return _Stored(dataset, lambda: original(self, key))


def write_entry(original: Wrapper, self: Any, key: str, value: Any) -> None:
    """Wraps a weights file's `store[key] = value`."""
    weight = getattr(value, "_value", value)
    if not isinstance(weight, ShardedWeight):
        return original(self, key, value)
    # An entry with no rows has Keras make the group, and note the dtype as it would.
    original(self, key, np.empty((0, *weight.shape[1:]), weight.dtype.as_numpy_dtype))
    empty = self._h5_entry_group.pop(key)
    dataset = self._h5_entry_group.create_dataset(key, tuple(weight.shape), empty.dtype)
    dataset.attrs.update(empty.attrs)
    for start, stop in weight.pieces():
        dataset[start:stop] = weight.reader.read(weight, start, stop).view(empty.dtype)


def save_optimizer(original: Wrapper, self: keras.Optimizer, store: Any) -> None:
    """Wraps `save_own_variables`, which would read each variable before the store sees it."""
    if not any(isinstance(variable._value, ShardedWeight) for variable in self.variables):
        return original(self, store)
    for index, variable in enumerate(self.variables):
        store[str(index)] = variable


def fits_in_memory(original: Wrapper, model: keras.Model) -> bool:
    """Wraps the choice between holding a `.keras` file's weights in memory and on disk."""
    return next(sharded_in(model), None) is None and original(model)


def sharded_in(model: keras.Model) -> Iterator[ShardedWeight]:
    """Yields the sharded weights of a model, and of the optimizer that it was compiled with."""
    variables = [*model.variables, *getattr(getattr(model, "optimizer", None), "variables", ())]
    return (v._value for v in variables if isinstance(v._value, ShardedWeight))
