"""Keeps a cluster's call working in a loop of Switch and Merge nodes that is inlined later.

When TensorFlow inlines a function, it makes each call in it that has no control input wait for the
start of the function. For a call inside such a loop that edge crosses frames, and the graph fails.

1. In a loop that has this form already, each call waits for an Identity of its first input.
2. Grappler gives a While this form, and drops that wait. So it must not optimise a function with
   such a loop, or any caller of it, on its own. It still optimises the graph that they end up in.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from tf_cluster_pass.graph import ops
from tf_cluster_pass.graph.calls import functions_named
from tf_cluster_pass.graph.read import functions_of
from tf_cluster_pass.rewriting.encapsulate import marks
from tf_cluster_pass.tf_internals import GraphDef


def protect_loops(graph_def: GraphDef) -> None:
    library = functions_of(graph_def)
    bodies = {name: function.node_def for name, function in library.items()}
    for nodes in filter(_has_frames, (graph_def.node, *bodies.values())):
        _anchor_calls(nodes)

    callers: dict[str, list[str]] = {}
    for name, nodes in bodies.items():
        for callee in library.keys() & functions_named(nodes):
            callers.setdefault(callee, []).append(name)
    holders = {name for name, nodes in bodies.items() if any(map(marks.is_cluster_call, nodes))}
    holders = _with_callers(holders, callers)
    looping = {name for name in holders if _loops_over(bodies[name], holders)}
    for name in _with_callers(looping, callers):
        marks.shield(library[name])


def _has_frames(nodes: Any) -> bool:
    return any(node.op in ops.ENTERS for node in nodes)


def _anchor_calls(nodes: Any) -> None:
    for call in [node for node in nodes if marks.is_cluster_call(node)]:
        if call.input and not call.input[-1].startswith("^"):
            anchor = nodes.add(
                name=f"{call.name}/{marks.ANCHOR}", op="Identity", device=call.device
            )
            anchor.input.append(call.input[0])
            anchor.attr["T"].type = call.attr["Tin"].list.type[0]
            call.input.append(f"^{anchor.name}")


def drop_anchors(nodes: Any, only: Container[int] | None) -> None:
    anchors = set()
    for call in filter(marks.is_cluster_call, nodes):
        anchor = f"{call.name}/{marks.ANCHOR}"
        is_chosen = only is None or call.attr[marks.CALL_OF].i in only
        if is_chosen and call.input[-1:] == [f"^{anchor}"]:
            del call.input[-1]
            anchors.add(anchor)
    if anchors:
        nodes.sort(key=lambda node: node.name in anchors)
        del nodes[-len(anchors) :]


def _loops_over(nodes: Any, functions: set[str]) -> bool:
    loops = (node for node in nodes if node.op in ops.WHILES)
    return _has_frames(nodes) or not functions.isdisjoint(functions_named(loops))


def _with_callers(names: set[str], callers: Mapping[str, list[str]]) -> set[str]:
    found, pending = set(names), list(names)
    while pending:
        new = set(callers.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
