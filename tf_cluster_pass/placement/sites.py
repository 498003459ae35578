"""One numbering for the nodes of all of a program's graphs.

A *site* is a node of some graph. It is what gets a device: a body that several callers share
still has one site for each node, and so one placement.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

import numpy as np

from tf_cluster_pass.arrays import BoolArray, IntArray, ints
from tf_cluster_pass.graph.kinds import Kind
from tf_cluster_pass.graph.program import Program
from tf_cluster_pass.graph.view import Graph
from tf_cluster_pass.placement.memory.trace import Trace


class Sites:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.graphs = list(program.graphs.values())
        self._starts = list(accumulate(map(len, self.graphs), initial=0))
        self.start = dict(zip(program.graphs, self._starts, strict=False))  # by graph name
        self._kinds = [kind for graph in self.graphs for kind in graph.kinds]
        first_kinds = accumulate((len(graph.kinds) for graph in self.graphs), initial=0)
        self._kind_of = np.concatenate(
            [graph.kind_of + first for graph, first in zip(self.graphs, first_kinds, strict=False)]
        )
        # The proto holds these. The others stand for a function's arguments and results.
        self.is_own = np.concatenate([np.arange(len(g)) < g.own_count for g in self.graphs])

    def __len__(self) -> int:
        return self._starts[-1]

    def span(self, graph: Graph) -> slice:
        return slice(self.start[graph.name], self.start[graph.name] + len(graph))

    def where(self, test: Callable[[Kind], object]) -> BoolArray:
        passes: BoolArray = np.array([bool(test(kind)) for kind in self._kinds], dtype=np.bool_)
        return np.take(passes, self._kind_of)

    def of_ops(self, trace: Trace) -> IntArray:
        """The site of each op."""
        return (
            ints([self.start[name] for name in trace.graph_names])[trace.op_graph] + trace.op_node
        )

    def locate(self, site: int) -> tuple[Graph, int]:
        position = bisect_right(self._starts, site) - 1
        return self.graphs[position], site - self._starts[position]

    def name(self, site: int) -> str:
        graph, node = self.locate(site)
        return graph.names[node]

    def describe(self, chosen: BoolArray) -> str:
        """Some nodes, for a message: the first of them, and how many more there are."""
        own = chosen & self.is_own
        graph, node = self.locate(int(np.argmax(own if own.any() else chosen)))
        others = max(0, int(own.sum()) - 1)
        more = f" and {others:,} more node{'s' if others > 1 else ''}" if others else ""
        return graph.describe(node) + more
