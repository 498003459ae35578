"""How the pass's time and memory grow when a graph is ten times as large.

    python benchmarks/scaling.py [--nodes 100000] [--memory-check] [SHAPE ...]

Each measurement has a process of its own. Time is CPU time, and memory is the growth of the peak
during the pass. The smaller size is over in a second or two and varies most, so it is the median of
three. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import tensorflow as tf
import workloads

import tf_cluster_pass as tcp

MAX_GROWTH = 13
MAX_PROCESS_MIB = 4096
MAX_SECONDS = 10  # for 100,000 nodes, or fewer

FLOAT, BOOL = tf.float32.as_datatype_enum, tf.bool.as_datatype_enum
FLOATS = {"list": {"type": [FLOAT]}}


class Builder:
    """A graph of float scalars, grown one repeating piece at a time."""

    def __init__(self) -> None:
        self.graph = tf.compat.v1.GraphDef(versions={"producer": 1087})
        self.x = self.add("Placeholder", dtype={"type": FLOAT}, shape={"shape": {}})
        value = {"tensor": tf.make_tensor_proto(1.0)}
        self.constant = self.add("Const", dtype={"type": FLOAT}, value=value)

    def add(self, op: str, *inputs: str, **attributes: dict[str, Any]) -> str:
        node = self.graph.node.add(name=f"n{len(self.graph.node)}", op=op, input=inputs)
        for key, value in attributes.items():
            node.attr[key].CopyFrom(tf.compat.v1.AttrValue(**value))
        return str(node.name)

    def op(self, op: str, *inputs: str, **attributes: dict[str, Any]) -> str:
        return self.add(op, *inputs, T={"type": FLOAT}, **attributes)

    def cond(self, value: str) -> str:
        switch = self.op("Switch", value, self.op("Less", value, self.constant))
        sides = (self.op("Neg", self.op("Tanh", f"{switch}:{side}")) for side in (0, 1))
        return self.op("Merge", *sides, N={"i": 2})

    def loop(self, value: str) -> str:
        frame = {"s": value.encode()}
        limit = self.op("Enter", self.constant, frame_name=frame, is_constant={"b": True})
        merge = self.op("Merge", self.op("Enter", value, frame_name=frame), N={"i": 2})
        merge_node = self.graph.node[-1]
        switch = self.op("Switch", merge, self.add("LoopCond", self.op("Less", merge, limit)))
        following = self.op("AddV2", self.op("Abs", f"{switch}:1"), limit)
        merge_node.input.append(self.op("NextIteration", following))
        return self.op("Exit", switch)

    def variable(self, value: str) -> str:
        dtype, name = {"type": FLOAT}, {"s": value.encode()}
        handle = self.add("VarHandleOp", dtype=dtype, shape={"shape": {}}, shared_name=name)
        self.add("AssignVariableOp", handle, self.op("Neg", self.constant), dtype=dtype)
        weight = self.add("ReadVariableOp", handle, dtype=dtype)
        for op in ("Mul", "AddV2") * 3:
            value = self.op(op, value, weight)
        return value

    def function(self, value: str) -> str:
        body = self._define(f"f_{value}", ["Tanh"] * 40)
        return self.add("PartitionedCall", value, Tin=FLOATS, Tout=FLOATS, f=body)

    def functional_cond(self, value: str) -> str:
        """TF2's form, in which each side is a library function and stays a graph of its own."""
        sides = {
            side: self._define(f"{side}_{value}", ["Tanh", "Neg"] * 10)
            for side in ("then_branch", "else_branch")
        }
        types = {"Tcond": {"type": BOOL}, "Tin": FLOATS, "Tout": FLOATS}
        flag, lowered = self.op("Less", value, self.constant), {"b": True}
        return self.add(
            "StatelessIf", flag, value, _lower_using_switch_merge=lowered, **sides, **types
        )

    def _define(self, name: str, ops: list[str]) -> dict[str, Any]:
        """Adds a function that applies `ops` in turn. Returns the attribute that names it."""
        function, last = self.graph.library.function.add(), "x"
        function.signature.name = name
        function.signature.input_arg.add(name="x", type=FLOAT)
        function.signature.output_arg.add(name="y", type=FLOAT)
        for number, op in enumerate(ops):
            function.node_def.add(name=f"t{number}", op=op, input=[last]).attr["T"].type = FLOAT
            last = f"t{number}:y:0"
        function.ret["y"] = last
        return {"func": {"name": name}}

    def shared_constant(self, value: str) -> str:
        for _ in range(100):
            value = self.op("Maximum", value, self.constant)
        return self.op(workloads.BARRIER, value)


