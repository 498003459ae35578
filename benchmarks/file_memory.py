"""The peak memory of `tf-cluster-pass rewrite`, against the size of the model's files.

    python benchmarks/file_memory.py [--frozen-mib 512] [--variable-mib 4096]

Each rewrite runs in a process of its own, and is compared with that of a 4 MiB model of the same
form. Needs free temporary space of twice the larger size, and Linux.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

MIB = 2**20
SMALL_MIB = 4
MAX_FROZEN_RATIO = 4.0
MAX_VARIABLE_RATIO = 1.05

Builder = Callable[[Path, int, int], None]


def frozen_graph(path: Path, size: int, layers: int) -> None:
    import numpy as np
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        y = tf.compat.v1.placeholder(tf.float32, [], name="x")
        for _ in range(layers):
            y = tf.reduce_sum(y * tf.constant(np.arange(size // layers // 4, dtype=np.float32)))
    path.write_bytes(graph.as_graph_def().SerializeToString())


def saved_model(path: Path, size: int, layers: int) -> None:
    import tensorflow as tf

    module = tf.Module()
    module.tables = [tf.Variable(tf.zeros([size // layers // 256, 64])) for _ in range(layers)]
    serve = tf.function(lambda ids: tf.add_n([tf.gather(table, ids) for table in module.tables]))
    signature = serve.get_concrete_function(tf.TensorSpec([8], tf.int32))
    tf.saved_model.save(module, str(path), signatures=signature)


def peak_of_rewrite(build: Builder, size: int, layers: int, backend: str) -> int:
    folder = Path(tempfile.mkdtemp())
    try:
        # A child starts with its parent's peak, so this process must stay small.
        builder = multiprocessing.Process(target=build, args=(folder / "in", size, layers))
        builder.start()
        builder.join()
        command = [sys.executable, "-m", "tf_cluster_pass", "rewrite", str(folder / "in")]
        command += ["-o", str(folder / "out"), "--backend", backend, "--strategy", "balance"]
        command += ["--device", "CPU:0=64GiB", "--device", "CPU:1=64GiB"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    finally:
        shutil.rmtree(folder)
    if status:
        sys.exit(f"The rewrite failed: {' '.join(command)}")
    return usage.ru_maxrss * 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frozen-mib", type=int, default=512, help="0 skips frozen graphs")
    parser.add_argument("--variable-mib", type=int, default=4096, help="0 skips the SavedModel")
    parser.add_argument("--backend", default="none")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    def peaks(build: Builder, mib: int, layers: int) -> list[int]:
        sizes = (SMALL_MIB * MIB, mib * MIB)
        return [peak_of_rewrite(build, size, layers, arguments.backend) for size in sizes]

    is_met = True
    for layers in (1, 256) if arguments.frozen_mib else ():
        small, large = peaks(frozen_graph, arguments.frozen_mib, layers)
        ratio = (large - small) / ((arguments.frozen_mib - SMALL_MIB) * MIB)
        is_met &= ratio <= MAX_FROZEN_RATIO
        print(
            f"frozen graph, {arguments.frozen_mib} MiB in {layers} constants: {ratio:.2f}x the "
            f"file on top of {small / MIB:.0f} MiB (target {MAX_FROZEN_RATIO:.0f}x)"
        )
    if arguments.variable_mib:
        small, large = peaks(saved_model, arguments.variable_mib, 16)
        is_met &= large / small <= MAX_VARIABLE_RATIO
        print(
            f"SavedModel, {arguments.variable_mib} MiB of variables: {large / MIB:.0f} MiB, "
            f"{large / small:.2f}x that with {SMALL_MIB} MiB (target 1x)"
        )
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
