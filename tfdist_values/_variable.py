"""`DistributedVariable`: one resource variable that picks its handle by context."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NoReturn

import tensorflow as tf

from tfdist_values import _context, _devices, _name_based, _tf
from tfdist_values._variable_types import ArgumentType, VariableSpecBase

_variables = _tf.resource_variable_ops
_VALUE_KEY = _tf.trackable.VARIABLE_VALUE_KEY


@_tf.type_spec_registry.register("tfdist_values.DistributedVariableSpec")
class DistributedVariableSpec(VariableSpecBase):
    """The type of a `DistributedVariable`.

    In an `input_signature` it stands for the one variable that it was taken from.

    Examples:
        >>> variable = DistributedVariable([tf.Variable(1.0), tf.Variable(1.0)])
        >>> spec = tf.type_spec_from_value(variable)
        >>> type(spec).__name__, spec.num_components
        ('DistributedVariableSpec', 2)
    """

    @property
    def value_type(self) -> type["DistributedVariable"]:
        return DistributedVariable


class DistributedVariable(
    _tf.resource_variable_ops.ResourceVariable, tf.distribute.DistributedValues
):
    """Several variables, one for each replica, used as one. It never synchronises them.

    Every operation acts on the replicated handle inside a TPU computation, else on the component
    of the replica or update in progress, else on that of the current device, else on the first.
    A checkpoint holds the first component, and restoring one sets them all.

    Args:
      variables: The components: plain variables of one shape and dtype.
      enable_packed_handle: Feed TPU computations one packed handle, not one for each component.

    Examples:
        >>> variable = DistributedVariable([tf.Variable(1), tf.Variable(2)])
        >>> _ = variable.assign_add(10)
        >>> [int(component) for component in variable.values]
        [11, 2]
    """

    # Deriving from ResourceVariable, and not from its base, is what makes tf.nest, tf.function and
    # control flow keep this composite tensor whole instead of taking it apart into handles.

    is_distributed_variable = True
    _spec_class: ClassVar[type[VariableSpecBase]] = DistributedVariableSpec

    def __init__(
        self, variables: Iterable[tf.Variable], *, enable_packed_handle: bool = False
    ) -> None:
        _name_based.install()
        # Lets a strategy put off setting the initial values until something needs them.
        self._before_eager_use: Callable[[], None] | None = None
        self._values = _checked_components(variables)
        first = self._values[0]
        _variables.BaseResourceVariable.__init__(
            self,
            trainable=first.trainable,
            shape=first.shape,
            dtype=first.dtype,
            constraint=first.constraint,
            synchronization=first.synchronization,
            aggregation=first.aggregation,
            unique_id=first._unique_id,
            handle_name=first.name.rpartition(":")[0] or first.name,
            in_graph_mode=first._in_graph_mode,
            validate_shape=first._validate_shape,
        )
        self._identity = object()
        self._devices = tuple(component.device for component in self._values)
        self._enable_packed_handle = enable_packed_handle
        for component in self._values:
            component._component_of = weakref.ref(self)

    def _options(self) -> dict[str, Any]:
        """The constructor's keyword arguments for a variable like this one."""
        return {"enable_packed_handle": self._enable_packed_handle}

    # Choosing a component.

    def _prepare(self) -> None:
        if self._before_eager_use is not None and tf.executing_eagerly():
            self._before_eager_use()

    def _own_replica(self) -> int | None:
        """The replica or update in progress, unless it belongs to some other strategy."""
        replica = _context.current_replica()
        if replica is None or replica >= len(self._values):
            return None
        owner = self._distribute_strategy
        if owner is None or tf.distribute.get_strategy() is owner:
            return replica
        return None if tf.distribute.has_strategy() else replica

    def _current_index(self) -> int:
        if _context.saving_one_copy():
            return 0
        replica = self._own_replica()
        return _devices.index_of_current_device(self._devices) if replica is None else replica

    def _get_on_device_or_primary(self) -> tf.Variable:
        """The optimizers of `tf.compat.v1.train` ask a slot for its component by this name."""
        return self.values[self._current_index()]

    @property
    def values(self) -> tuple[tf.Variable, ...]:
        """The components, in the order of this worker's replicas."""
        self._prepare()
        return self._values

    @property
    def devices(self) -> tuple[str, ...]:
        """Each component's device."""
        return self._devices

    @property
    def handle(self) -> tf.Tensor:
        self._prepare()
        tpu = _context.enclosing_tpu_context()
        if tpu is None or _context.saving_one_copy():
            return self._values[self._current_index()].handle
        packed = self._packed_handle
        return tpu.get_replicated_var_handle(
            self._shared_name,
            self._identity,
            self._values if packed is None else [packed],
            is_mirrored=self.synchronization != tf.VariableSynchronization.ON_READ,
            is_packed=packed is not None,
        )

    # Eager ops read this attribute from C++, without calling any method of the variable.
    @property
    def _handle(self) -> tf.Tensor | None:
        is_wrapper = "_values" not in vars(self)  # As Keras 2 derives, to cast what is read.
        return self.handle if self._reads_one_component() and not is_wrapper else None

    @_handle.setter
    def _handle(self, unused: None) -> None:
        """Ignores the base class's constructor, which expects a single handle."""

    def _reads_one_component(self) -> bool:
        return True

    @functools.cached_property
    def _packed_handle(self) -> tf.Tensor | None:
        handles = [component.handle for component in self._values]
        if not self._enable_packed_handle or tf.is_symbolic_tensor(handles[0]):
            return None
        with tf.init_scope(), _tf.record.stop_recording():
            return _tf.ops.pack_eager_tensors(handles)

    # The parts of tf.Variable that do not go through the handle, or must not wait for the value.

    @property
    def device(self) -> str:
        return self._devices[self._current_index()]

    @property
    def graph(self) -> tf.Graph:
        return self._values[0].graph

    @property
    def op(self) -> tf.Operation:
        return self._values[self._current_index()].op

    @property
    def initial_value(self) -> tf.Tensor:
        return self._values[0].initial_value

    @property
    def initializer(self) -> tf.Operation | None:
        initializers = [component.initializer for component in self._values]
        return None if initializers[0] is None else tf.group(initializers)

    def _as_graph_element(self) -> tf.Tensor | None:
        return self._values[self._current_index()]._as_graph_element()

    def to_proto(self, export_scope: str | None = None) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} has no VariableDef, which describes a single handle. Save "
            "it with tf.train.Checkpoint or tf.saved_model.save."
        )

    def __repr__(self) -> str:
        # Never exchanges anything: a debugger or a log line may call this on one worker alone.
        head = f"<{type(self).__name__} {self.name!r} shape={self.shape} dtype={self.dtype.name}"
        if self._before_eager_use is not None or not tf.executing_eagerly():
            return f"{head} devices={self._devices}>"
        rows = "".join(f"\n  {index}: {each!r}" for index, each in enumerate(self._values))
        return f"{head}{rows}>"

    # Tracing.

    @property
    def _type_spec(self) -> VariableSpecBase:
        return self._spec_class.from_value(self)

    def __tf_tracing_type__(self, context: Any) -> ArgumentType:
        place = (self._current_index(), self._own_replica())
        return ArgumentType(self, context.alias_global_id(self.handle._id), place)

    def _convert_variables_to_tensors(self) -> tf.Tensor:
        return self.value()

    # Copying.

    def _component_options(self) -> dict[str, Any]:
        return {
            "name": self._shared_name,
            "shape": self.shape,
            "dtype": self.dtype,
            "trainable": self.trainable,
            "constraint": self.constraint,
            "synchronization": self.synchronization,
            "aggregation": self.aggregation,
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedVariable":
        if not tf.executing_eagerly():
            raise NotImplementedError("Copy a variable outside tf.function: it needs the value.")
        options = self._component_options(), self._options()
        return _build(type(self), self._devices, self.values, *options)

    def _portable_state(self) -> tuple[Sequence[Any], dict[str, Any]]:
        """The components' values and the options that mean the same in another process."""
        return self.values, self._options()

    def __reduce__(self) -> tuple[Any, ...]:
        values, options = self._portable_state()
        devices = [_devices.without_host(device) for device in self._devices]
        arrays = [value.numpy() for value in values]
        return _build, (type(self), devices, arrays, self._component_options(), options)

    # Checkpoints and SavedModel. What is written is what a plain variable would write.

    def _value_to_save(self) -> tf.Tensor | None:
        return self._values[0]._serialize_to_tensors()[_VALUE_KEY].tensor

    def _component_values(self, value: tf.Tensor) -> Sequence[tf.Tensor]:
        """What each component must hold for the variable as a whole to have `value`."""
        return [value] * len(self._values)

    def _serialize_to_tensors(self) -> dict[str, Any]:
        self._prepare()
        # Lazy, because restoring calls this too, only to learn the keys.
        read = _tf.tensor_callable.Callable(self._value_to_save, self.dtype, self._devices[0])
        return {_VALUE_KEY: read}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> tf.Operation | None:
        values = self._component_values(restored_tensors[_VALUE_KEY])
        writes = [
            component._restore_from_tensors({_VALUE_KEY: value})
            for component, value in zip(self.values, values, strict=True)
        ]
        return None if tf.executing_eagerly() else tf.group(writes)

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        self._prepare()
        host = _tf.device_util.get_host_for_device(self._devices[0])
        with tf.device(host):
            if self not in object_map:
                object_map[self] = _variables.UninitializedVariable(**self._component_options())
            object_map[self].assign(self._value_to_save())

    def _export_to_saved_model_graph(
        self, object_map: Any, tensor_map: Any, options: tf.saved_model.SaveOptions, **kwargs: Any
    ) -> list[tf.Tensor]:
        first, *others = self._values
        arguments = {"object_map": object_map, "tensor_map": tensor_map, "options": options}
        handles = first._export_to_saved_model_graph(**arguments, **kwargs)
        object_map[self] = object_map[first]
        for component in others:
            if _context.saving_every_copy():
                handles += component._export_to_saved_model_graph(**arguments, **kwargs)
            elif self._exports_all_handles():
                tensor_map[component.handle] = tensor_map[first.handle]
                handles.append(component.handle)
        return handles

    def _exports_all_handles(self) -> bool:
        """Whether a saved function may use the one saved variable in place of every component.

        By default not: one that updates every component would update it several times.
        """
        return False

    def _write_object_proto(self, proto: Any, options: tf.saved_model.SaveOptions) -> None:
        super()._write_object_proto(proto, options)
        for component in self._values if _context.saving_every_copy() else ():
            proto.variable.experimental_distributed_variable_components.add(
                name=component.name.partition(":")[0], device=component.device
            )

    def __tf_experimental_restore_capture__(
        self, concrete_function: Any, internal_capture: tf.Tensor
    ) -> Callable[[], tf.Tensor]:
        first = self._values[0].handle
        concrete_function.graph.replace_capture(first, internal_capture)
        _tf.handle_data_util.copy_handle_data(first, internal_capture)
        # A callable capture is evaluated on each call, and so in the caller's replica.
        return lambda: self.handle


def _checked_components(variables: Iterable[tf.Variable]) -> tuple[tf.Variable, ...]:
    components = tuple(variables)
    if not components:
        raise ValueError("A distributed variable needs one variable for each replica, got none.")
    first = components[0]
    for index, each in enumerate(components):
        plain = isinstance(each, _variables.BaseResourceVariable)
        if not plain or isinstance(each, DistributedVariable):
            raise TypeError(
                f"Component {index} must be a plain tf.Variable, got {type(each).__name__}. "
                "Create the components outside any strategy's scope."
            )
        if each.dtype != first.dtype or not each.shape.is_compatible_with(first.shape):
            raise ValueError(
                f"Components must agree in dtype and shape, but component 0 is {first.dtype.name} "
                f"{first.shape} and component {index} is {each.dtype.name} {each.shape}."
            )
    if len({id(each) for each in components}) < len(components):
        raise ValueError("One variable is given twice. Each replica needs a component of its own.")
    return components


def _build(
    kind: type[DistributedVariable],
    devices: Sequence[str],
    values: Sequence[Any],
    component_options: dict[str, Any],
    options: dict[str, Any],
) -> DistributedVariable:
    components = []
    for device, value in zip(devices, values, strict=True):
        # Not tf.Variable, which an enclosing strategy scope would distribute once more.
        with tf.device(device):
            components.append(_variables.ResourceVariable(value, **component_options))
    return kind(components, **options)
