"""What the live pass adds to a model's first call, tracing included, and to its later calls.

    python benchmarks/live_overhead.py [--model resnet50] [--rounds 5]

A first call is timed once in a new process, because much of it happens only once. Processes with
and without the pass take turns. Later calls alternate in one process, between a function that
went through the pass and one that did not. Targets: at most 1.25x, and no difference above noise.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

FIRST_CALL_TARGET = 1.25
LATER_CALLS = 60


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def new_calls(name: str) -> Callable[[], Callable[[], Any]]:
    """Builds the model. Each result of the returned function traces it anew."""
    import tensorflow as tf
    import workloads

    model, example = workloads.build_model(name)
    batch = tf.constant(example)

    def new_call() -> Callable[[], Any]:
        function = tf.function(lambda x: model(x, training=False))
        return lambda: function(batch).numpy()

    return new_call


def check_that_it_ran() -> None:
    import tf_cluster_pass as tcp

    if not any(graph.clusters for report in tcp.reports() for graph in report.graphs):
        raise SystemExit("The live pass made no cluster, so there is nothing to measure.")


def first_call(name: str, is_on: bool) -> dict[str, float]:
    import tf_cluster_pass as tcp

    call = new_calls(name)()
    enable = seconds_of(lambda: tcp.enable()) if is_on else 0.0
    first = seconds_of(call)
    if is_on:
        check_that_it_ran()
    return {"enable": enable, "first": first}


def later_calls(name: str) -> dict[str, float]:
    """Median seconds. "again" is a second function without the pass: it shows the noise."""
    import numpy as np

    import tf_cluster_pass as tcp

    new_call = new_calls(name)
    calls = {"off": new_call(), "again": new_call(), "on": new_call()}
    expected = calls["off"]()
    calls["again"]()
    tcp.enable()
    np.testing.assert_allclose(calls["on"](), expected, rtol=1e-5, atol=1e-6)
    check_that_it_ran()
    times = [{key: seconds_of(call) for key, call in calls.items()} for _ in range(LATER_CALLS)]
    return {key: statistics.median(turn[key] for turn in times) for key in calls}


def in_new_process(name: str, part: str) -> dict[str, float]:
    command = [sys.executable, __file__, "--model", name, "--part", part]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return dict(json.loads(done.stdout.splitlines()[-1]))


def compare(name: str, rounds: int) -> bool:
    pairs = [(in_new_process(name, "off"), in_new_process(name, "on")) for _ in range(rounds)]
    off, on = (statistics.median(pair[side]["first"] for pair in pairs) for side in (0, 1))
    ratios = sorted(pair[1]["first"] / pair[0]["first"] for pair in pairs)
    ratio = statistics.median(ratios)
    later = in_new_process(name, "later")
    print(f"{name}, without and with the live pass")
    print(
        f"first call   {off:7.3f} s  {on:7.3f} s   {ratio:.2f}x "
        f"(rounds {ratios[0]:.2f}x to {ratios[-1]:.2f}x; target {FIRST_CALL_TARGET}x)"
    )
    print(
        f"later calls  {later['off']:7.4f} s  {later['on']:7.4f} s   "
        f"{later['on'] / later['off']:.3f}x (two without it: {later['again'] / later['off']:.3f}x)"
    )
    print(f"enable(), once: {statistics.median(pair[1]['enable'] for pair in pairs):.3f} s")
    return ratio <= FIRST_CALL_TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="resnet50", help="a model of workloads.py")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--part", choices=("off", "on", "later"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part is None:
        return 0 if compare(arguments.model, arguments.rounds) else 1
    if arguments.part == "later":
        print(json.dumps(later_calls(arguments.model)))
    else:
        print(json.dumps(first_call(arguments.model, arguments.part == "on")))
    return 0


if __name__ == "__main__":
    sys.exit(main())
