"""Which nodes callers always run together.

TensorFlow runs only what a call needs, but a cluster runs whole. Were `loss` and the optimizer's
update in one cluster, fetching the loss would train. So nodes may share a cluster only if the same
runs need them. A step's outputs make one run, except that outputs behind different side effects
make one each. So does each group of side effects that no step declares, such as an initialiser.

An op that blocks hides an edge, and merging `a` with `b` here would deadlock:

    a -> Enqueue        Dequeue -> b        a -> b

So nodes must also come after the same blocking ops.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from tf_cluster_pass.analysis.frames import Frames
from tf_cluster_pass.arrays import (
    BoolArray,
    IntArray,
    grouped,
    indices,
    intern,
    joint_labels,
    mask_of,
)
from tf_cluster_pass.graph import ops
from tf_cluster_pass.graph.program import Step
from tf_cluster_pass.graph.reach import fed_edges, reached
from tf_cluster_pass.graph.view import MAIN, Graph

_UNDECLARED = -1  # in place of a step's number


@dataclass(frozen=True, eq=False)
class Runs:
    label: IntArray  # by node; equal where nodes always run together
    is_unused: BoolArray  # the model has signatures, and none needs this node


def find_runs(graph: Graph, frames: Frames, steps: Sequence[Step]) -> Runs:
    label, is_unused = np.zeros(len(graph), np.int64), np.zeros(len(graph), np.bool_)
    # A function, like a graph in Grappler, has been pruned already and always runs whole.
    if graph.function is None and any(step.is_separable for step in steps):
        label, is_unused = _by_demand(graph, frames, steps)
    blocking = graph.where(lambda k: k.op.startswith(ops.BLOCKING_PREFIXES) or k.op in ops.RECEIVES)
    if blocking.any():
        label = joint_labels(label, intern(_ancestors_among(graph, frames, blocking))[0])
    return Runs(label, is_unused)


def _by_demand(graph: Graph, frames: Frames, steps: Sequence[Step]) -> tuple[IntArray, BoolArray]:
    """Labels nodes by the set of runs that need them. Also gives those that no signature needs."""
    has_effect = graph.where(lambda kind: kind.has_lasting_effect)
    is_bare = [step.name for step in steps] == [MAIN]
    outputs = [_computed_outputs(step) for step in steps]
    is_other_sink = graph.is_sink & ~mask_of(len(graph), chain.from_iterable(outputs))
    if is_bare and is_other_sink.any():
        harmless = _harmless(graph, steps[0], is_other_sink)
        outputs[0] += indices(harmless)
        is_other_sink &= ~harmless
    only_sources_fed = all(not graph.input_edges(t.node) for t in steps[0].inputs.values())
    if is_bare and only_sources_fed and not (has_effect.any() or is_other_sink.any()):
        return np.zeros(len(graph), np.int64), np.zeros(len(graph), np.bool_)  # a single run

    # Each run is a bit, which starts at its outputs and spreads back to all that they need.
    effects = _ancestors_among(graph, frames, has_effect)
    runs: dict[tuple[int, int], int] = {}  # by step and set of effects
    seeds: dict[int, int] = {}
    skipped: dict[int, int] = {}  # by edge: the runs that feed it, and so do not follow it
    declared = 0
    for number, step in enumerate(steps):
        own = 0
        for node in outputs[number]:
            bit = runs.setdefault((number, effects[node]), 1 << len(runs))
            seeds[node] = seeds.get(node, 0) | bit
            own |= bit
        for edge in indices(fed_edges(graph, step.inputs.values())):
            skipped[edge] = skipped.get(edge, 0) | own
        declared |= own
    for node in indices(is_other_sink):
        if effects[node]:
            seeds[node] = runs.setdefault((_UNDECLARED, effects[node]), 1 << len(runs))
    demand = _spread(frames.order[::-1], graph.target, graph.source, seeds, skipped)
    label, distinct = intern(demand)
    return label, np.array([not (is_bare or bits & declared) for bits in distinct])[label]


def _computed_outputs(step: Step) -> list[int]:
    fed = set(step.inputs.values())
    return [output.node for output in step.outputs if output not in fed]


def _harmless(graph: Graph, step: Step, sinks: BoolArray) -> BoolArray:
    """Of the sinks that nobody fetches, those that may as well be: they need nothing more."""
    is_fed = mask_of(len(graph), (tensor.node for tensor in step.inputs.values()))
    is_risky = graph.where(lambda kind: kind.is_stateful or kind.op in ops.PLACEHOLDERS) & ~is_fed
    return sinks & ~reached(graph.consumers, indices(is_risky)) if is_risky.any() else sinks


def _ancestors_among(graph: Graph, frames: Frames, chosen: BoolArray) -> list[int]:
    """For each node, the set of chosen nodes that it is or depends on, as bits."""
    seeds = {node: 1 << bit for bit, node in enumerate(indices(chosen))}
    return _spread(frames.order, graph.source, graph.target, seeds, {})


def _spread(
    order: Sequence[int],
    source: IntArray,
    target: IntArray,
    seeds: Mapping[int, int],
    skipped: Mapping[int, int],
) -> list[int]:
    """Carries the seeds' bits along the edges. `order` settles each loop before the next."""
    bits = [seeds.get(node, 0) for node in range(len(order))]
    if not seeds:
        return bits
    position, targets = np.argsort(order).tolist(), target.tolist()
    edges_from = grouped(source, np.arange(len(source)), len(order))
    pending, is_pending = sorted(position[node] for node in seeds), set(seeds)
    while pending:
        node = order[heapq.heappop(pending)]
        is_pending.discard(node)
        for edge in edges_from[node]:
            other, carried = targets[edge], bits[node]
            if edge in skipped:
                carried &= ~skipped[edge]
            # Sharing the integer matters: with thousands of runs, each copy takes kilobytes.
            united = bits[other] | carried if bits[other] else carried
            if united != bits[other]:
                bits[other] = united
                if other not in is_pending:
                    is_pending.add(other)
                    heapq.heappush(pending, position[other])
    return bits
