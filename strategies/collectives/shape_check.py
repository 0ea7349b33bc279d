"""One comparison of shapes for many launches of device collectives."""

import tensorflow as tf


class SharedCheck:
    """The comparison that a replica's next launches may join, if all replicas trace them alike.

    It is of constants, so it runs on the host while the GPUs still compute.

    Attributes:
        passed: What a launch must wait for. Empty until the comparison has been traced.
    """

    def __init__(self) -> None:
        self.passed: list[tf.Tensor] = []
        self._text = ""
        self._constant: tf.Tensor | None = None

    def add(self, text: str) -> tf.Tensor:
        """Has the replicas compare `text` too. Returns the constant that holds all of it."""
        if self._constant is None:
            self._text, self._constant = text, tf.constant(text)
        else:
            self._text += f"; then {text}"
            value = tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(self._text))
            self._constant.op._set_attr("value", value)
        return self._constant
