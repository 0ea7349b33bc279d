"""Creates a variable's component on each device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from strategies.collectives.communicator import Communicator
from strategies.variables.group import VariableGroup
from strategies.variables.initial_values import initial_values_of
from tfdist_values import MirroredVariable, SyncOnReadVariable, _tf


class VariableFactory:
    def __init__(self, communicator: Communicator) -> None:
        self._devices = communicator.devices
        self.group = VariableGroup(communicator)
        self._initial_values = initial_values_of(communicator.workers)

    def create(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        if _tf.save_context.in_save_context():
            return next_creator(**kwargs)  # Export makes variables for the graph that it writes.
        kwargs.pop("colocate_with", None)  # Every variable is on every device.
        kwargs.pop("caching_device", None)
        synchronization = getattr(kwargs.get("synchronization"), "name", "AUTO")
        if synchronization == "NONE":
            raise ValueError(
                f"Variable {kwargs.get('name')!r} has synchronization NONE, which a strategy "
                "cannot keep. Use ON_WRITE for weights, or ON_READ for a value on each replica."
            )
        kind = SyncOnReadVariable if synchronization == "ON_READ" else MirroredVariable
        aggregation = kwargs.get("aggregation") or tf.VariableAggregation.NONE
        summed = kind is SyncOnReadVariable and aggregation.name == "SUM"
        components: list[tf.Variable] = []
        with tf.init_scope():
            with tf.device(self._devices[0]):
                value = _evaluated(kwargs["initial_value"], kwargs.get("dtype"), kwargs.get("name"))
            for index, device in enumerate(self._devices):
                with tf.device(device):
                    share = value
                    if value is not None and summed and self.group.first_replica + index > 0:
                        share = tf.zeros_like(value)
                    if components:
                        name = components[0].name.removesuffix(":0")
                        kwargs["name"] = f"{name}/replica_{index}/"
                    components.append(next_creator(**{**kwargs, "initial_value": share}))
                    components[-1].handle._tfdist_component = True
            variable = kind(
                components,
                aggregation=aggregation,
                group=self.group,
                strategy=kwargs["distribute_strategy"],
            )
            # Without a value it is being loaded, and each worker restores it from the file.
            can_travel = value is not None and value.dtype.is_numpy_compatible
            if self._initial_values and can_travel and kind is MirroredVariable:
                self._initial_values.add(variable, value)
        return variable

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        yield
        if self._initial_values is not None and tf.executing_eagerly():
            self._initial_values.flush()


def _evaluated(initial_value: Any, dtype: Any, name: str | None) -> tf.Tensor | None:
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
