"""Engines under the live pass."""

import pytest
import tensorflow as tf

import tf_cluster_pass as tcp
from tests.support.engines import ENGINES, assert_close, building, layer, placeholder, values
from tests.support.graphs import session_for
from tests.support.live import fresh_state, run_in_session  # noqa: F401


@pytest.mark.parametrize("backend", ENGINES)
def test_each_set_of_fetches_in_a_session_runs_its_own_cluster(backend):
    with building() as graph_def:
        x, weight = placeholder(), tf.compat.v1.Variable(values(4, 4))
        tf.identity(layer(tf.nn.relu(tf.nn.bias_add(x @ weight, values(4)))), "first")
        tf.identity(tf.sin(layer(x @ weight)) + 1, "second")
    feeds, fetch_sets = {"x:0": values(3, 4)}, (["first:0"], ["second:0"], ["first:0", "second:0"])
    with session_for(graph_def) as session:
        session.run("init")
        expected = [session.run(fetches, feeds) for fetches in fetch_sets]
    with tcp.enable(backend=backend), session_for(graph_def) as session:
        session.run("init")
        for fetches, wanted in zip(fetch_sets, expected, strict=True):
            results, nodes = run_in_session(session, fetches, feeds)
            assert_close(results, wanted)
            assert {"EagerPyFunc", "_XlaRun"} & {node.op for node in nodes}


def test_xla_compiles_on_the_first_cpu_of_several():
    with building() as graph_def:
        x, half = placeholder(), tf.constant(0.5)
        with tf.device("CPU:0"):
            y = layer(tf.maximum(layer(x), half))
        with tf.device("CPU:1"):
            tf.minimum(y, half, "y")
    feeds = {"x:0": values(3, 4)}
    with session_for(graph_def) as session:
        expected = session.run("y:0", feeds)
    with tcp.enable(backend="xla", memory_check=False), session_for(graph_def) as session:
        results, nodes = run_in_session(session, "y:0", feeds)
    assert_close(results, expected)
    assert "_XlaRun" in {node.op for node in nodes}
