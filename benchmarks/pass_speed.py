"""The pass's own time, beside the time that XLA logs for its clustering pass on the same graph.

    python benchmarks/pass_speed.py [--models FOLDER] [NAME ...]

A name is a graph or a model of workloads.py. A model is frozen first, so that both passes see the
same nodes. Each figure is the best of several runs.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import tensorflow as tf
import workloads

import tf_cluster_pass as tcp

TARGETS = {"layered_100000": 2.0, "wide_10000": 0.5, "wide_100000": 0.2}  # our time over XLA's
MODELS = ("mobilenet_v2", "resnet50", "transformer")

# Grappler is off so that XLA sees the graph as it is. The run is cut short once the time is logged.
_XLA_PROGRAM = """
import sys, tensorflow as tf
graph_def = tf.compat.v1.GraphDef.FromString(open(sys.argv[1], "rb").read())
config = tf.compat.v1.ConfigProto()
config.graph_options.rewrite_options.disable_meta_optimizer = True
config.graph_options.optimizer_options.opt_level = -1
with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
    tf.import_graph_def(graph_def, name="")
    session.run(sys.argv[2])
"""
_XLA_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "0",
    "TF_CPP_VMODULE": "mark_for_compilation_pass=1",
    "TF_XLA_FLAGS": "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit",
}
_XLA_LINE = re.compile(r"MarkForCompilationPassImpl::Run time: ([\d.]+) (us|ms|s|min)")
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}


def xla_seconds(path: Path, fetch: str) -> float:
    command = [sys.executable, "-c", _XLA_PROGRAM, str(path), fetch]
    environment = {**os.environ, **_XLA_ENVIRONMENT}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            if logged := _XLA_LINE.search(line):
                process.kill()
                return float(logged[1]) * _SECONDS[logged[2]]
    raise SystemExit(f"XLA logged no time for {path.name}")


def our_seconds(graph_def: Any, fetch: str, memory_check: bool) -> float:
    optimize, start = tcp.optimize, time.perf_counter()
    optimize(
        graph_def, fetches=[fetch], disabled_ops=[workloads.BARRIER], memory_check=memory_check
    )
    return time.perf_counter() - start


def load(name: str, models: Path) -> tuple[Any, str]:
    """A GraphDef, and the tensor to fetch."""
    if name not in workloads.MODELS:
        return workloads.build_graph(name), "y:0"
    if not (models / name).exists():
        workloads.export_model(name, models)
    frozen = workloads.freeze(tf.saved_model.load(str(models / name)))
    return frozen.graph.as_graph_def(), frozen.outputs[0].name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*workloads.GRAPHS, *MODELS])
    parser.add_argument("--models", type=Path, help="a folder that workloads.py has filled")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    print("graph              nodes       XLA      ours   ratio  target  with memory check")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names:
            graph_def, fetch = load(name, arguments.models or Path(scratch))
            path = Path(scratch, f"{name}.pb")
            path.write_bytes(graph_def.SerializeToString())
            runs = [
                (
                    xla_seconds(path, fetch),
                    our_seconds(graph_def, fetch, memory_check=False),
                    our_seconds(graph_def, fetch, memory_check=True),
                )
                for _ in range(arguments.runs)
            ]
            xla, ours, checked = map(min, zip(*runs, strict=True))
            print(
                f"{name:16}{len(graph_def.node):8}{xla:9.3f}s{ours:9.3f}s{ours / xla:8.2f}"
                f"{TARGETS.get(name, '-'):>8}{checked:18.3f}s",
                flush=True,
            )


if __name__ == "__main__":
    main()
