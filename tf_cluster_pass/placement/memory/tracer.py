"""Builds the Trace of a program, at the planned shapes or at another batch size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tf_cluster_pass import progress
from tf_cluster_pass.analysis import cost
from tf_cluster_pass.analysis.expander import expand
from tf_cluster_pass.analysis.shapes.findings import Findings
from tf_cluster_pass.analysis.shapes.infer import Inference, Shapes
from tf_cluster_pass.analysis.shapes.inputs import plan_inputs
from tf_cluster_pass.analysis.shapes.oracle import Oracle
from tf_cluster_pass.analysis.shapes.rules import Case
from tf_cluster_pass.arrays import IntArray, ints
from tf_cluster_pass.errors import ShapeMismatchError
from tf_cluster_pass.graph.kinds import RESOURCE
from tf_cluster_pass.graph.program import Program
from tf_cluster_pass.placement.memory import kernels
from tf_cluster_pass.placement.memory.buffers import Buffers
from tf_cluster_pass.placement.memory.trace import NONE, Trace
from tf_cluster_pass.placement.memory.weights import find_weights
from tf_cluster_pass.settings import Settings

Item = TypeVar("Item")

_MAX_TOTAL_BYTES = 2**60  # sizes are cut off so that their sum stays in 64 bits


class Tracer:
    """Holds all that does not depend on the batch size, so that tracing again is cheap."""

    def __init__(self, program: Program, settings: Settings) -> None:
        with progress.stage("finding shapes"):
            self._oracle = Oracle()
            self.inputs = plan_inputs(program, settings, self._oracle)
            self._expansion = expand(program, self.inputs.steps)
            self._inference = Inference(self._expansion, self._oracle)
            self._planned = self._inference.run(self.inputs.feeds())
        self._findings = Findings(self._expansion, self._planned, self._oracle)
        # TensorFlow is about to run a live graph, and will be the judge of it.
        if self._findings.certain and not program.is_live:
            raise self._findings.error(self._findings.certain[0])
        self._buffers = Buffers(self._expansion)
        self._weights = find_weights(self._buffers, self._planned.values)
        self._largest = _MAX_TOTAL_BYTES // (len(self._expansion.origin) + len(self._expansion) + 1)

    def trace(self, batch_size: int | None = None) -> Trace:
        """Raises ShapeMismatchError if `batch_size` is one at which the model cannot run."""
        if batch_size is None:
            warnings = self._findings.warnings(self.inputs.has_unranked_input)
            return self._trace(self._planned, [*self.inputs.warnings, *warnings])
        shapes = self._inference.run(self.inputs.feeds(batch_size))
        conflicts = Findings(self._expansion, shapes, self._oracle).conflicts
        if new := sorted(set(conflicts) - set(self._findings.conflicts)):
            raise ShapeMismatchError(
                f"the batch size at node {self._expansion.describe(new[0])}",
                expected=[self.inputs.batch_size],
                actual=[batch_size],
            )
        return self._trace(shapes, [])

    def _trace(self, shapes: Shapes, warnings: list[str]) -> Trace:
        expansion, buffers, weights = self._expansion, self._buffers, self._weights
        sizes = ints(_for_each(shapes.values, lambda value: min(value.size, self._largest)))
        dtypes = ints([value.dtype for value in shapes.values])
        is_shared = (buffers.tensor_view_of != NONE) | (weights.tensor_weight != NONE)
        own_bytes = np.where(is_shared, 0, _rounded(sizes))
        sizes[dtypes == RESOURCE] = 0
        heir, at_any_size = buffers.heirs
        source = buffers.read_tensor
        is_alike = (sizes[source] == sizes[heir]) & (dtypes[source] == dtypes[heir])
        heir = np.where(at_any_size | is_alike, heir, NONE)
        scratch = _rounded(ints(_for_each(shapes.cases, self._scratch_bytes)))
        repeats = np.array(expansion.repeats(shapes.turns))[buffers.op_loop]
        seconds = np.array(_for_each(shapes.cases, _seconds), dtype=np.float64)
        return Trace(
            graphs=expansion.graphs,
            step_names=[step.name for step in expansion.steps],
            warnings=warnings,
            op_graph=buffers.op_graph,
            op_node=buffers.op_node,
            op_step=buffers.op_step,
            op_caller=buffers.op_caller,
            op_repeats=repeats,
            op_seconds=seconds * repeats,
            op_floor_bytes=scratch + self._floor_bytes(own_bytes, _rounded(sizes), heir),
            op_weight=weights.op_weight,
            op_scratch_bytes=scratch,
            tensor_op=buffers.tensor_op,
            tensor_slot=self._slots(),
            tensor_bytes=sizes,
            tensor_weight=weights.tensor_weight,
            tensor_values=shapes.values,
            tensor_view_of=buffers.tensor_view_of,
            tensor_own_bytes=own_bytes,
            tensor_copy_bytes=_rounded(sizes),
            tensor_first=buffers.tensor_first,
            tensor_last=buffers.tensor_last,
            read_op=buffers.read_op,
            read_tensor=buffers.read_tensor,
            read_last=buffers.read_last,
            read_heir=heir,
            weight_bytes=_rounded(ints([min(size, self._largest) for size in weights.sizes])),
            weight_names=weights.names,
            weight_op=weights.first_op,
            weight_is_variable=weights.is_variable,
            use_op=weights.use_op,
            use_weight=weights.use_weight,
            edge_tensors=expansion.edge_tensors,
        )

    def _scratch_bytes(self, case: Case | None) -> int:
        return min(kernels.scratch_bytes(case), self._largest) if case else 0

    def _slots(self) -> IntArray:
        slots, fed = self._buffers.tensor_slot.copy(), self._expansion.fed_slot
        slots[self._buffers.first_tensor[list(fed)]] = list(fed.values())
        return slots

    def _floor_bytes(self, own_bytes: IntArray, copy_bytes: IntArray, heir: IntArray) -> IntArray:
        """An op's inputs and outputs are on its device together, less what may be shared."""
        buffers = self._buffers
        floor = np.zeros(len(self._expansion), dtype=np.int64)
        np.add.at(floor, buffers.tensor_op, own_bytes)
        # A view may have been received anywhere along its chain, so take its smallest link.
        smallest = np.where(buffers.tensor_view_of == NONE, own_bytes, copy_bytes)
        np.minimum.at(smallest, buffers.tensor_root, smallest.copy())
        root = buffers.tensor_root[buffers.read_tensor]
        pairs, pair_of = np.unique(buffers.read_op * len(smallest) + root, return_inverse=True)
        is_held = np.zeros(len(pairs), dtype=np.bool_)
        is_held[pair_of[buffers.read_last >= buffers.read_op]] = True
        op, root = np.divmod(pairs, max(len(smallest), 1))
        np.add.at(floor, op[is_held], smallest[root[is_held]])
        # Each output takes over one input at the most.
        saved = np.zeros(len(smallest), dtype=np.int64)
        has_heir = (heir != NONE) & is_held[pair_of]
        np.maximum.at(saved, heir[has_heir], smallest[root[pair_of[has_heir]]])
        np.subtract.at(floor, buffers.tensor_op, saved)
        return np.maximum(floor, 0)


def _seconds(case: Case | None) -> float:
    return cost.seconds(case, kernels.only_passes_on(case.site.kind)) if case else 0.0


def _for_each(items: Sequence[Item], function: Callable[[Item], Any]) -> list[Any]:
    """Like `map`, but calls the function once for each distinct object."""
    results = {
        key: function(item) for key, item in dict(zip(map(id, items), items, strict=True)).items()
    }
    return [results[key] for key in map(id, items)]


def _rounded(sizes: IntArray) -> IntArray:
    return -(-sizes // kernels.ALIGNMENT) * kernels.ALIGNMENT
