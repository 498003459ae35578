"""The gradient of a cluster that an engine runs: TensorFlow computes it again, and takes that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_cluster_pass.rewriting import callbacks
from tf_cluster_pass.rewriting.standalone import Standalone, imported, standalone
from tf_cluster_pass.tf_internals import FunctionDef, eager_context, script_ops


@tf.RegisterGradient(callbacks.GRADIENT)  # type: ignore[untyped-decorator]
def _gradient(op: Any, *gradients: Any) -> list[Any]:
    # The loaded function, and not the saved one, has the names of its custom gradients.
    library = LoadedFunctions()
    graph = standalone(library[op.get_attr(callbacks.FUNCTION).name], library)
    if op.type == "IdentityN":  # of a compiled loop's results, and then its arguments
        count = len(graph.outputs)
        inputs = [tf.identity(tensor) for tensor in op.inputs[count:]]
        return [None] * count + _recomputed(
            graph, dict(enumerate(inputs)), inputs, gradients[:count]
        )
    arguments = script_ops._py_funcs.get(op.get_attr("token").decode()).arguments
    inputs = [tf.identity(tensor) for tensor in op.inputs]
    values = dict(zip((*arguments.data, *arguments.weights), inputs, strict=False))
    if arguments.packed:
        pieces = tf.split(inputs[-1], list(arguments.packed.values()))
        values.update(zip(arguments.packed, pieces, strict=True))
    return _recomputed(graph.pure(), values, inputs, gradients)


def _recomputed(
    graph: Standalone, values: Mapping[int, Any], inputs: Sequence[Any], gradients: Sequence[Any]
) -> list[Any]:
    given = {graph.inputs[position]: value for position, value in values.items()}
    outputs = imported(graph.graph_def, given, graph.outputs)
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
    return list(tf.gradients([y for y, _ in pairs], inputs, [gradient for _, gradient in pairs]))


class LoadedFunctions(Mapping[str, FunctionDef]):
    """Every function that this process has loaded."""

    def __contains__(self, name: object) -> bool:
        return bool(eager_context.context().has_function(name))

    def __getitem__(self, name: str) -> FunctionDef:
        return eager_context.context().get_function_def(name)

    def __iter__(self) -> Iterator[str]:
        yield from eager_context.context().list_function_names()

    def __len__(self) -> int:
        return len(eager_context.context().list_function_names())
