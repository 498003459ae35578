"""Has stock TensorFlow compile a cluster with XLA.

TensorFlow compiles the nodes that share a value of `_XlaCluster`. Unlike `_XlaMustCompile`, that
keeps its own fallback and its limit on compiles. Live, we label a cluster's nodes. In a saved model
Grappler would tear such a group apart, so the label goes on one call:

    cluster function:  variable reads -> call with _XlaCluster -> compiled function

The cluster function is never inlined, so two uses of one model cannot fall into one group. Variable
reads stay outside of XLA, which takes no variable from another device.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tf_cluster_pass.analysis.colocation import CLASS_ATTRIBUTE, CLASS_PREFIX
from tf_cluster_pass.graph.kinds import RESOURCE
from tf_cluster_pass.graph.read import read_function
from tf_cluster_pass.graph.view import Graph
from tf_cluster_pass.rewrite.encapsulate import Part, encapsulate, marks
from tf_cluster_pass.rewrite.unfuse import unfuse
from tf_cluster_pass.tf_internals import FunctionDef, GraphDef, NodeDef

GROUP = "_XlaCluster"
_LIVE_PREFIX = b"tcp_cluster_"


def compiled_nodes(graph: Graph, nodes: Sequence[int]) -> list[int]:
    """A cluster without the reads that wait for nothing in it."""
    members = set(nodes)
    return [
        node
        for node in nodes
        if graph.ops[node] != "ReadVariableOp" or not members.isdisjoint(graph.producers[node])
    ]


def compile_function(
    graph_def: GraphDef, function: FunctionDef, part: Part, library: Mapping[str, FunctionDef]
) -> None:
    body = read_function(function, library)
    nodes = compiled_nodes(body, range(body.own_count))
    if not nodes:
        return
    (inner,) = encapsulate(graph_def, body, [Part(part.cluster, part.backend, nodes)])
    inner.attr[marks.UNOPTIMISED].b = True
    call = next(node for node in function.node_def if marks.is_cluster_call(node))
    call.attr[GROUP].s = f"cluster_{part.cluster}".encode()
    handles = [k for k, dtype in enumerate(call.attr["Tin"].list.type) if dtype == RESOURCE]
    if handles:
        # A loop reads its variables itself. It goes wherever the loader has put them.
        call.device = ""
        call.attr[CLASS_ATTRIBUTE].list.s.append(f"{CLASS_PREFIX}{call.input[handles[0]]}".encode())


def shield(function: FunctionDef) -> None:
    """In a session, Grappler would lower the body's loops and fuse its ops beyond XLA's reach."""
    if function.node_def and marks.UNOPTIMISED not in function.attr:
        function.attr[marks.UNOPTIMISED].b = True
        function.node_def[0].attr[marks.SHIELDED].b = True


def bodies_of(node: NodeDef) -> list[str]:
    values = (node.attr[name] for name in sorted(node.attr))
    named = (value.list.func if value.HasField("list") else [value.func] for value in values)
    return [function.name for functions in named for function in functions if function.name]


def label_groups(graph: Graph, parts: Iterable[Part]) -> None:
    for part in parts:
        for node in compiled_nodes(graph, part.nodes):
            graph.nodes[node].attr[GROUP].s = _LIVE_PREFIX + str(part.cluster).encode()


def unfuse_groups(graph_def: GraphDef) -> None:
    """XLA has no kernels for the ops that Grappler fuses."""
    unfuse(graph_def, _is_labelled)


def remove_labels(graph_def: GraphDef) -> None:
    """Undoes `label_groups`: Grappler's passes since then may have changed the groups."""
    for node in graph_def.node:
        if _is_labelled(node):
            del node.attr[GROUP]


def _is_labelled(node: NodeDef) -> bool:
    return GROUP in node.attr and bool(node.attr[GROUP].s.startswith(_LIVE_PREFIX))
