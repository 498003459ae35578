import tensorflow as tf

import tf_cluster_pass as tcp
from tests.support import reports


def graph_in(folder):
    (file,) = folder.glob("*tfevents*")
    events = list(tf.compat.v1.train.summary_iterator(str(file)))
    return tf.compat.v1.GraphDef.FromString(events[-1].graph_def)


def test_each_cluster_is_a_scope_with_its_edges_and_device(tmp_path):
    tcp.plan(reports.layers(), devices=reports.TWO_DEVICES, tensorboard=tmp_path)
    nodes = {node.name: node for node in graph_in(tmp_path).node}
    assert {name.split("/")[0] for name in nodes} == {"x", "cluster_0", "cluster_1"}
    node = nodes["cluster_1/layer2/matmul"]
    assert list(node.input) == ["cluster_0/layer1/tanh", "cluster_1/layer2/weights"]
    assert (node.op, node.device) == ("MatMul", "/device:CPU:1")


def test_function_bodies_are_there_and_every_input_exists(tmp_path):
    tcp.plan(reports.save_looping_model(tmp_path / "model"), tensorboard=tmp_path)
    graph = graph_in(tmp_path)
    names = {node.name for node in graph.node}
    assert any(name.startswith("cluster_") for name in names)
    assert any("cluster_" in name and name.endswith("/inner_sin") for name in names)
    assert {i.lstrip("^").split(":")[0] for node in graph.node for i in node.input} <= names


def test_a_node_named_like_a_cluster_stays_outside_it(g, tmp_path):
    g.barrier("cluster_0/b", g.neg("b", g.neg("a", g.input("x"))))
    reports.clustered(g.graph_def, tensorboard=tmp_path)
    inside = [node.op for node in graph_in(tmp_path).node if node.name.startswith("cluster_0/")]
    assert inside == ["Neg", "Neg"]
