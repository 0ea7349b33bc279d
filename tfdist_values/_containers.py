"""`PerReplica` and `Mirrored`: immutable tuples of one value for each replica."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tfdist_values import _context, _devices, _tf


def _device_of(component: Any) -> str | None:
    for leaf in tf.nest.flatten(component):
        if isinstance(leaf, tf.RaggedTensor):
            leaf = leaf.flat_values
        elif isinstance(leaf, tf.SparseTensor):
            leaf = leaf.values
        # NumPy arrays have a `device` too, but it is not one of TensorFlow's.
        if tf.is_tensor(leaf) and getattr(leaf, "device", None):
            return leaf.device
    return None


def _spec_of(leaf: Any) -> tf.TypeSpec:
    # Handles and variants carry extra shape data, which only the general route keeps.
    if isinstance(leaf, tf.Tensor) and leaf.dtype not in (tf.resource, tf.variant):
        return tf.TensorSpec(leaf.shape, leaf.dtype)
    try:
        return tf.type_spec_from_value(leaf)
    except TypeError as error:
        raise TypeError(
            f"A distributed value holds a {type(leaf).__name__}, which has no tf.TypeSpec, so it "
            "cannot enter or leave a tf.function or graph control flow. Let the function close "
            "over it, and pass it to strategy.run from there."
        ) from error


def _read_if_variable(leaf: Any) -> Any:
    if isinstance(leaf, tf.Variable):
        return tf.convert_to_tensor(leaf)
    if isinstance(leaf, _tf.composite_tensor.CompositeTensor):
        return leaf._convert_variables_to_tensors()
    return leaf


class _ContainerSpec(tf.TypeSpec):
    """Holds one spec, or one nest of specs, for each component."""

    __slots__ = ("_value_specs",)

    def __init__(self, *value_specs: Any) -> None:
        self._value_specs = value_specs

    def _serialize(self) -> tuple[Any, ...]:
        return self._value_specs

    @property
    def _component_specs(self) -> tuple[Any, ...]:
        return self._value_specs

    def _to_components(self, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, self.value_type):
            raise TypeError(f"Expected a {self.value_type.__name__}, got {type(value).__name__}.")
        return value._values

    def _from_components(self, components: Iterable[Any]) -> Any:
        return self.value_type(components)

    def _to_tensor_list(self, value: Any) -> list[Any]:
        # The spec of None stands for no tensor at all.
        return [leaf for leaf in super()._to_tensor_list(value) if leaf is not None]


class _Container(tf.distribute.DistributedValues, _tf.composite_tensor.CompositeTensor):
    _spec_class: ClassVar[type[_ContainerSpec]]

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = tuple(values)
        if not self._values:
            raise ValueError(f"{type(self).__name__} needs one value for each replica, got none.")

    @property
    def values(self) -> tuple[Any, ...]:
        """The components, in the order of this worker's replicas."""
        return self._values

    @property
    def devices(self) -> tuple[str | None, ...]:
        """Each component's device, or None for one that is not placed on any."""
        return tuple(_device_of(value) for value in self._values)

    def get(self, device: str | tf.DeviceSpec | tf.config.LogicalDevice) -> Any:
        """Returns the component on `device`, whose name may be partial, such as "CPU:1".

        Raises:
          ValueError: If there is none.
        """
        if isinstance(device, tf.DeviceSpec):
            device = device.to_string()
        name = getattr(device, "name", device)
        index = _devices.index_of_device(self.devices, name)
        if index is None:
            raise ValueError(
                f"This {type(self).__name__} has no component on {name!r}. Name one of "
                f"{self.devices}, or index `.values`."
            )
        return self._values[index]

    @property
    def _type_spec(self) -> _ContainerSpec:
        return self._spec_class(*tf.nest.map_structure(_spec_of, self._values))

    def _shape_invariant_to_type_spec(self, shape: tf.TensorShape) -> _ContainerSpec:
        def relax(leaf: Any) -> tf.TypeSpec:
            if isinstance(leaf, _tf.composite_tensor.CompositeTensor):
                return leaf._shape_invariant_to_type_spec(shape)
            return tf.TensorSpec(shape, _spec_of(leaf).dtype)

        return self._spec_class(*tf.nest.map_structure(relax, self._values))

    def _convert_variables_to_tensors(self) -> "_Container":
        return type(self)(tf.nest.map_structure(_read_if_variable, self._values))

    def __repr__(self) -> str:
        rows = "".join(f"  {index}: {value!r},\n" for index, value in enumerate(self._values))
        return f"{type(self).__name__}({{\n{rows}}})"


