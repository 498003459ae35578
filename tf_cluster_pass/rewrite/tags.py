"""Writes and removes the `_ngraph_*` attributes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tf_cluster_pass import attributes
from tf_cluster_pass.analysis.static_inputs import static_slots
from tf_cluster_pass.graph.view import Graph
from tf_cluster_pass.plan import Plan
from tf_cluster_pass.tf_internals import GraphDef, NodeDef


def apply_tags(plan: Plan) -> None:
    for cluster in plan.clusters:
        graph = plan.program.graphs[cluster.graph]
        tag(graph, graph.nodes, cluster.nodes, cluster.id, cluster.backend)


def tag(
    graph: Graph,
    protos: Sequence[NodeDef],
    nodes: Iterable[int],
    cluster: int | None,
    backend: str = "none",
) -> None:
    """Tags `nodes` in `protos`, which are the graph's own or a copy. No cluster only marks them."""
    encoded: dict[int, bytes] = {}  # merging bytes is three times as fast as setting attributes
    for node in nodes:
        kind = graph.kind_of.item(node)
        if kind not in encoded:
            encoded[kind] = _encode(cluster, backend, static_slots(graph.kinds[kind]))
        protos[node].MergeFromString(encoded[kind])


def _encode(cluster: int | None, backend: str, static_inputs: list[int]) -> bytes:
    tags = NodeDef()
    tags.attr[attributes.MARKED].b = True
    if cluster is not None:
        tags.attr[attributes.CLUSTER].i = cluster
    if static_inputs:
        tags.attr[attributes.STATIC_INPUTS].list.i[:] = static_inputs
    if backend != "none":
        tags.attr[attributes.BACKEND].s = backend.encode()
    return bytes(tags.SerializeToString())


def remove_tags(graph_def: GraphDef) -> None:
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        for node in nodes:
            held = node.attr
            if attributes.MARKED in held or attributes.CLUSTER in held:
                for name in attributes.TAGS:
                    if name in held:
                        del held[name]
