"""A rough time for each op, on a CPU of speed 1. Only the ratios between ops mean much."""

from __future__ import annotations

import math

from tf_cluster_pass.analysis.shapes.rules import Case
from tf_cluster_pass.analysis.shapes.values import Shape

_SECONDS_PER_OP = 1e-6
_SECONDS_PER_MULTIPLY_ADD = 2e-11
_SECONDS_PER_BYTE = 1e-10
_MAX_WORK = 2**200  # a float must hold it


def seconds(case: Case, is_view: bool) -> float:
    """The time of one run: dispatch, the bytes that it touches, and its arithmetic."""
    if is_view:
        return _SECONDS_PER_OP
    op, inputs = case.site.kind.op, case.site.inputs
    touched = sum(value.size for value in case.outputs if not value.parts)
    # A lookup reads only what it returns, however large the table.
    is_lookup = "Gather" in op or "Slice" in op
    touched += touched if is_lookup else sum(value.size for value in inputs if not value.parts)
    return (
        _SECONDS_PER_OP
        + min(touched, _MAX_WORK) * _SECONDS_PER_BYTE
        + min(_multiply_adds(case), _MAX_WORK) * _SECONDS_PER_MULTIPLY_ADD
    )


def _multiply_adds(case: Case) -> int:
    site = case.site
    op, shapes = site.kind.op, [value.shape for value in site.inputs]
    if len(shapes) < 2 or not case.outputs:
        return 0
    output = case.outputs[0].shape
    if "MatMul" in op:
        is_transposed = site.attribute("transpose_a").b or site.attribute("adj_x").b
        return math.prod(output) * math.prod(shapes[0][-2:-1] if is_transposed else shapes[0][-1:])
    if op.endswith("Einsum"):
        terms = site.attribute("equation").s.partition(b"->")[0].split(b",")
        return _einsum(terms, shapes)
    if "Conv" in op and "Backprop" in op and len(shapes) > 2:
        return _convolution(op, output if "Filter" in op else shapes[1], shapes[2])
    if "Conv2D" in op or "Conv3D" in op or "Conv2d" in op:
        return _convolution(op, shapes[1], output)
    if "LSTM" in op or "GRU" in op:
        # Each row of each step is multiplied by the gates' matrix, the largest of rank 2.
        gates = max((math.prod(shape) for shape in shapes if len(shape) == 2), default=0)
        return math.prod(output[:-1]) * gates
    return 0


def _convolution(op: str, kernel: Shape, output: Shape) -> int:
    return math.prod(output) * math.prod(kernel[:-2] if "Depthwise" in op else kernel[:-1])


def _einsum(terms: list[bytes], shapes: list[Shape]) -> int:
    sizes: dict[int, int] = {}
    batch = 1
    for term, shape in zip(terms, shapes, strict=False):
        before, _, after = term.partition(b"...")
        sizes.update(zip(before, shape, strict=False))
        sizes.update(zip(reversed(after), reversed(shape), strict=False))
        batch = max(batch, math.prod(shape[len(before) : len(shape) - len(after)]))
    return batch * math.prod(sizes.values())
