"""What splits a model most: the nodes that stand between clusters, and the edges cut there."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from tf_cluster_pass.protos.report_pb2 import PATHEXISTS, LeftOut, Report
from tf_cluster_pass.reporting import reasons


@dataclass(frozen=True)
class Split:
    op: str
    reason: str
    remedy: str
    unit: str  # "node" for nodes that were left out, "edge" for edges into a node of this type


def find_splits(report: Report) -> list[tuple[Split, int]]:
    """Each cause with its count, most frequent first. Cycles come last: the others cause them."""
    counts: Counter[Split] = Counter()
    has_clusters = any(graph.clusters for graph in report.graphs)
    for graph in report.graphs:
        for group in graph.left_out:
            count = group.between_count
            if not has_clusters and group.reason not in (LeftOut.BOUNDARY, LeftOut.UNUSED):
                count = len(group.nodes)  # there is nothing to stand between, yet a reason to give
            if count:
                split = Split(group.op, group.detail, reasons.left_out_remedy(group), "node")
                counts[split] += count
        for cut in graph.cuts:
            if cut.reason in reasons.SPLITTING_EDGE_REASONS:
                words, remedy = reasons.edge_words(cut.reason), reasons.edge_remedy(cut.reason)
                counts[Split(cut.op, words, remedy, "edge")] += cut.count
    cycle = reasons.edge_words(PATHEXISTS)
    return sorted(counts.most_common(), key=lambda item: item[0].reason == cycle)
