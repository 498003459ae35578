import pytest
import tensorflow as tf

from tests.support.passes import run_pass
from tf_cluster_pass.protos.report_pb2 import LeftOut


def reason(g, **keywords):
    (graph,) = run_pass(g, **keywords)[1].graphs
    listed = [name for part in (*graph.clusters, *graph.left_out) for name in part.nodes]
    assert sorted(listed) == sorted(node.name for node in g.graph_def.node)
    return next((left.reason for left in graph.left_out if "n" in left.nodes), None)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, None),
        ({"disabled_ops": "Neg"}, LeftOut.DISABLED),
        ({"allowed_ops": "AddV2"}, LeftOut.NOT_ALLOWED),
        ({"allowed_ops": "Neg", "allowed_dtypes": "float32"}, None),
        ({"allowed_dtypes": "int32"}, LeftOut.DTYPE),
        ({"feeds": ["n"]}, LeftOut.BOUNDARY),
        ({"deassign_clusters": True}, LeftOut.SMALL_CLUSTER),
    ],
)
def test_settings_leave_a_node_out(g, keywords, expected):
    g.neg("n", g.input("x"))
    assert reason(g, **keywords) == expected


@pytest.mark.parametrize(
    ("op", "dtype", "attributes", "expected"),
    [
        ("NoSuchOp", tf.float32, {}, LeftOut.UNKNOWN_OP),
        ("_UnaryOpsComposition", tf.float32, {"T": tf.float32}, LeftOut.UNKNOWN_OP),
        ("Softmax", tf.int32, {"T": tf.int32}, LeftOut.DTYPE),
        ("Where", tf.bool, {}, LeftOut.DYNAMIC_SHAPE),
        ("PrintV2", tf.string, {}, LeftOut.STATE),
        ("StringLower", tf.string, {}, None),
        ("StringLower", tf.string, {"device": "/gpu:0"}, LeftOut.NO_KERNEL),
    ],
)
def test_the_registry_leaves_a_node_out(g, op, dtype, attributes, expected):
    g.node("n", op, g.input("x", dtype=dtype), **attributes)
    assert reason(g) == expected


def test_a_reference_never_enters_a_cluster(g):
    v = g.node("v", "VariableV2", dtype=tf.float32, shape=tf.TensorShape([]))
    g.neg("a", g.identity("n", v))
    assert reason(g) == LeftOut.REFERENCE


def test_unknown_ops_with_several_outputs_stay_as_they_are_in_a_function_too(g):
    function = g.graph_def.library.function.add()
    function.signature.name = "f"
    function.signature.input_arg.add(name="x", type=1)
    function.signature.output_arg.add(name="y", type=1)
    function.node_def.add(name="custom", op="TwoOutputs", input=["x"])
    function.node_def.add(name="sum", op="AddV2", input=["custom:low:0", "custom:high:0"]).attr[
        "T"
    ].type = 1
    function.ret["y"] = "sum:z:0"
    n = g.node("n", "TwoOutputs", g.node("call", "f", g.input("x")), mode="fast")
    g.add("a", f"{n}:0", f"{n}:1")
    result, report = run_pass(g)
    assert result.node[2] == g.graph_def.node[2]
    assert result.library.function[0].node_def[0] == function.node_def[0]
    assert [list(c.nodes) for graph in report.graphs for c in graph.clusters] == [["a"], ["sum"]]
