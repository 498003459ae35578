"""Which tensors share a buffer. That does not depend on the batch size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from tf_cluster_pass.analysis.expansion import NONE, Expansion, Role
from tf_cluster_pass.analysis.shapes.values import Value
from tf_cluster_pass.arrays import BoolArray, IntArray, indices, ints, mask_of
from tf_cluster_pass.graph.kinds import RESOURCE, Kind
from tf_cluster_pass.placement.memory import kernels


def roots(parent: IntArray) -> IntArray:
    """The end of each chain, where an item is its own parent."""
    while not np.array_equal(jumped := parent[parent], parent):
        parent = jumped
    return parent


class Buffers:
    """The Expansion as arrays, named as in the Trace."""

    def __init__(self, expansion: Expansion, values: Sequence[Value]) -> None:
        self.expansion, graphs = expansion, expansion.graphs
        self.op_graph, self.op_node = ints(expansion.op_graph), ints(expansion.op_node)
        self.op_step, self.op_caller = ints(expansion.op_step), ints(expansion.op_caller)
        self.op_loop, self.op_role = ints(expansion.op_loop), ints(expansion.op_role)
        node = _starts([len(graph) for graph in graphs])[self.op_graph] + self.op_node
        rounds = [expansion.rounds.get(graph.name, np.full(len(graph), NONE)) for graph in graphs]
        self.op_round = np.concatenate(rounds)[node]
        self.kinds = [kind for graph in graphs for kind in graph.kinds]
        self.op_kind = np.concatenate([graph.kind_of for graph in graphs])[node]
        self.op_kind += _starts([len(graph.kinds) for graph in graphs])[self.op_graph]

        positions = np.arange(len(expansion), dtype=np.int64)
        self.first_tensor = ints(expansion.first_tensor)
        self.tensor_op = np.repeat(positions, np.diff(self.first_tensor))
        self.tensor_slot = np.arange(len(self.tensor_op)) - self.first_tensor[self.tensor_op]
        self.first_read = _starts([len(inputs) for inputs in expansion.op_inputs])
        self.read_op = np.repeat(positions, np.diff(self.first_read))
        self.read_slot = np.arange(len(self.read_op)) - self.first_read[self.read_op]
        self.read_tensor = ints(list(chain.from_iterable(expansion.op_inputs)))

        self.tensor_view_of = self._views(values)
        self.tensor_root = self._roots()

    def where(self, test: Callable[[Kind], object]) -> BoolArray:
        """The plain ops whose kind passes `test`."""
        passes = np.array([bool(test(kind)) for kind in self.kinds], dtype=np.bool_)
        return np.asarray(passes[self.op_kind] & (self.op_role == Role.PLAIN))

    def unshare(self, is_copy: BoolArray) -> None:
        """Gives these tensors buffers of their own."""
        self.tensor_view_of[is_copy] = NONE
        self.tensor_root = self._roots()

    def _roots(self) -> IntArray:
        """The tensor that owns each one's buffer, when all are on one device."""
        parent = np.arange(len(self.tensor_op), dtype=np.int64)
        is_view = self.tensor_view_of != NONE
        parent[is_view] = self.read_tensor[self.tensor_view_of[is_view]]
        return roots(parent)

    def _views(self, values: Sequence[Value]) -> IntArray:
        expansion, op, slot = self.expansion, self.tensor_op, self.tensor_slot
        width = int(slot.max(initial=0)) + 1
        pairs, pair_of = np.unique(self.op_kind[op] * width + slot, return_inverse=True)
        outputs = [(self.kinds[pair // width], pair % width) for pair in pairs.tolist()]
        viewed = [kernels.viewed_input(kind, output) for kind, output in outputs]
        position = ints([NONE if found is None else found for found in viewed])[pair_of]
        for transpose in indices(self.where(lambda k: k.op == "Transpose" and k.definition)):
            if kernels.keeps_order(values[expansion.op_inputs[transpose][1]]):
                position[self.first_tensor[transpose]] = 0

        role = self.op_role[op]
        position[role != Role.PLAIN] = NONE
        is_carried = mask_of(len(op), (start for loop in expansion.loops for start in loop.carried))
        is_routed = (role == Role.END) | ((role == Role.START) & ~is_carried)
        for tensor in indices((role == Role.JOIN) | is_carried):
            is_routed[tensor] = values[tensor].dtype == RESOURCE
        position[is_routed] = slot[is_routed]
        read = self.first_read[op] + position
        return np.where((position != NONE) & (read < self.first_read[op + 1]), read, NONE)


def _starts(counts: list[int]) -> IntArray:
    return np.concatenate([ints([0]), np.cumsum(ints(counts))])
