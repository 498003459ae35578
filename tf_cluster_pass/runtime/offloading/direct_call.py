"""A short way into a loaded signature.

On each call, TensorFlow's Python code looks at every captured variable several times. For a few
hundred of them that takes a millisecond, which is a fifth of what a small CNN takes on an engine.
A plain call, eager and with tensors of the declared types and shapes, needs none of it. Every
other call, and any under a gradient tape, goes the usual way.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_cluster_pass.rewriting.bind_handles import read_only_by_engines, with_handles
from tf_cluster_pass.tf_internals import FunctionDef, TensorProto, eager_context, tape

_EAGER_TENSOR = tf.__internal__.EagerTensor


def shorten_calls(loaded: Any) -> None:
    for signature in getattr(loaded, "signatures", {}).values():
        if _is_plain(signature):
            vars(signature)["_call_impl"] = _DirectCall(signature)


def _is_plain(signature: Any) -> bool:
    _, specs = signature.structured_input_signature or ((), None)
    outputs = signature.structured_outputs
    return (
        isinstance(specs, Mapping)
        and isinstance(outputs, Mapping)
        and list(signature._arg_keywords or ()) == sorted(specs)
        and all(type(spec) is tf.TensorSpec for spec in specs.values())
        and all(isinstance(output, tf.Tensor | tf.TensorSpec) for output in outputs.values())
        and len(outputs) == len(signature.outputs)
        and all(output.dtype not in (tf.resource, tf.variant) for output in outputs.values())
        and all(isinstance(held, _EAGER_TENSOR) for held in signature._captured_inputs)
    )


class _DirectCall:
    def __init__(self, signature: Any) -> None:
        self._usual = signature._call_impl
        self._name, self._captures = signature.name, list(signature._captured_inputs)
        self._bind_handles(signature.function_def)
        self._specs = dict(sorted(signature.structured_input_signature[1].items()))
        self._outputs = sorted(signature.structured_outputs)
        self._accepted: object = None  # the types and shapes of the last direct call

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = eager_context.context()
        inputs = [kwargs.get(name) for name in self._specs]
        is_plain = not args and len(kwargs) == len(inputs) and context.executing_eagerly()
        if not is_plain or tape.could_possibly_record() or not self._accepts(inputs):
            return self._usual(args, kwargs)
        outputs = context.call_function(self._name, inputs + self._captures, len(self._outputs))
        return dict(zip(self._outputs, outputs or (), strict=True))

    def _bind_handles(self, function: FunctionDef) -> None:
        captures = dict(
            enumerate(self._captures, len(function.signature.input_arg) - len(self._captures))
        )
        positions = captures.keys() & read_only_by_engines(
            function, eager_context.context().get_function_def
        )
        handles = {}
        for position in sorted(positions):
            handle = captures.pop(position)
            with tf.device(handle.device):
                value = TensorProto.FromString(tf.io.serialize_tensor(handle).numpy())
            handles[position] = value, handle.device
        if handles:
            context, name = eager_context.context(), f"{function.signature.name}_direct"
            context.add_function_def(with_handles(function, name, handles))
            weakref.finalize(self, context.remove_function, name).atexit = False
            self._name, self._captures = name.encode(), list(captures.values())

    def _accepts(self, inputs: list[Any]) -> bool:
        if not all(isinstance(tensor, _EAGER_TENSOR) for tensor in inputs):
            return False
        layout = [(tensor.dtype, tensor._shape_tuple()) for tensor in inputs]
        if layout != self._accepted:
            if not all(map(tf.TensorSpec.is_compatible_with, self._specs.values(), inputs)):
                return False
            self._accepted = layout
        return True
