"""The peak memory of `tf-cluster-pass rewrite`, against the size of the model's files.

    python benchmarks/file_memory.py [--frozen-mib 512] [--text-mib 64] [--variable-mib 4096]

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
from functools import partial
from pathlib import Path

MIB = 2**20
SMALL_MIB = 4
MAX_FROZEN_RATIO = 4.0
MAX_VARIABLE_RATIO = 1.05

Builder = Callable[[Path, int, int], None]


def frozen_graph(path: Path, size: int, layers: int, as_text: bool = False) -> None:
    import numpy as np
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        y = tf.compat.v1.placeholder(tf.float32, [], name="x")
        for _ in range(layers):
            y = tf.reduce_sum(y * tf.constant(np.arange(size // layers // 4, dtype=np.float32)))
    tf.io.write_graph(graph, str(path.parent), path.name, as_text=as_text)


def saved_model(path: Path, size: int, layers: int) -> None:
    import tensorflow as tf

    module = tf.Module()
    module.tables = [tf.Variable(tf.zeros([size // layers // 256, 64])) for _ in range(layers)]
    serve = tf.function(lambda ids: tf.add_n([tf.gather(table, ids) for table in module.tables]))
    signature = serve.get_concrete_function(tf.TensorSpec([8], tf.int32))
    tf.saved_model.save(module, str(path), signatures=signature)


def peak_of_rewrite(build: Builder, size: int, layers: int, backend: str) -> tuple[int, int]:
    """The peak, and the size of the file if the model is one."""
    folder = Path(tempfile.mkdtemp())
    try:
        # A child starts with its parent's peak, so this process must stay small.
        builder = multiprocessing.Process(target=build, args=(folder / "in", size, layers))
        builder.start()
        builder.join()
        file_bytes = (folder / "in").stat().st_size
        command = [sys.executable, "-m", "tf_cluster_pass", "rewrite", str(folder / "in")]
        command += ["-o", str(folder / "out"), "--backend", backend, "--strategy", "balance"]
        command += ["--device", "CPU:0=64GiB", "--device", "CPU:1=64GiB"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    finally:
        shutil.rmtree(folder)
    if status:
        sys.exit(f"The rewrite failed: {' '.join(command)}")
    return usage.ru_maxrss * 1024, file_bytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frozen-mib", type=int, default=512, help="0 skips frozen graphs")
    parser.add_argument("--text-mib", type=int, default=64, help="of weights; 0 skips text")
    parser.add_argument("--variable-mib", type=int, default=4096, help="0 skips the SavedModel")
    parser.add_argument("--backend", default="none")
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

    def peaks(build: Builder, mib: int, layers: int) -> list[tuple[int, int]]:
        sizes = (SMALL_MIB * MIB, mib * MIB)
        return [peak_of_rewrite(build, size, layers, arguments.backend) for size in sizes]

    is_met = True
    for form, build, mib, layers in (
        ("binary", frozen_graph, arguments.frozen_mib, 1),
        ("binary", frozen_graph, arguments.frozen_mib, 256),
        ("text", partial(frozen_graph, as_text=True), arguments.text_mib, 1),
    ):
        if mib:
            (small, small_file), (large, large_file) = peaks(build, mib, layers)
            ratio = (large - small) / (large_file - small_file)
            is_met &= ratio <= MAX_FROZEN_RATIO
            print(
                f"frozen graph, {large_file / MIB:.0f} MiB of {form} in {layers} constants: "
                f"{ratio:.2f}x the file on top of {small / MIB:.0f} MiB "
                f"(target {MAX_FROZEN_RATIO:.0f}x)"
            )
    if arguments.variable_mib:
        (small, _), (large, _) = peaks(saved_model, arguments.variable_mib, 16)
        is_met &= large / small <= MAX_VARIABLE_RATIO
        print(
            f"SavedModel, {arguments.variable_mib} MiB of variables: {large / MIB:.0f} MiB, "
            f"{large / small:.2f}x that with {SMALL_MIB} MiB (target 1x)"
        )
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
