"""Which tensors share a buffer, and how long each read holds one. None of it depends on sizes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from itertools import chain

import numpy as np

from tf_cluster_pass.analysis.expansion import NONE, Expansion, Role
from tf_cluster_pass.arrays import BoolArray, IntArray, indices, ints
from tf_cluster_pass.graph.kinds import RESOURCE, Kind
from tf_cluster_pass.placement.memory import kernels


def roots(parent: IntArray) -> IntArray:
    """The end of each chain, where an item is its own parent."""
    while not np.array_equal(jumped := parent[parent], parent):
        parent = jumped
    return parent


class Buffers:
    """The Expansion as arrays, named as in the Trace."""

    def __init__(self, expansion: Expansion) -> None:
        self.expansion = expansion
        self.op_graph, self.op_node = ints(expansion.op_graph), ints(expansion.op_node)
        self.op_step, self.op_caller = ints(expansion.op_step), ints(expansion.op_caller)
        self.op_loop, self.op_role = ints(expansion.op_loop), ints(expansion.op_role)
        self.kinds = [kind for graph in expansion.graphs for kind in graph.kinds]
        self.op_kind = self.by_node([graph.kind_of for graph in expansion.graphs])
        self.op_kind += _starts([len(graph.kinds) for graph in expansion.graphs])[self.op_graph]

        positions = np.arange(len(expansion), dtype=np.int64)
        self.first_tensor = ints(expansion.first_tensor)
        self.tensor_op = np.repeat(positions, np.diff(self.first_tensor))
        self.tensor_slot = np.arange(len(self.tensor_op)) - self.first_tensor[self.tensor_op]
        self.first_read = _starts([len(inputs) for inputs in expansion.op_inputs])
        self.read_op = np.repeat(positions, np.diff(self.first_read))
        self.read_slot = np.arange(len(self.read_op)) - self.first_read[self.read_op]
        self.read_tensor = ints(list(chain.from_iterable(expansion.op_inputs)))

    def by_node(self, tables: list[IntArray]) -> IntArray:
        """Spreads a value for each node of each graph over the ops."""
        return np.concatenate(tables)[
            _starts([len(t) for t in tables])[self.op_graph] + self.op_node
        ]

    def where(self, test: Callable[[Kind], object]) -> BoolArray:
        """The plain ops whose kind passes `test`."""
        passes = np.array([bool(test(kind)) for kind in self.kinds], dtype=np.bool_)
        return np.asarray(passes[self.op_kind] & (self.op_role == Role.PLAIN))

    @cached_property
    def is_carried(self) -> BoolArray:
        """The tensors that stand for a changing loop variable as a turn begins."""
        is_carried = np.zeros(len(self.tensor_op), dtype=np.bool_)
        is_carried[[start for loop in self.expansion.loops for start in loop.carried]] = True
        return is_carried

    @cached_property
    def tensor_view_of(self) -> IntArray:
        op, slot = self.tensor_op, self.tensor_slot
        width = int(slot.max(initial=0)) + 1
        pairs, pair_of = np.unique(self.op_kind[op] * width + slot, return_inverse=True)
        outputs = [(self.kinds[pair // width], pair % width) for pair in pairs.tolist()]
        viewed = [kernels.viewed_input(kind, output) for kind, output in outputs]
        position = ints([NONE if found is None else found for found in viewed])[pair_of]
        is_handle = (
            ints([kind.outputs[k : k + 1] == (RESOURCE,) for kind, k in outputs])[pair_of] > 0
        )
        role = self.op_role[op]
        position[role != Role.PLAIN] = NONE
        is_routed = (role == Role.END) | ((role == Role.START) & ~self.is_carried)
        is_routed |= np.isin(role, (Role.START, Role.JOIN)) & is_handle
        position[is_routed] = slot[is_routed]
        read = self.first_read[op] + position
        return np.where((position != NONE) & (read < self.first_read[op + 1]), read, NONE)

    @cached_property
    def tensor_root(self) -> IntArray:
        """The tensor that owns each one's buffer, when all are on one device."""
        parent = np.arange(len(self.tensor_op), dtype=np.int64)
        is_view = self.tensor_view_of != NONE
        parent[is_view] = self.read_tensor[self.tensor_view_of[is_view]]
        return roots(parent)

    @cached_property
    def step_first(self) -> IntArray:
        """By op: the first op of its step."""
        return ints(np.searchsorted(self.op_step, self.op_step, "left"))

    @cached_property
    def tensor_first(self) -> IntArray:
        """What follows from weights alone is ready long before it is used."""
        expansion = self.expansion
        is_late = self.by_node([
            ints(expansion.is_after_input.get(number, np.zeros(len(graph))))
            for number, graph in enumerate(expansion.graphs)
        ]) > 0  # fmt: skip
        is_late |= self.op_caller != NONE
        early = self.read_tensor[is_late[self.read_op] & ~is_late[self.tensor_op[self.read_tensor]]]
        fed = np.flatnonzero(self.op_role[self.tensor_op] == Role.FED)
        early = np.concatenate([early, self.tensor_root[early], fed])
        first = self.tensor_op.copy()
        first[early] = self.step_first[first[early]]
        return first

    @cached_property
    def tensor_last(self) -> IntArray:
        """The caller holds inputs and outputs; a loop holds what it carries to the next turn."""
        expansion, last = self.expansion, self.tensor_op.copy()
        for loop in expansion.loops:
            ends = list(loop.carried.values())
            last[ends] = np.maximum(last[ends], loop.last)
        is_held = self.op_role[self.tensor_op] == Role.FED
        is_held[expansion.fetched] = True
        steps = self.op_step[self.tensor_op[is_held]]
        last[is_held] = np.searchsorted(self.op_step, steps, "right") - 1
        return last

    @cached_property
    def is_held_by_caller(self) -> BoolArray:
        is_held = np.zeros(len(self.tensor_op), dtype=np.bool_)
        is_held[self.tensor_root[self.expansion.fetched]] = True
        return np.asarray((is_held | (self.op_role[self.tensor_op] == Role.FED))[self.tensor_root])

    @cached_property
    def read_last(self) -> IntArray:
        last, producer = self.read_op.copy(), self.tensor_op[self.read_tensor]
        for op in indices(self.op_role == Role.JOIN):
            reads = slice(self.first_read[op], self.first_read[op + 1])
            self._release_other_branches(op, producer[reads], last[reads])
        # A later turn reads again what came from outside the loop.
        loops = self.expansion.loops
        parent = ints([*(loop.parent for loop in loops), NONE])
        first, end = ints([loop.first for loop in loops]), ints([loop.last for loop in loops])
        loop = self.op_loop[self.read_op]
        loop = np.where(self.op_role[self.read_op] == Role.START, parent[loop], loop)
        open_reads = np.flatnonzero(loop != NONE)
        while len(open_reads):
            open_reads = open_reads[producer[open_reads] < first[loop[open_reads]]]
            last[open_reads] = end[loop[open_reads]]
            loop[open_reads] = parent[loop[open_reads]]
            open_reads = open_reads[loop[open_reads] != NONE]
        return last

    def _release_other_branches(self, op: int, producer: IntArray, last: IntArray) -> None:
        """Only one branch runs, so the results of one do not wait through the next."""
        width = self.expansion.join_width(op)
        if width and len(producer):
            branch_end = np.repeat(producer.reshape(-1, width).max(axis=1), width)
            last[:] = np.where(branch_end < branch_end.max(), branch_end, op)

    @cached_property
    def heirs(self) -> tuple[IntArray, BoolArray]:
        """By read: the output that may take over its buffer, and whether at any size."""
        op, slot = self.read_op, self.read_slot
        role, first = self.op_role[op], self.first_tensor[op]
        heir = np.where(self.where(lambda kind: kind.op in kernels.IN_PLACE)[op], first, NONE)
        updated = ints([kernels.LIST_UPDATES.get(kind.op, NONE) for kind in self.kinds])
        is_update = (role == Role.PLAIN) & (updated[self.op_kind[op]] == slot)
        heir[is_update] = first[is_update]
        width = np.ones(len(self.op_role), dtype=np.int64)
        joins = indices(self.op_role == Role.JOIN)
        width[joins] = [max(self.expansion.join_width(join), 1) for join in joins]
        is_join, is_start = role == Role.JOIN, role == Role.START
        heir[is_join] = (first + slot % width[op])[is_join]
        heir[is_start] = (first + slot)[is_start]
        heir[(heir >= self.first_tensor[op + 1]) | self.is_held_by_caller[self.read_tensor]] = NONE
        return heir, is_update | is_join | is_start


def _starts(counts: list[int]) -> IntArray:
    return np.concatenate([ints([0]), np.cumsum(ints(counts))])
