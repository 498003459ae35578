import pytest
import tensorflow as tf

from tests.support.graphs import session_for
from tests.support.passes import run_pass
from tf_cluster_pass.analysis.colocation import colocation_groups
from tf_cluster_pass.graph.read import read_graph

# Each makes a loop's body, with one node "apart" that leaves a constant Enter alone on its device.


def enter_without_a_consumer(g, v, device):
    enter = g.op("apart", "Enter", "x", frame_name="loop", is_constant=True, device=device)
    return g.neg(None, v, f"^{enter}")


def consumer_that_does_not_vary(g, v, device):
    enter = g.enter("x", "loop", constant=True)
    return g.add(None, v, g.op("apart", "Neg", enter, device=device))


def switch_that_leaves_its_flag_behind(g, v, device):
    flag = g.op(None, "Enter", "z", T=tf.bool, frame_name="loop", is_constant=True)
    return g.op("apart", "Switch", v, flag, device=device) + ":1"


def read_that_does_not_vary(g, v, device):
    return g.add(None, v, read_in_loop(g, device))


def read_in_loop(g, device, *controls):
    shape = tf.TensorShape([])
    handle = g.node("w", "VarHandleOp", dtype=tf.float32, shape=shape, device=device)
    written = g.node("written", "AssignVariableOp", handle, "x", dtype=tf.float32)
    inside = {"T": tf.resource, "frame_name": "loop", "is_constant": True}
    enter = g.op(None, "Enter", handle, f"^{written}", **inside)
    passed_on = g.identity(None, enter, T=tf.resource)
    return g.node("apart", "ReadVariableOp", passed_on, *controls, dtype=tf.float32)


# In these, "apart" makes its own device step through the loop.


def consumer_that_varies(g, v, device):
    return g.op("apart", "AddV2", v, g.enter("x", "loop", constant=True), device=device)


def read_that_varies(g, v, device):
    return g.add(None, v, read_in_loop(g, device, f"^{v}"))


def hangs(graph_def, patience_ms):
    options = tf.compat.v1.RunOptions(timeout_in_ms=patience_ms)
    with session_for(graph_def, grappler=False) as session:
        try:
            session.run("y:0", {"x:0": 1.0, "z:0": True}, options=options)
        except tf.errors.DeadlineExceededError:
            return True
    return False


@pytest.mark.parametrize(
    ("body", "would_hang"),
    [
        (enter_without_a_consumer, True),
        (consumer_that_does_not_vary, True),
        (switch_that_leaves_its_flag_behind, True),
        (read_that_does_not_vary, True),
        (consumer_that_varies, False),
        (read_that_varies, False),
    ],
)
def test_a_node_is_tied_to_its_loop_exactly_if_tensorflow_hangs_without(g, body, would_hang):
    g.flag("z")  # TensorFlow walks from the last feed, and so moves this one's Enter first
    g.identity("y", g.loop("loop", [g.input("x")], lambda v: [body(g, v, "/cpu:1")])[0])
    assert hangs(g.graph_def, patience_ms=300 if would_hang else 300_000) == would_hang
    graph = read_graph(g.graph_def)
    group = dict(zip(graph.names, colocation_groups(graph), strict=True))
    assert group["loop/merge0"] == group["loop/next1"] != group["x"]
    assert (group["apart"] == group["loop/merge0"]) == would_hang


@pytest.mark.parametrize("memory_check", [False, True])
def test_a_tie_never_overrides_the_models_own_devices(g, memory_check):
    def body(v):
        return [g.op(None, "Neg", consumer_that_does_not_vary(g, v, "/cpu:1"), device="/cpu:1")]

    g.identity("y", g.loop("loop", [g.input("x")], body)[0])
    merge = next(node for node in g.graph_def.node if node.name == "loop/merge0")
    merge.device = "/cpu:0"
    devices = {"CPU:0": "1MiB", "CPU:1": "1MiB"}
    result, _ = run_pass(g, memory_check=memory_check, devices=devices, strategy="balance")
    written = {node.name: node.device for node in result.node}
    assert (written["apart"], written["loop/merge0"]) == ("/cpu:1", "/cpu:0")
