"""Splits a real Keras model over two devices that are each too small for it: `make demo`.

Everything happens offline, in a temporary folder, with the commands that it prints.
"""

from __future__ import annotations

import shlex
import subprocess
import sys
import tempfile

DOES_NOT_FIT = 3
BUDGET = "12MiB"

# Untrained, so that nothing is downloaded. Its batch statistics are fitted to noise: without them
# it would give the same output for every image, and comparing outputs would prove nothing.
BUILD_MODEL = """
import keras, numpy
keras.utils.set_random_seed(0)
model = keras.applications.MobileNetV2((128, 128, 3), weights=None, classifier_activation=None)
for layer in model.layers:
    if isinstance(layer, keras.layers.BatchNormalization):
        layer.momentum = 0.0
model(numpy.random.standard_normal((8, 128, 128, 3)), training=True)
model.export("mobilenet")
"""


def build_model(folder: str) -> None:
    print("# Building Keras's MobileNetV2 and exporting it to mobilenet/", flush=True)
    command = [sys.executable, "-c", BUILD_MODEL]
    built = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if built.returncode:
        sys.exit(f"The model could not be built:\n{built.stderr}")


def show(folder: str, comment: str, arguments: str, expected_status: int = 0) -> None:
    print(f"\n# {comment}\n$ tf-cluster-pass {arguments}", flush=True)
    command = [sys.executable, "-m", "tf_cluster_pass", *shlex.split(arguments)]
    status = subprocess.run(command, cwd=folder, check=False).returncode
    if status != expected_status:
        sys.exit(f"The demo expected exit status {expected_status}, and got {status}.")


def main() -> None:
    one_device = f"--batch-size 1 --device CPU:0={BUDGET}"
    two_devices = f"{one_device} --device CPU:1={BUDGET}"
    with tempfile.TemporaryDirectory(prefix="tf-cluster-pass-demo-") as folder:
        build_model(folder)
        show(folder, "One small device is refused", f"plan mobilenet {one_device}", DOES_NOT_FIT)
        show(folder, "Two of them are enough", f"rewrite mobilenet -o split {two_devices}")
        show(folder, "Stock TensorFlow gives the same outputs for both", "verify mobilenet split")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
