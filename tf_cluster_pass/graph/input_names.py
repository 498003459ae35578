"""Reads the names by which a node gives its inputs.

A top-level graph has "node", "node:1" and "^node". A function has "node:output:1", and also
"node:output", which stands for every tensor of that output.
"""

from __future__ import annotations

from tf_cluster_pass.errors import did_you_mean
from tf_cluster_pass.graph.view import CONTROL, Graph

_MAX_SLOT_DIGITS = 9


def slot_number(text: str) -> int | None:
    is_number = text.isascii() and text.isdigit() and len(text) <= _MAX_SLOT_DIGITS
    return int(text) if is_number else None


def may_name_list(text: str) -> bool:
    return text.count(":") == 1


def spell_out(graph: Graph) -> dict[int, list[str]]:
    """For each node of a function that names a whole list, its inputs with one name a tensor."""
    return {
        node: [single for text in proto.input for single in _tensors_in(graph, text)]
        for node, proto in enumerate(graph.nodes)
        if any(map(may_name_list, proto.input))
    }


def _tensors_in(graph: Graph, text: str) -> list[str]:
    name, _, output = text.partition(":")
    ranges = graph.kind(graph.index[name]).output_ranges if name in graph.index else None
    if ranges is None or output not in ranges:
        return [text]
    return [f"{text}:{position}" for position in range(len(ranges[output]))]


class InputParser:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        # An unknown op's outputs have no known order, so they are numbered as they are met.
        self._unknown_slots: dict[int, dict[str, int]] = {}

    def parse(self, text: str, owner: int) -> tuple[int, int]:
        """The node and the slot that an input of `owner` comes from."""
        graph = self._graph
        name, _, output = text.removeprefix("^").partition(":")
        node = graph.index.get(name)
        if node is None:
            absent = f'there is no node "{name}".{did_you_mean(name, graph.index)}'
            raise graph.malformed(owner, f'takes the input "{text}", but {absent}')
        if text.startswith("^"):
            return node, CONTROL
        slot = slot_number(output) if graph.function is None else self._named_slot(node, output)
        if slot is None:
            absent = f'{graph.describe(node)} has no output "{output}".'
            raise graph.malformed(owner, f'takes the input "{text}", but {absent}')
        return node, slot

    def _named_slot(self, node: int, output: str) -> int | None:
        ranges = self._graph.kind(node).output_ranges
        if ranges is None and output.isidentifier():
            output += ":0"  # nothing says how long an unknown op's list is
        argument, _, digits = output.rpartition(":")
        position = slot_number(digits)
        if position is None or not argument:
            return position
        if ranges is None:
            known = self._unknown_slots.setdefault(node, {})
            return known.setdefault(output, len(known))
        slots = ranges.get(argument, ())
        return slots[position] if position < len(slots) else None
