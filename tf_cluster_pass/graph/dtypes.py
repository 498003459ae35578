"""Names for TensorFlow's DataType numbers."""

from __future__ import annotations

from typing import SupportsInt

import tensorflow as tf


def dtype_name(dtype: SupportsInt) -> str:
    """The name that Python users know, such as float32."""
    try:
        return str(tf.as_dtype(int(dtype)).name)
    except TypeError:
        return f"type number {int(dtype)}"
