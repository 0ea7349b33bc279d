"""Creates a variable's component on each device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.variables.group import VariableGroup
from strategies.variables.initial_values import initial_values_of
from strategies.variables.sharded_creation import Initializer, WeightSharder
from tfdist_values import MirroredVariable, SyncOnReadVariable, _tf


def create_variable(
    next_creator: Callable[..., tf.Variable],
    devices: Sequence[str],
    arguments: dict[str, Any],
    group: VariableGroup | None = None,
    enable_packed_handle: bool = False,
) -> tuple[MirroredVariable | SyncOnReadVariable, tf.Tensor | None]:
    """Creates a distributed variable, with a component on each of `devices`.

    Args:
        next_creator: Creates one plain variable.
        devices: This worker's devices.
        arguments: What a variable creator in a strategy's scope is given.
        group: Reaches the other replicas. By default `devices` are all that there are.
        enable_packed_handle: Whether TPU computations get one packed handle.

    Returns:
        The variable and its initial value, which is None if it is being loaded from a file.
    """
    # Every variable is on every device.
    arguments = {k: v for k, v in arguments.items() if k not in ("colocate_with", "caching_device")}
    name = arguments.get("name")
    synchronization = getattr(arguments.get("synchronization"), "name", "AUTO")
    if synchronization == "NONE":
        raise ValueError(
            f"Variable {name!r} has synchronization NONE, which a strategy cannot keep. Use "
            "ON_WRITE for weights, or ON_READ for a value on each replica."
        )
    kind = SyncOnReadVariable if synchronization == "ON_READ" else MirroredVariable
    aggregation = arguments.get("aggregation") or tf.VariableAggregation.NONE
    summed = kind is SyncOnReadVariable and aggregation.name == "SUM"
    first_replica = 0 if group is None else group.first_replica
    components: list[tf.Variable] = []
    with tf.init_scope():
        with tf.device(devices[0]):  # Once, so that a random initializer gives equal copies.
            value = _evaluated(arguments["initial_value"], arguments.get("dtype"), name)
        for index, device in enumerate(devices):
            with tf.device(device):
                holds_zero = value is not None and summed and first_replica + index > 0
                arguments["initial_value"] = tf.zeros_like(value) if holds_zero else value
                if components:
                    arguments["name"] = f"{components[0].name.removesuffix(':0')}/replica_{index}/"
                components.append(next_creator(**arguments))
                components[-1].handle._tfdist_component = True
        variable = kind(
            components,
            aggregation=aggregation,
            group=group,
            strategy=arguments["distribute_strategy"],
            enable_packed_handle=enable_packed_handle,
        )
    return variable, value


class VariableFactory:
    """Creates the variables of a mirrored strategy, and gives them the chief's initial values."""

    def __init__(self, communicator: Communicator, shard_weights: bool = False) -> None:
        self._devices = communicator.devices
        self.group = VariableGroup(communicator)
        self._initial_values = initial_values_of(communicator.workers)
        self.sharder = WeightSharder(communicator) if shard_weights else None

    def create(self, next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        if _tf.save_context.in_save_context():
            return next_creator(**kwargs)  # Export makes variables for the graph that it writes.

        def create_mirrored(**changes: Any) -> Any:
            return create_variable(next_creator, self._devices, kwargs | changes, self.group)

        if self.sharder is not None:
            with tf.init_scope(), tf.device(self._devices[0]):
                if not isinstance(value := kwargs["initial_value"], Initializer):
                    value = _evaluated(value, kwargs.get("dtype"), kwargs.get("name"))
                if self.sharder.wants(value, kwargs):
                    return self.sharder.create(create_mirrored, value, kwargs)
            kwargs["initial_value"] = value
        variable, value = create_mirrored()
        # Without a value it is being loaded, and each worker restores it from the file.
        can_travel = value is not None and value.dtype.is_numpy_compatible
        if self._initial_values and can_travel and isinstance(variable, MirroredVariable):
            with tf.init_scope():
                self._initial_values.add(variable, value)
        return variable

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        yield
        if self._initial_values is not None and tf.executing_eagerly():
            self._initial_values.flush()


def _evaluated(initial_value: Any, dtype: tf.DType | None, name: str | None) -> tf.Tensor | None:
    if callable(initial_value):
        initial_value = initial_value()
    if isinstance(initial_value, _tf.trackable.CheckpointInitialValue):
        initial_value = initial_value.wrapped_value
    if initial_value is None:
        return None
    if any(map(tf.is_symbolic_tensor, tf.nest.flatten(initial_value))):
        initial_value = tf.nest.map_structure(lambda leaf: _lifted(leaf, name), initial_value)
    return tf.convert_to_tensor(initial_value, dtype)


def _lifted(tensor: Any, name: str | None) -> Any:
    """Computes now a tensor of the step being traced: the chief must send it before the step."""
    if not tf.is_symbolic_tensor(tensor):
        return tensor

    def compute() -> tf.Tensor:
        return _tf.lift_to_graph.lift_to_graph([tensor], tf.compat.v1.get_default_graph())[tensor]

    try:
        return tf.function(compute, autograph=False)()
    except _tf.lift_to_graph.UnliftableError as error:
        raise ValueError(
            f"The initial value of variable {name!r} depends on the step's arguments, which "
            "differ between replicas. Start it from a constant, and assign to it in the step."
        ) from error
