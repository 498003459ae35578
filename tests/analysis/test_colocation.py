import pytest
import tensorflow as tf

from tests.support.graphs import session_for
from tf_cluster_pass.analysis.colocation import colocation_groups
from tf_cluster_pass.graph.read import read_graph


def loop_after_a_constant_enter(g, device):
    x = g.input("x")
    enter = g.op("enter", "Enter", x, frame_name="loop", is_constant=True, device=device)
    g.identity("y", g.loop("loop", [x], lambda v: [g.neg(None, v, f"^{enter}")])[0])


def test_tensorflow_hangs_on_a_constant_enter_that_is_alone_on_its_device(g):
    loop_after_a_constant_enter(g, "/cpu:1")
    options = tf.compat.v1.RunOptions(timeout_in_ms=500)
    with (
        session_for(g.graph_def, grappler=False) as session,
        pytest.raises(tf.errors.DeadlineExceededError),
    ):
        session.run("y:0", {"x:0": 1.0}, options=options)


def test_a_constant_enter_sits_with_its_loops_merges(g):
    loop_after_a_constant_enter(g, "")
    graph = read_graph(g.graph_def)
    group = dict(zip(graph.names, colocation_groups(graph), strict=True))
    assert group["enter"] == group["loop/merge0"] == group["loop/next0"] != group["x"]
