"""A strict reader of ngraph-bridge's placement log, such as its users have written."""

import re
from dataclasses import dataclass

_HISTOGRAM = r"(None|(?: \S+ -> \d+,)* \S+ -> \d+)"
_MORE = r"((?:, [A-Z]+: ?\d+)*)"  # reasons that ngraph-bridge did not have
_WHY = "NGTF_SUMMARY: Summary of reasons why a pair of edge connected {} did not merge"

# Each line in order: its key, its pattern, and whether it repeats.
_LINES = [
    ("start", "=============New sub-graph logs=============", False),
    ("not_supported", f"NGTF_SUMMARY: Op_not_supported: {_HISTOGRAM}", False),
    ("failed_confirmation", f"NGTF_SUMMARY: Op_failed_confirmation: {_HISTOGRAM}", False),
    ("failed_type", f"NGTF_SUMMARY: Op_failed_type_constraint: {_HISTOGRAM}", False),
    ("title", r"Encapsulate i->j: non contraction reason histogram \(.*\)", False),
    ("links", rf"(\d+)->(\d+): DEADNESS:(\d+), STATICINPUT:(\d+), PATHEXISTS:(\d+){_MORE}", True),
    ("title", _WHY.format("encapsulates"), False),
    ("linking", rf"NGTF_SUMMARY: (DEADNESS: \d+, STATICINPUT: \d+, PATHEXISTS: \d+{_MORE})", False),
    ("title", _WHY.format("clusters"), False),
    (
        "reasons",
        r"NGTF_SUMMARY: (NOTANOP: \d+, UNSUPPORTED: \d+, DEADNESS: \d+, SAMECLUSTER: \d+, "
        rf"STATICINPUT: \d+, PATHEXISTS: \d+{_MORE})",
        False,
    ),
    ("nodes", r"NGTF_SUMMARY: Number of nodes in the graph: (\d+)", False),
    (
        "marked",
        r"NGTF_SUMMARY: Number of nodes marked for clustering: (\d+) \((\d+)% of total nodes\)",
        False,
    ),
    (
        "assigned",
        r"NGTF_SUMMARY: Number of nodes assigned a cluster: (\d+) \((\d+)% of total nodes\) \t "
        r"\((\d+)% of nodes marked for clustering\) \t",
        False,
    ),
    ("clusters", r"NGTF_SUMMARY: Number of ngraph clusters :(\d+)", False),
    ("mean", r"NGTF_SUMMARY: Nodes per cluster: ([\d.]+)", False),
    ("sizes", r"NGTF_SUMMARY: Size of nGraph Cluster\[(\d+)\]:\t(\d+)", True),
    ("deassigned", f"NGTF_SUMMARY: Op_deassigned: {_HISTOGRAM}", False),
    ("places", r"OP_placement:\t(Host|nGraph\[\d+\])\t([^\t]+) \((\S+)\)", True),
    ("end", "=============Ending sub-graph logs=============", False),
    ("ours", r"(TCP_[A-Z]+: .*)", True),
]
_EDGE = re.compile(r"NONCONTRACTION: ([A-Z]+): (\S+)<(\S+)>\[(-?\d+)\] -> (\S+)<(\S+)>\[(-?\d+)\]")


@dataclass
class Block:
    fields: dict

    def __getitem__(self, key):
        return self.fields[key]

    def counts(self, key):
        """A histogram, or a line of reasons, as a dict."""
        pairs = re.findall(r"(\w+)(?: -> |: )(\d+)", self.fields[key][0])
        return {name: int(count) for name, count in pairs}


def parse_blocks(stdout):
    """One Block for each graph. Fails on a line that is out of place."""
    lines, blocks = [line for line in reversed(stdout.split("\n")) if line], []
    while lines:
        fields = {}
        for key, pattern, repeats in _LINES:
            found = []
            while lines and (repeats or not found) and (match := re.fullmatch(pattern, lines[-1])):
                found.append(match.groups())
                lines.pop()
            assert repeats or found, f"expected {pattern!r}, got {lines[-1:]}"
            fields[key] = found if repeats else found[0]
        blocks.append(Block(fields))
    return blocks


def parse_edges(stderr):
    lines = [line for line in stderr.split("\n") if line.startswith("NONCONTRACTION")]
    return [_EDGE.fullmatch(line).groups() for line in lines]
