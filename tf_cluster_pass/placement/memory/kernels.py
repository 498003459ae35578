"""What TensorFlow's kernels do with memory: share it, take it over, or borrow some."""

from __future__ import annotations

from tf_cluster_pass.analysis.expansion import PASSES_ON
from tf_cluster_pass.analysis.shapes.rules import BROADCASTING, Case
from tf_cluster_pass.graph.kinds import REFERENCE_OFFSET, Kind

ALIGNMENT = 256  # the BFC allocator rounds each request up to a multiple of this

# Each output is a view of the first input.
_VIEWS = PASSES_ON | {
    "Bitcast", "CheckNumerics", "DebugGradientIdentity", "EnsureShape", "ExpandDims",
    "GuaranteeConst", "OptionalGetValue", "PlaceholderWithDefault", "Print", "ReadVariableOp",
    "Reshape", "Squeeze", "StackPopV2", "TensorListGetItem",
}  # fmt: skip
# Output k is a view of input k.
_VIEWS_BY_POSITION = frozenset({"IdentityN", "_ReadVariablesOp"})

# These write their result over an input of its type and size, if nothing else holds that input.
IN_PLACE = BROADCASTING | {
    "Abs", "Acos", "Acosh", "AddN", "Asin", "Asinh", "Atan", "Atanh", "BesselI0e", "BesselI1e",
    "BesselJ0", "BesselJ1", "BiasAdd", "BiasAddV1", "Ceil", "Cos", "Cosh", "Digamma", "Elu",
    "EluGrad", "Erf", "Erfc", "Exp", "Expm1", "Floor", "FusedBatchNorm", "FusedBatchNormV2",
    "FusedBatchNormV3", "Inv", "Invert", "LeakyRelu", "LeakyReluGrad", "Lgamma", "Log", "Log1p",
    "LogSoftmax", "LogicalNot", "Neg", "OnesLike", "Reciprocal", "Relu", "Relu6", "Relu6Grad",
    "ReluGrad", "Rint", "Round", "Rsqrt", "RsqrtGrad", "Select", "SelectV2", "Selu", "Sigmoid",
    "SigmoidGrad", "Sign", "Sin", "Sinh", "Snapshot", "Softmax", "Softplus", "Softsign", "Sqrt",
    "SqrtGrad", "Square", "Tan", "Tanh", "TanhGrad", "TensorScatterAdd", "TensorScatterUpdate",
    "ZerosLike", "_FusedBatchNormEx", "_MklSwish", "_UnaryOpsComposition",
}  # fmt: skip

# The first output is the list at this input, with elements added or taken away.
LIST_UPDATES = {
    "TensorListSetItem": 0, "TensorListPushBack": 0, "TensorListPopBack": 0, "TensorListResize": 0,
    "TensorListScatterIntoExistingList": 0, "TensorArrayWriteV3": 3, "TensorArrayScatterV3": 3,
    "TensorArraySplitV3": 3,
}  # fmt: skip


def viewed_input(kind: Kind, slot: int) -> int | None:
    """The input whose buffer an output shares."""
    if kind.op in _VIEWS:
        return 0
    if kind.op in _VIEWS_BY_POSITION:
        return slot
    if kind.op in ("StackPushV2", "TensorArrayReadV3"):
        return len(kind.inputs) - 1
    if kind.op == "Cast" and kind.inputs == kind.outputs:
        return 0
    is_reference = slot < len(kind.outputs) and kind.outputs[slot] > REFERENCE_OFFSET
    return 0 if is_reference and kind.inputs[:1] == kind.outputs[:1] else None


def only_passes_on(kind: Kind) -> bool:
    """Whether it hands a tensor on without computing with it."""
    return kind.op in _VIEWS or kind.op in _VIEWS_BY_POSITION


def scratch_bytes(case: Case) -> int:
    """What a kernel borrows while it runs."""
    return 0
