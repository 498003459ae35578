"""The models and graphs that the benchmarks run on, seeded and built offline.

    python benchmarks/workloads.py FOLDER [NAME ...]

A model is saved with one signature, `serving_default`, from `x` to `y`. Its example input, of
batch size 1, goes beside it as NAME.npy. A graph is saved as NAME.pb.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import applications, layers
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

BARRIER = "BesselJ0"  # neither XLA nor OpenVINO has this op
IMAGE = (224, 224, 3)
VOCABULARY = 8000


def cnn(application: Callable[..., Any], **options: object) -> Any:
    model = application(weights=None, input_shape=IMAGE, classifier_activation=None, **options)
    # With its initial statistics, a deep CNN answers every input alike, and any engine would pass.
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.random.default_rng(1).random((8, *IMAGE), np.float32), training=True)
    return model


def transformer(blocks: int = 4, width: int = 256, length: int = 128) -> Any:
    tokens = keras.Input((length,), dtype="int32")
    state = layers.Embedding(VOCABULARY, width)(tokens)
    for _ in range(blocks):
        attended = layers.MultiHeadAttention(4, width // 4)(state, state)
        state = layers.LayerNormalization()(state + attended)
        widened = layers.Dense(4 * width, activation="gelu")(state)
        state = layers.LayerNormalization()(state + layers.Dense(width)(widened))
    return keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(state)))


def lstm() -> Any:
    return keras.Sequential([keras.Input((100, 32)), layers.LSTM(128), layers.Dense(10)])


def elementwise() -> Any:
    value = source = keras.Input((512, 512))
    for _ in range(20):
        value = keras.ops.tanh(value * 1.01 + 0.1) * keras.ops.sigmoid(value) + value * 0.5
    return keras.Model(source, value)


def video() -> Any:
    """A CNN, the barrier, and an LSTM. Each part suits another engine."""
    frame, sequence = keras.Input(IMAGE), (490, 128)
    features = layers.Reshape(sequence)(cnn(applications.MobileNetV2, include_top=False)(frame))
    features = layers.Lambda(tf.math.special.bessel_j0, output_shape=sequence)(features)
    return keras.Model(frame, layers.Dense(10)(layers.LSTM(32)(features)))


def towers(count: int = 8, width: int = 256) -> Any:
    """Independent branches, which TensorFlow runs side by side."""
    source, ends = keras.Input((64, width)), []
    for _ in range(count):
        value = source
        for _ in range(3):
            value = layers.Dense(width, activation="tanh")(value)
        ends.append(value)
    return keras.Model(source, layers.Add()(ends))


_BUILDERS: dict[str, Callable[[], Any]] = {
    "mobilenet_v2": lambda: cnn(applications.MobileNetV2),
    "resnet50": lambda: cnn(applications.ResNet50),
    "efficientnet_b0": lambda: cnn(applications.EfficientNetB0),
    "transformer": transformer,
    "lstm": lstm,
    "elementwise": elementwise,
    "video": video,
    "towers": towers,
}
MODELS = tuple(name for name in _BUILDERS if name != "towers")  # those that the targets are for
GRAPHS = ("layered_10000", "layered_100000", "wide_10000", "wide_100000")


def build_model(name: str) -> tuple[Any, Any]:
    """The Keras model, and its example input."""
    keras.utils.set_random_seed(0)
    model, generator = _BUILDERS[name](), np.random.default_rng(0)
    shape = (1, *model.inputs[0].shape[1:])
    if model.inputs[0].dtype == "int32":
        return model, generator.integers(0, VOCABULARY, shape, np.int32)
    return model, generator.random(shape, np.float32)


def export_model(name: str, folder: Path) -> None:
    model, example = build_model(name)
    signature = [tf.TensorSpec((None, *example.shape[1:]), example.dtype, name="x")]
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serving_default", lambda x: {"y": model(x, training=False)}, signature)
    archive.write_out(str(folder / name), verbose=False)
    np.save(folder / f"{name}.npy", example)


def freeze(loaded: Any) -> Any:
    """A loaded model's signature, with its variables as constants."""
    return convert_variables_to_constants_v2(loaded.signatures["serving_default"])


def build_graph(name: str, barrier: str = BARRIER) -> Any:
    """A random DAG from `x` to `y`, in which 1% of the nodes are the barrier.

    In `layered_N` each node follows the one before it and one of the last 32. In `wide_N` it
    follows any two of the last 2,000.
    """
    shape, size = name.split("_")
    window, draw = {"layered": 32, "wide": 2000}[shape], random.Random(0)
    graph, float32 = tf.compat.v1.GraphDef(), tf.float32.as_datatype_enum
    graph.versions.producer = 27
    placeholder = graph.node.add(name="x", op="Placeholder")
    placeholder.attr["dtype"].type = float32
    placeholder.attr["shape"].shape.dim.add(size=4)
    names = ["x"]

    def recent() -> str:
        return names[max(0, len(names) - 1 - draw.randrange(window))]

    for number in range(int(size)):
        second = recent()
        if draw.random() < 0.01:
            op, inputs = barrier, [names[-1]]
        else:
            op, inputs = "Maximum", [recent() if shape == "wide" else names[-1], second]
        names.append(f"n{number}")
        graph.node.add(name=names[-1], op=op, input=inputs).attr["T"].type = float32
    consumed = {text for node in graph.node for text in node.input}
    total = graph.node.add(name="y", op="AddN", input=[n for n in names if n not in consumed])
    total.attr["T"].type, total.attr["N"].i = float32, len(total.input)
    return graph


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or (*_BUILDERS, *GRAPHS):
        if name in _BUILDERS:
            export_model(name, folder)
        else:
            (folder / f"{name}.pb").write_bytes(build_graph(name).SerializeToString())


if __name__ == "__main__":
    main()
