"""Models whose Reports have something to show, for the tests of every view."""

import numpy as np
import tensorflow as tf

import tf_cluster_pass as tcp
from tests.support.graphs import BARRIER, GraphBuilder

LAYER_BYTES = 256 * 256 * 4
TWO_DEVICES = {"CPU:0": "600KiB", "CPU:1": "600KiB"}  # two of the four layers fit on each
HOSTILE = '</script><img src=x onerror="document.title=1"> & \\N "q" $data \x1b[2J é'


def layers(count=4):
    """x, then layer<i>/matmul and layer<i>/tanh."""
    g, rng = GraphBuilder(), np.random.default_rng(0)
    x = g.input("x", [None, 256])
    for i in range(count):
        weights = g.const(f"layer{i}/weights", rng.normal(0, 0.1, (256, 256)).astype(np.float32))
        x = g.op(f"layer{i}/tanh", "Tanh", g.op(f"layer{i}/matmul", "MatMul", x, weights))
    return g.graph_def


def barriers(count):
    """A chain of `count` clusters, with a node that is left out after each."""
    g = GraphBuilder()
    x = g.input("x", [4])
    for i in range(count):
        x = g.barrier(f"stop{i}", g.neg(f"b{i}", g.neg(f"a{i}", x)))
    return g.graph_def


def clustered(graph_def, **options):
    """The detailed Report of clustering alone."""
    defaults = {"memory_check": False, "details": True, "disabled_ops": [BARRIER]}
    return tcp.optimize(graph_def, **defaults | options).report


def with_hostile_texts(report):
    """Puts markup, escapes and control characters wherever a user's text can stand."""
    graph, device = report.graphs[0], report.devices[0]
    report.model = graph.name = device.peak_node = device.capacity_source = HOSTILE
    report.failure = report.inputs[0].name = HOSTILE
    report.warnings.append(HOSTILE)
    graph.clusters[0].fallback_reason = graph.left_out[0].detail = graph.left_out[0].op = HOSTILE
    graph.left_out[0].between_count = 1
    graph.nodes.add(name=HOSTILE, op=HOSTILE, predicate=HOSTILE, cluster=graph.clusters[0].id)
    graph.clusters[0].nodes.append(HOSTILE)
    return report


def save_looping_model(path):
    """A SavedModel with a nested call, a variable and a While."""
    module = tf.Module()
    module.weights = tf.Variable(np.eye(4, dtype=np.float32))

    @tf.function
    def encode(x):
        return tf.tanh(tf.matmul(x, module.weights, name="project"), name="squash")

    def body(i, x):
        return i + 1, tf.sin(tf.cos(x, name="inner_cos"), name="inner_sin")

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="x")])
    def serve(x):
        start = tf.exp(encode(x), name="before")
        _, end = tf.while_loop(lambda i, _: i < 3, body, (tf.constant(0), start))
        return {"y": tf.abs(tf.negative(end), name="after")}

    tf.saved_model.save(module, str(path), signatures=serve)
    return path
