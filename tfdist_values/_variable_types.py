"""The specs of distributed variables, and how `tf.function` traces one as an argument."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tfdist_values import _tf


class ArgumentType(_tf.resource_variable_ops.VariableSpec):
    """The tracing type of one particular distributed variable in one particular replica.

    TensorFlow reuses a trace for variables of one shape and feeds it a single handle. A trace
    of ours captures the other handles, so reusing it would update another variable's components.
    """

    def __init__(self, variable: Any, alias_id: int | None, place: Hashable = None) -> None:
        super().__init__(variable.shape, variable.dtype, variable.trainable, alias_id)
        self._variable = weakref.ref(variable)
        self._key = (variable._identity, alias_id, place)

    def is_subtype_of(self, other: Any) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Sequence[Any]) -> "ArgumentType | None":
        return self if all(self == other for other in others) else None

    def placeholder_value(self, placeholder_context: Any) -> Any:
        variable = self._variable()
        if variable is None or placeholder_context.unnest_only:
            return super().placeholder_value(placeholder_context)
        # TensorFlow turns this capture into the function's explicit input.
        placeholder_context.context_graph.capture(variable.handle)
        return variable

    def to_tensors(self, value: Any) -> list[tf.Tensor]:
        if getattr(value, "_identity", None) is not self._key[0]:
            raise ValueError(
                "This function was traced for another distributed variable. Call the tf.function "
                "itself, with no input_signature, so that each variable gets a trace of its own."
            )
        return super().to_tensors(self._variable())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ArgumentType) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class VariableSpecBase(tf.TypeSpec):
    """Describes a distributed variable, whose components are its resource handles."""

    def __init__(
        self,
        shape: tf.TensorShape | Sequence[int | None] | None,
        dtype: tf.DType | str,
        num_components: int,
        trainable: bool = True,
        aggregation: tf.VariableAggregation | int = tf.VariableAggregation.NONE,
    ) -> None:
        self.shape = tf.TensorShape(shape)
        self.dtype = tf.as_dtype(dtype)
        self.num_components = num_components
        self.trainable = trainable
        self.aggregation = tf.VariableAggregation(getattr(aggregation, "value", aggregation))
        self._origin: Callable[[], Any] = lambda: None
        self._options: dict[str, Any] = {}

    @classmethod
    def from_value(cls, variable: Any) -> "VariableSpecBase":
        """The spec of `variable`, which remembers its strategy and its other options."""
        count = len(variable._values)
        spec = cls(variable.shape, variable.dtype, count, variable.trainable, variable.aggregation)
        spec._origin = weakref.ref(variable)
        spec._options = variable._options()
        return spec

    def _serialize(self) -> tuple[Any, ...]:
        return self.shape, self.dtype, self.num_components, self.trainable, self.aggregation.value

    @property
    def _component_specs(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([], tf.resource)] * self.num_components

    def _to_components(self, value: Any) -> list[tf.Tensor]:
        return [component.handle for component in value.values]

    def _from_components(self, handles: Sequence[tf.Tensor]) -> Any:
        if len(handles) != self.num_components:
            raise ValueError(f"Expected {self.num_components} handles, got {len(handles)}.")
        origin = self._origin()
        if origin is not None and all(
            handle is component.handle
            for handle, component in zip(handles, origin._values, strict=True)
        ):
            return origin
        plain = _tf.resource_variable_ops.VariableSpec(self.shape, self.dtype, self.trainable)
        components = [plain._from_components([handle]) for handle in handles]
        return self.value_type(components, **self._constructor_options())

    def _constructor_options(self) -> dict[str, Any]:
        return self._options

    # In an `input_signature`, a spec stands for the one variable that it was taken from.

    def _argument_type(self) -> ArgumentType:
        origin = self._origin()
        if origin is None:
            raise TypeError(
                "A function is traced for one particular distributed variable, and this spec "
                "names none. Use tf.type_spec_from_value(variable), or drop the input_signature."
            )
        return ArgumentType(origin, alias_id=id(origin._identity))

    def placeholder_value(self, placeholder_context: Any) -> Any:
        if placeholder_context.unnest_only:
            return self
        return self._argument_type().placeholder_value(placeholder_context)

    def to_tensors(self, value: Any) -> list[tf.Tensor]:
        return self._argument_type().to_tensors(value)

    def flatten(self) -> list[tf.TensorSpec]:
        return self._argument_type().flatten()

    def cast(self, value: Any, casting_context: Any) -> Any:
        return value