def repeated(piece: Callable[[Builder, str], str], piece_size: int) -> Callable[[int], Any]:
    def build(nodes: int) -> Any:
        builder = Builder()
        value = builder.x
        for _ in range(nodes // piece_size):
            value = piece(builder, value)
        return builder.graph

    return build


SHAPES: dict[str, Callable[[int], Any]] = {
    "layered": lambda nodes: workloads.build_graph(f"layered_{nodes}"),
    "wide": lambda nodes: workloads.build_graph(f"wide_{nodes}"),
    "conds": repeated(Builder.cond, 7),
    "functional_conds": repeated(Builder.functional_cond, 42),
    "loops": repeated(Builder.loop, 10),
    "variables": repeated(Builder.variable, 10),
    "functions": repeated(Builder.function, 41),
    "shared_constant": repeated(Builder.shared_constant, 101),
}


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


class Cost(NamedTuple):
    seconds: float
    added_mib: float
    process_mib: float


def measure(shape: str, nodes: int, memory_check: bool) -> Cost:
    options: dict[str, Any] = {"disabled_ops": [workloads.BARRIER], "memory_check": memory_check}
    tcp.optimize(SHAPES[shape](200), **options)  # pays for the imports
    graph = SHAPES[shape](nodes)
    before, start = memory_mib("VmRSS"), time.process_time()
    tcp.optimize(graph, **options)
    return Cost(time.process_time() - start, memory_mib("VmHWM") - before, memory_mib("VmHWM"))


def measure_apart(shape: str, nodes: int, memory_check: bool, runs: int) -> Cost:
    command = [sys.executable, __file__, shape, "--once", f"--nodes={nodes}"]
    command += ["--memory-check"] if memory_check else []
    outputs = (subprocess.check_output(command, stderr=subprocess.DEVNULL) for _ in range(runs))
    return Cost(*map(statistics.median, zip(*map(json.loads, outputs), strict=True)))


def report_growth(shape: str, nodes: int, memory_check: bool) -> bool:
    """Prints one row. True if it meets the targets."""
    small = measure_apart(shape, nodes, memory_check, runs=3)
    large = measure_apart(shape, 10 * nodes, memory_check, runs=1)
    slower, larger = large.seconds / small.seconds, large.added_mib / max(small.added_mib, 1)
    print(
        f"{shape:17}time {small.seconds:5.2f} s -> {large.seconds:5.1f} s ({slower:4.1f}x)   "
        f"memory {small.added_mib:4.0f} MiB -> {large.added_mib:4.0f} MiB ({larger:4.1f}x)   "
        f"process {large.process_mib:4.0f} MiB",
        flush=True,
    )
    is_quick = small.seconds < MAX_SECONDS * max(nodes / 100_000, 1)
    return is_quick and max(slower, larger) <= MAX_GROWTH and large.process_mib < MAX_PROCESS_MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--nodes", type=int, default=100_000, help="the smaller size")
    parser.add_argument("--memory-check", action="store_true")
    parser.add_argument("--once", action="store_true", help="measure one size in this process")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f'there is no shape "{min(unknown)}": expected one of {", ".join(SHAPES)}')
    size = arguments.nodes, arguments.memory_check
    if arguments.once:
        for shape in arguments.shapes:
            print(json.dumps(measure(shape, *size)))
        return 0
    are_met = [report_growth(shape, *size) for shape in arguments.shapes]
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    sys.exit(main())
