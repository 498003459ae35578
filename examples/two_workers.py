"""Runs a model on two workers, neither of which could hold it alone.

    python examples/two_workers.py

Both workers are started on this machine, with 64 MiB each. On real machines, start one
`tf-cluster-pass worker` on each, and give `tcp.load` their addresses.
"""

from __future__ import annotations

import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import tensorflow as tf

import tf_cluster_pass as tcp

LAYERS, WIDTH = 20, 1024  # 80 MiB of weights
WORKER_MEMORY = "64MiB"


def save_model(folder: str, x: tf.Tensor) -> tf.Tensor:
    """Saves a stack of dense layers, and returns its output for `x`."""
    model = tf.Module()
    model.kernels = [
        tf.Variable(tf.random.stateless_normal([WIDTH, WIDTH], [layer, 0], stddev=WIDTH**-0.5))
        for layer in range(LAYERS)
    ]

    def predict(x: tf.Tensor) -> tf.Tensor:
        for kernel in model.kernels:
            x = tf.tanh(x @ kernel)
        return x

    model.predict = tf.function(predict, input_signature=[tf.TensorSpec([None, WIDTH])])
    tf.saved_model.save(model, folder)
    return model.predict(x)


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def worker(cluster: str, task: int) -> Iterator[None]:
    command = [sys.executable, "-m", "tf_cluster_pass", "worker", "--cluster", cluster]
    with subprocess.Popen([*command, "--task", str(task), "--memory", WORKER_MEMORY]) as process:
        try:
            yield
        finally:
            process.terminate()


def main() -> None:
    cluster = f"{free_address()},{free_address()}"
    x = tf.random.stateless_normal([4, WIDTH], [0, 1])
    with ExitStack() as stack:
        for task in range(2):
            stack.enter_context(worker(cluster, task))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        expected = save_model(folder, x).numpy()

        model = tcp.load(folder, cluster=cluster, batch_size=4, worker_timeout_seconds=120)

        for device, count in sorted(Counter(kernel.device for kernel in model.kernels).items()):
            print(f"{count} layers are on {device}")
        np.testing.assert_allclose(model.predict(x), expected, atol=1e-5)
        print("The output is the same as on one machine.")


if __name__ == "__main__":
    main()
