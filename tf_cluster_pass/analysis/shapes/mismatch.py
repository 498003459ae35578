"""Turns a shape function's refusal into "expected against actual".

TensorFlow only says that some shapes disagree. So we ask again with one input changed at a time,
the last first, until it agrees: that input is at fault, and that shape was expected.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from tf_cluster_pass.analysis.shapes.oracle import Oracle
from tf_cluster_pass.analysis.shapes.rules import Conflict
from tf_cluster_pass.analysis.shapes.values import Operand, PartialShape, Site
from tf_cluster_pass.errors import ClusterPassError, ShapeMismatchError, shape_text
from tf_cluster_pass.graph.view import Graph

_RANKS_TRIED = 7
_INPUTS_TRIED = 16


def mismatch_error(
    graph: Graph, node: int, site: Site, conflict: Conflict, oracle: Oracle
) -> ClusterPassError:
    operands = conflict.operands
    reason = conflict.complaint.splitlines()[0].rstrip(". ")
    hint = f"check the input shapes, and the sizes of the layers that meet here ({reason})."
    sizes = _candidate_sizes(conflict)
    suspects = [slot for slot, o in enumerate(operands) if o.shape is not None]
    suspects.sort(key=lambda slot: (operands[slot].content is not None, -slot))
    for slot in suspects[:_INPUTS_TRIED]:

        def accepts(shape: PartialShape, slot: int = slot) -> bool:
            changed = (*operands[:slot], Operand(shape), *operands[slot + 1 :])
            return not oracle.ask(site, changed).complaint

        actual = operands[slot].shape or ()
        expected = _nearest_accepted(actual, sizes, accepts)
        if expected is not None:
            source = graph.tensor_name(graph.input(node, slot)).removesuffix(":0")
            subject = f'input {slot} ("{source}") of node {graph.describe(node)}'
            return ShapeMismatchError(subject, expected=expected, actual=actual, hint=hint)
    shapes = " and ".join("any shape" if o.shape is None else shape_text(o.shape) for o in operands)
    return graph.malformed(
        node,
        f"cannot take its inputs: expected shapes and values that suit the op, got {shapes} "
        f"({reason}).",
    )


def _candidate_sizes(conflict: Conflict) -> list[int]:
    """The size that was expected is likely to be in TensorFlow's words, or in another input."""
    sizes = [int(number) for number in re.findall(r"\b\d{1,12}\b", conflict.complaint)]
    for shape, content in conflict.operands:
        sizes += [abs(size) for size in (*(shape or ()), *(content or ())) if size]
    sizes = [size for size in dict.fromkeys(sizes) if isinstance(size, int)]
    # Broadcasting accepts 1 anywhere, which would not tell the user much.
    return sorted(sizes, key=lambda size: size <= 1)


def _nearest_accepted(
    actual: tuple[int | None, ...], sizes: list[int], accepts: Callable[[PartialShape], bool]
) -> PartialShape:
    if accepts(actual):
        return None
    ranks = sorted(range(max(_RANKS_TRIED, len(actual) + 1)), key=lambda r: abs(r - len(actual)))
    rank = next((rank for rank in ranks if accepts((None,) * rank)), None)
    if rank != len(actual):
        return None if rank is None else (None,) * rank
    shape: list[int | None] = [None] * rank

    def settle(axis: int, size: int | None) -> bool:
        if is_accepted := accepts((*shape[:axis], size, *shape[axis + 1 :])):
            shape[axis] = size
        return is_accepted

    for axis in [axis for axis in range(rank) if not settle(axis, actual[axis])]:
        for size in sizes:
            if settle(axis, size):
                break
    return tuple(shape)
