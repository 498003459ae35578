"""Builds the view of a proto, and refuses one whose edges make no sense."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from tf_cluster_pass.arrays import IntArray, indices, ints
from tf_cluster_pass.errors import MalformedGraphError, did_you_mean
from tf_cluster_pass.graph.dtypes import dtype_name
from tf_cluster_pass.graph.kinds import REFERENCE_OFFSET, KindTable
from tf_cluster_pass.graph.view import CONTROL, MAIN, Graph
from tf_cluster_pass.tf_internals import FunctionDef, GraphDef, NodeDef

Functions = Mapping[str, FunctionDef]

_NO_EDGES = ints([])
_MAX_SLOT_DIGITS = 9


def functions_of(graph_def: GraphDef) -> dict[str, FunctionDef]:
    functions: dict[str, FunctionDef] = {}
    for function in graph_def.library.function:
        name = function.signature.name
        if functions.setdefault(name, function) is not function and functions[name] != function:
            raise MalformedGraphError(
                f'Function names must be unique: expected 1 function "{name}", found 2.',
                node=name,
            )
    return functions


def read_graph(graph_def: GraphDef, functions: Functions | None = None) -> Graph:
    """The top-level graph. The view shares the proto's nodes, and never changes them."""
    functions = functions_of(graph_def) if functions is None else functions
    return _connect(_unconnected(MAIN, list(graph_def.node), functions))


def read_function(function: FunctionDef, functions: Functions) -> Graph:
    """A function's body, with a node for each argument and each result."""
    signature, own = function.signature, len(function.node_def)
    nodes = list(function.node_def)
    for position, argument in enumerate(signature.input_arg):
        nodes.append(_boundary_node("_Arg", argument.name, argument.type, position))
    first_result = len(nodes)
    for position, result in enumerate(signature.output_arg):
        if result.name not in function.ret:
            raise MalformedGraphError(
                f'Function "{signature.name}" declares the result "{result.name}", '
                "but does not say which tensor that is.",
                node=result.name,
            )
        # The suffix is TensorFlow's own. A result often has the name of a node or an argument.
        nodes.append(_boundary_node("_Retval", f"{result.name}_RetVal", result.type, position))
        nodes[-1].input.append(function.ret[result.name])
    graph = replace(
        _unconnected(signature.name, nodes, functions, named=first_result),
        function=function,
        arguments=range(own, first_result),
        results=range(first_result, len(nodes)),
    )
    for name in function.control_ret.values():
        if name not in graph.index:
            raise MalformedGraphError(
                f'Function "{signature.name}" must run the node "{name}", which it does not have.',
                node=name,
            )
    control_results = sorted(graph.index[name] for name in function.control_ret.values())
    return _connect(replace(graph, control_results=tuple(control_results)))


def _boundary_node(op: str, name: str, dtype: int, position: int) -> NodeDef:
    node = NodeDef(name=name, op=op)
    node.attr["T"].type = dtype
    node.attr["index"].i = position
    return node


def _unconnected(
    name: str, nodes: Sequence[NodeDef], functions: Functions, named: int | None = None
) -> Graph:
    names = [node.name for node in nodes]
    unique = names[:named]
    index = dict(zip(unique, range(len(unique)), strict=True))
    if len(index) < len(unique):
        twice, count = Counter(unique).most_common(1)[0]
        place = "" if named is None else f' in function "{name}"'
        raise MalformedGraphError(
            f'Node names must be unique: expected 1 node "{twice}"{place}, found {count}.',
            node=twice,
        )
    table = KindTable(functions)
    kind_of = ints([table.number(node, node.op) for node in nodes])
    edges = (_NO_EDGES, _NO_EDGES, _NO_EDGES, _NO_EDGES)
    return Graph(name, nodes, names, index, table.kinds, kind_of, *edges)


def _connect(graph: Graph) -> Graph:
    inputs = [node.input[:] for node in graph.nodes]
    counts = ints([len(names) for names in inputs])
    texts = list(chain.from_iterable(inputs))
    target = np.repeat(np.arange(len(graph), dtype=np.int64), counts)
    # Most inputs are a bare node name. Only the others are parsed.
    find = graph.index.get
    source = ints([find(text, -1) for text in texts])
    slot = np.zeros(len(texts), dtype=np.int64)
    unparsed = indices(source < 0)
    if unparsed:
        parser = _InputParser(graph)
        owners = target[unparsed].tolist()
        pairs = ints([parser.parse(texts[e], n) for e, n in zip(unparsed, owners, strict=True)])
        source[unparsed], slot[unparsed] = pairs[:, 0], pairs[:, 1]
    position = np.arange(len(texts)) - np.repeat(np.cumsum(counts) - counts, counts)
    target_slot = np.where(slot == CONTROL, CONTROL, position)
    graph = replace(graph, source=source, source_slot=slot, target=target, target_slot=target_slot)
    _check_inputs(graph)
    _check_outputs(graph)
    _check_dtypes(graph)
    return graph


