"""What a traced write returns when it has gone through a variable's policy."""

from typing import Any

import tensorflow as tf

from tfdist_values import _tf
from tfdist_values._writes import Write, WriteMethods


class WriteResult(WriteMethods, _tf.resource_variable_ops.BaseResourceVariable):
    """The variable as it is after `op`, which tf.control_dependencies and tf.group can wait for.

    It hands every use to the variable. That keeps the policy for a chained write, and keeps this
    short-lived object off the lists of variables that graphs and gradient tapes hold.
    """

    def __init__(self, variable: Any, op: tf.Operation) -> None:
        super().__init__(
            trainable=variable.trainable,
            shape=variable.shape,
            dtype=variable.dtype,
            handle=variable.handle,
            unique_id=variable._unique_id,
            handle_name=variable._shared_name,
            in_graph_mode=variable._in_graph_mode,
        )
        self._variable = variable
        self._identity = variable._identity
        self._op = op

    @property
    def op(self) -> tf.Operation:
        return self._op

    def _write(self, write: Write) -> Any:
        with tf.control_dependencies([self._op]):
            return self._variable._write(write)

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        with tf.control_dependencies([self._op]):
            return self._variable._read_variable_op(no_copy)

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        with tf.control_dependencies([self._op]):
            return self._variable.sparse_read(indices, name)

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        with tf.control_dependencies([self._op]):
            return self._variable.gather_nd(indices, name)

    def count_up_to(self, limit: int) -> tf.Tensor:
        with tf.control_dependencies([self._op]):
            return self._variable.count_up_to(limit)

    def __tf_tracing_type__(self, context: Any) -> Any:
        return self._variable.__tf_tracing_type__(context)