@_tf.type_spec_registry.register("tfdist_values.PerReplicaSpec")
class PerReplicaSpec(_ContainerSpec):
    """The type of a `PerReplica`: `PerReplicaSpec(spec_of_replica_0, spec_of_replica_1, ...)`.

    Examples:
        >>> any_length = PerReplicaSpec(tf.TensorSpec([None]), tf.TensorSpec([None]))
        >>> any_length.is_compatible_with(PerReplica([tf.ones([2]), tf.ones([3])]))
        True
    """

    __slots__ = ()

    @property
    def value_type(self) -> type["PerReplica"]:
        return PerReplica


@_tf.type_spec_registry.register("tfdist_values.MirroredSpec")
class MirroredSpec(_ContainerSpec):
    """The type of a `Mirrored`: `MirroredSpec(spec_of_copy_0, spec_of_copy_1, ...)`.

    Examples:
        >>> scalars = MirroredSpec(tf.TensorSpec([]), tf.TensorSpec([]))
        >>> scalars.is_compatible_with(Mirrored([tf.ones([]), tf.ones([])]))
        True
    """

    __slots__ = ()

    @property
    def value_type(self) -> type["Mirrored"]:
        return Mirrored


class PerReplica(_Container):
    """A different value on each replica of this worker.

    Inside `strategy.run` it converts to that replica's part. Anywhere else it is not a tensor.

    Args:
      values: One for each local replica: tensors of any kind and shape, nests or plain objects.
        One that holds plain objects cannot enter or leave a `tf.function`.

    Examples:
        >>> rows = PerReplica([tf.ones([2]), tf.ones([3])])
        >>> [len(part) for part in rows.values]
        [2, 3]
    """

    _spec_class = PerReplicaSpec

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        replica, strategy = _context.current_replica(), tf.distribute.get_strategy()
        # A step that sees the whole batch counts as one replica, and has no part of its own.
        if replica is not None and (
            len(strategy.extended.worker_devices) == len(self._values)
            and len(self._values) <= strategy.num_replicas_in_sync
        ):
            return tf.convert_to_tensor(self._values[replica], dtype=dtype, name=name)
        raise ValueError(
            "A PerReplica holds a different value for each replica, so it is one tensor only in "
            "a replica of its strategy. Combine it with strategy.reduce or strategy.gather, use "
            "it inside strategy.run, or take the parts from `.values`."
        )


class Mirrored(_Container):
    """Equal copies of one value on several devices, which act as one tensor.

    Operators, indexing, attributes and conversion go to the copy of the replica in progress, else
    to that on the current device, else to the first.

    Args:
      values: The copies. Nothing checks that they are equal.

    Examples:
        >>> total = Mirrored([tf.constant([1, 2]), tf.constant([1, 2])])
        >>> (total * 2).numpy().tolist(), int(total[1]), total.shape.as_list()
        ([2, 4], 2, [2])
    """

    _spec_class = MirroredSpec
    # Makes `array + mirrored` call our operator instead of NumPy's.
    __array_priority__ = 100

    def _nearest(self) -> Any:
        replica = _context.current_replica()
        if replica is not None and replica < len(self._values):
            return self._values[replica]
        return self._values[_devices.index_of_current_device(map(_device_of, self._values))]

    @property
    def dtype(self) -> tf.DType:
        return self._values[0].dtype

    @property
    def shape(self) -> tf.TensorShape:
        return self._values[0].shape

    def numpy(self) -> Any:
        """The value as a NumPy array or scalar."""
        return self.__tf_tensor__().numpy()

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self._nearest(), dtype=dtype, name=name)

    def __getattr__(self, name: str) -> Any:
        # TensorFlow tells kinds of objects apart by their private attributes.
        if name.startswith("_"):
            raise AttributeError(f"'Mirrored' object has no attribute {name!r}")
        return getattr(self._nearest(), name)

    def __format__(self, specification: str) -> str:
        return format(self._nearest(), specification) if specification else str(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype)


def _on_nearest(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        plain = [each._nearest() if isinstance(each, Mirrored) else each for each in operands]
        return function(*(reversed(plain) if reflected else plain))

    return method


def _define_operators() -> None:
    arithmetic = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
    for name in [*arithmetic, "and", "or", "xor"]:
        function = getattr(operator, f"__{name}__")
        setattr(Mirrored, f"__{name}__", _on_nearest(function))
        setattr(Mirrored, f"__r{name}__", _on_nearest(function, reflected=True))
    # Set on the finished class, `__eq__` leaves it hashable by identity.
    for name in ["eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "getitem", "index"]:
        setattr(Mirrored, f"__{name}__", _on_nearest(getattr(operator, name)))
    for builtin in (bool, int, float, complex, len, iter):
        setattr(Mirrored, f"__{builtin.__name__}__", _on_nearest(builtin))


_define_operators()