class _InputParser:
    """Reads "^node", "node:1" and, in a function, "node:output:1" or "node:output"."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # An unknown op's outputs have no known order, so they are numbered as they are met.
        self._unknown_slots: dict[int, dict[str, int]] = {}

    def parse(self, text: str, owner: int) -> tuple[int, int]:
        graph = self._graph
        name, _, output = text.removeprefix("^").partition(":")
        node = graph.index.get(name)
        if node is None:
            raise MalformedGraphError(
                f'Node {graph.describe(owner)} takes the input "{text}", but there is no node '
                f'"{name}".{did_you_mean(name, graph.index)}',
                node=graph.names[owner],
            )
        if text.startswith("^"):
            return node, CONTROL
        slot = self._slot(node, output)
        if slot is None:
            raise MalformedGraphError(
                f'Node {graph.describe(owner)} takes the input "{text}", but '
                f'{graph.describe(node)} has no output "{output}".',
                node=graph.names[owner],
            )
        return node, slot

    def _slot(self, node: int, output: str) -> int | None:
        ranges = self._graph.kind(node).output_ranges
        if self._graph.function is None:
            if ":" in output:
                return None
        elif ranges and len(ranges.get(output, ())) == 1:
            return ranges[output][0]
        argument, _, number = output.rpartition(":")
        if not (number.isascii() and number.isdigit() and len(number) <= _MAX_SLOT_DIGITS):
            return None
        if not argument:
            return int(number)
        if ranges is None:
            slots = self._unknown_slots.setdefault(node, {})
            return slots.setdefault(output, len(slots))
        slots_of_argument = ranges.get(argument, range(0))
        return slots_of_argument[int(number)] if int(number) < len(slots_of_argument) else None


def _declared_counts(graph: Graph, side: str) -> IntArray:
    """Each node's number of inputs or outputs; -1 when its op is unknown."""
    counts = [len(getattr(kind, side)) if kind.definition else -1 for kind in graph.kinds]
    return ints(counts)[graph.kind_of]


def _check_inputs(graph: Graph) -> None:
    is_data = graph.source_slot != CONTROL
    actual = np.bincount(graph.target[is_data], minlength=len(graph))
    for node in graph.target[graph.target_slot >= actual[graph.target]][:1].tolist():
        raise MalformedGraphError(
            f"Node {graph.describe(node)} lists a control input before a data input: expected "
            "the control inputs last.",
            node=graph.names[node],
        )
    expected = _declared_counts(graph, "inputs")
    for node in indices((expected >= 0) & (expected != actual))[:1]:
        raise MalformedGraphError(
            f"Node {graph.describe(node)} has the wrong number of inputs: "
            f"expected {expected[node]}, got {actual[node]}.",
            node=graph.names[node],
        )


def _check_outputs(graph: Graph) -> None:
    available = _declared_counts(graph, "outputs")[graph.source]
    for edge in indices((available >= 0) & (graph.source_slot >= available))[:1]:
        node, count = int(graph.target[edge]), available[edge]
        expected = f"expected an index from 0 to {count - 1}" if count else "it has no outputs"
        raise MalformedGraphError(
            f"Node {graph.describe(node)} takes output {graph.source_slot[edge]} of "
            f"{graph.describe(int(graph.source[edge]))}: {expected}.",
            node=graph.names[node],
        )


def _check_dtypes(graph: Graph) -> None:
    given, expected = graph.edge_dtype % REFERENCE_OFFSET, graph.expected_dtype % REFERENCE_OFFSET
    for edge in indices((expected != 0) & (given != expected))[:1]:
        node = int(graph.target[edge])
        raise MalformedGraphError(
            f"Input {graph.target_slot[edge]} of node {graph.describe(node)} has the wrong type: "
            f"expected {dtype_name(expected[edge])}, got {dtype_name(given[edge])} from "
            f'"{graph.names[graph.source[edge]]}".',
            node=graph.names[node],
        )
