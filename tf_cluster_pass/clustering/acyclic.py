"""A DAG whose edges can be contracted without ever closing a cycle.

Each vertex has a position, and every edge leads to a higher one. Contracting a -> b is safe when
no other path leads from a to b, and such a path can only pass through the positions between them.
We search that window from both ends, always on the side that has cost less, so a hub or a long
chain on one side costs no more than the other side does. The side that runs out has found all
that must move to make room for the merged vertex.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise


class _Search:
    """A walk from one end of an edge, by any other edge, that stays short of the other end."""

    def __init__(self, edges: list[set[int]], start: int, goal: int, direction: int) -> None:
        self.edges, self.start, self.goal, self.direction = edges, start, goal, direction
        self.pending = [start]
        self.found: set[int] = set()
        self.spent = 0
        self.nearest_outside = math.inf  # in positions times direction

    @property
    def cost_after_step(self) -> int:
        return self.spent + len(self.edges[self.pending[-1]])

    def step(self, position: list[float], other: _Search) -> bool:
        """Expands one vertex. True when that completes a path."""
        self.spent = self.cost_after_step
        vertex = self.pending.pop()
        limit = position[self.goal] * self.direction
        for neighbour in self.edges[vertex]:
            if neighbour in other.found or (neighbour == self.goal and vertex != self.start):
                return True
            place = position[neighbour] * self.direction
            if place > limit:
                self.nearest_outside = min(self.nearest_outside, place)
            elif neighbour not in self.found and neighbour != self.goal:
                self.found.add(neighbour)
                self.pending.append(neighbour)
        return False


class ContractibleDag:
    def __init__(self, positions: Sequence[float], edges: Iterable[tuple[int, int]]) -> None:
        self._position = list(positions)
        self._successors: list[set[int]] = [set() for _ in positions]
        self._predecessors: list[set[int]] = [set() for _ in positions]
        self._merged_into = list(range(len(positions)))
        for source, target in edges:
            self._successors[source].add(target)
            self._predecessors[target].add(source)

    def find(self, vertex: int) -> int:
        """The vertex that `vertex` is part of now."""
        merged_into = self._merged_into
        while merged_into[vertex] != vertex:
            merged_into[vertex] = merged_into[merged_into[vertex]]
            vertex = merged_into[vertex]
        return vertex

    def contract(self, source: int, target: int) -> bool:
        """Merges the ends of an edge, unless another path joins them. True if they are now one."""
        source, target = self.find(source), self.find(target)
        if source == target:
            return True
        if not self._successors[source].isdisjoint(self._predecessors[target]):
            return False
        forward = _Search(self._successors, source, target, direction=1)
        backward = _Search(self._predecessors, target, source, direction=-1)
        while True:
            is_forward = forward.cost_after_step <= backward.cost_after_step
            side, other = (forward, backward) if is_forward else (backward, forward)
            if side.step(self._position, other):
                return False
            if not side.pending:
                break
        if not self._make_room(side):
            self._renumber()
            return self.contract(source, target)
        self._merge(source, target, self._position[side.goal])
        return True

    def _make_room(self, search: _Search) -> bool:
        """Moves what the search found to just past its goal. False if floats are too coarse."""
        if not search.found:
            return True
        position, direction = self._position, search.direction
        moved = sorted(search.found, key=lambda vertex: position[vertex] * direction)
        low = position[search.goal] * direction
        high = min(search.nearest_outside, low + 1)
        places = [low + (high - low) * (i + 1) / (len(moved) + 1) for i in range(len(moved))]
        if any(a >= b for a, b in pairwise([low, *places, high])):
            return False
        for vertex, place in zip(moved, places, strict=True):
            position[vertex] = place * direction
        return True

    def _renumber(self) -> None:
        ranks = {place: rank for rank, place in enumerate(sorted(set(self._position)))}
        self._position = [ranks[place] for place in self._position]

    def _merge(self, source: int, target: int, position: float) -> None:
        successors, predecessors = self._successors, self._predecessors
        successors[source].remove(target)
        predecessors[target].remove(source)
        gone, kept = sorted(
            (source, target), key=lambda v: len(successors[v]) + len(predecessors[v])
        )
        for near, far in ((successors, predecessors), (predecessors, successors)):
            for neighbour in near[gone]:
                far[neighbour].remove(gone)
                far[neighbour].add(kept)
            near[kept] |= near[gone]
            near[gone] = set()
        self._merged_into[gone] = kept
        self._position[kept] = position
