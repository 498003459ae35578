"""How the pass's time and memory grow when a graph is ten times as large.

    python benchmarks/scaling.py [--nodes 100000] [--memory-check] [SHAPE ...]

Each size runs in a process of its own. Memory is the growth of its peak during the pass.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import tensorflow as tf
import workloads

import tf_cluster_pass as tcp

FLOAT = tf.float32.as_datatype_enum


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
        for op in ("Mul", "AddV2") * 20:
            value = self.op(op, value, weight)
        return value

    def function(self, value: str) -> str:
        function, last = self.graph.library.function.add(), "x"
        function.signature.name = f"f_{value}"
        function.signature.input_arg.add(name="x", type=FLOAT)
        function.signature.output_arg.add(name="y", type=FLOAT)
        for number in range(40):
            function.node_def.add(name=f"t{number}", op="Tanh", input=[last]).attr["T"].type = FLOAT
            last = f"t{number}:y:0"
        function.ret["y"] = last
        floats, named = {"list": {"type": [FLOAT]}}, {"func": {"name": function.signature.name}}
        return self.add("PartitionedCall", value, Tin=floats, Tout=floats, f=named)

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
    "loops": repeated(Builder.loop, 10),
    "variables": repeated(Builder.variable, 44),
    "functions": repeated(Builder.function, 41),
    "shared_constant": repeated(Builder.shared_constant, 101),
}


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(shape: str, nodes: int, memory_check: bool) -> list[float]:
    """Seconds, the memory that the pass added, and the whole process's peak."""
    options: dict[str, Any] = {"disabled_ops": [workloads.BARRIER], "memory_check": memory_check}
    tcp.optimize(SHAPES[shape](200), **options)  # pays for the imports
    graph = SHAPES[shape](nodes)
    before, start = memory_mib("VmRSS"), time.process_time()
    tcp.optimize(graph, **options)
    return [time.process_time() - start, memory_mib("VmHWM") - before, memory_mib("VmHWM")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--nodes", type=int, default=100_000, help="the smaller size")
    parser.add_argument("--memory-check", action="store_true")
    parser.add_argument("--once", action="store_true", help="measure one size in this process")
    arguments = parser.parse_args()
    for shape in arguments.shapes:
        if arguments.once:
            print(json.dumps(measure(shape, arguments.nodes, arguments.memory_check)))
            continue
        command = [sys.executable, __file__, shape, "--once"] + [
            "--memory-check"
        ] * arguments.memory_check
        small, large = (
            json.loads(
                subprocess.check_output([*command, f"--nodes={nodes}"], stderr=subprocess.DEVNULL)
            )
            for nodes in (arguments.nodes, 10 * arguments.nodes)
        )
        print(
            f"{shape:16} "
            f"time {small[0]:5.2f} s -> {large[0]:5.1f} s ({large[0] / small[0]:4.1f}x)   "
            f"memory {small[1]:4.0f} MiB -> {large[1]:4.0f} MiB ({large[1] / small[1]:4.1f}x)   "
            f"process {large[2]:4.0f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
