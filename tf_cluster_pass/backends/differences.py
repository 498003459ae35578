"""The ops whose results or errors a compiling engine would change. `relaxed_ops` lets them in."""

from __future__ import annotations

import tensorflow as tf

from tf_cluster_pass.graph import ops
from tf_cluster_pass.graph.calls import is_call
from tf_cluster_pass.graph.kinds import Kind
from tf_cluster_pass.graph.origins import constant, origin
from tf_cluster_pass.graph.view import Graph

_NO_ERROR = "an engine would not raise an error for"
OUT_OF_RANGE = f"{_NO_ERROR} an index that is out of range"
SATURATES = "an engine would clamp a value that the integer type cannot hold"
_AMBIGUOUS = "it has several right answers, and an engine may give another"

_INDEXING = (
    "Bincount", "CropAndResize", "DenseBincount", "Gather", "InTopK", "Inplace",
    "InvertPermutation", "MaxPoolGradWithArgmax", "ResourceGather", "ReverseSequence", "ScatterNd",
    "Segment", "SparseSegment", "SparseSoftmaxCrossEntropy", "SparseToDense", "TensorList",
    "EmptyTensorList", "TensorScatter", "UnravelIndex", "UnsortedSegment",
)  # fmt: skip
_LIST_OPS_WITHOUT_INDEX = frozenset({
    "TensorListFromTensor", "TensorListLength", "TensorListReserve", "TensorListStack",
})  # fmt: skip
_BY_PREFIX = {
    _INDEXING: OUT_OF_RANGE,
    ("Resize", "ScaleAndTranslate"): "engines sample pixels otherwise than TensorFlow's kernel",
    ("Cholesky", "MatrixInverse", "MatrixSolve", "MatrixTriangularSolve", "TridiagonalSolve"):
        f"{_NO_ERROR} a singular matrix",
    ("ApproxTopK", "Qr", "SelfAdjointEig", "Svd"): _AMBIGUOUS,
    ("Dequantize", "FakeQuant", "Quantize", "UniformDequantize", "UniformQuant", "UniformRequant"):
        "an engine may round to the neighbouring step",
}  # fmt: skip
_DIVISIONS = frozenset({"Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod"})


def difference(graph: Graph, node: int) -> str | None:
    """How an engine would change what this node does, if it would."""
    kind = graph.kind(node)
    if kind.op in ops.CHECKS:
        return f"{_NO_ERROR} a check that fails"
    if _is_random(kind):
        return "an engine would draw other random numbers"
    if kind.op in _DIVISIONS or kind.op == "Pow":
        return _integer_error(graph, node) if tf.as_dtype(kind.outputs[0]).is_integer else None
    if kind.op in ("LeftShift", "RightShift"):
        return "an engine gives another result for a shift that is wider than the type"
    if kind.op in ("TopK", "TopKV2"):
        attributes = graph.nodes[node].attr
        return _AMBIGUOUS if "sorted" in attributes and not attributes["sorted"].b else None
    if kind.op == "Cast":
        given, taken = tf.as_dtype(kind.inputs[0]), tf.as_dtype(kind.outputs[0])
        return SATURATES if given.is_floating and taken.is_integer else None
    if kind.op in _LIST_OPS_WITHOUT_INDEX or _picks_dimensions(graph, node):
        return None
    return next((why for starts, why in _BY_PREFIX.items() if kind.op.startswith(starts)), None)


def changes_results(graph: Graph) -> bool:
    """Whether an engine may rightly give other values, because a relaxed op is in the graph."""
    found = (difference(graph, node) for node in range(len(graph)))
    return any(why and not why.startswith((_NO_ERROR, SATURATES)) for why in found)


def _is_random(kind: Kind) -> bool:
    is_stateless = kind.op.startswith("Stateless") and not is_call(kind)
    return is_stateless or kind.op in ops.RANDOM or kind.op.startswith(("Random", "Stateful"))


def _integer_error(graph: Graph, node: int) -> str | None:
    right = constant(graph, graph.input(node, 1))
    if graph.ops[node] == "Pow":
        is_safe = right is not None and (right >= 0).all()
        return None if is_safe else f"{_NO_ERROR} a negative exponent"
    is_safe = right is not None and right.all()
    return None if is_safe else f"{_NO_ERROR} a division by zero"


def _picks_dimensions(graph: Graph, node: int) -> bool:
    """Whether it is a fixed choice among a tensor's dimensions, as `tf.tensordot` makes."""
    if graph.ops[node] not in ("Gather", "GatherV2"):
        return False
    values, positions = (origin(graph, graph.input(node, slot)).node for slot in (0, 1))
    return graph.ops[values] == "Shape" and graph.ops[positions] in ops.CONSTANTS
