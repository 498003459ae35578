"""Clusters become functions that nobody can tell from the nodes, and turn back into them."""

import numpy as np
import pytest
import tensorflow as tf

import tf_cluster_pass as tcp
from tests.support import graphs, running
from tests.support.engines import Rewritten, assert_close, building, layer, placeholder, values
from tests.support.passes import case_count, run_pass, tagged
from tests.support.random_programs import INPUTS, RandomProgram
from tf_cluster_pass.rewriting.encapsulate import cluster_backends, expand_clusters

tf1 = tf.compat.v1
barrier = tf.math.special.bessel_j0


def expanded(graph_def, only=None):
    meta_graph = tf1.MetaGraphDef(graph_def=graph_def)
    expand_clusters(meta_graph, only)
    return meta_graph


def without_backend_tags(graph_def):
    for nodes in (graph_def.node, *(function.node_def for function in graph_def.library.function)):
        for node in nodes:
            node.attr.pop("_ngraph_backend", None)
    return graph_def


@pytest.fixture
def two_clusters(g):
    first = g.mul("b", g.neg("a", g.input("x")), g.const("two"))
    g.neg("y", g.add("c", g.barrier("apart", first), "a", "^b"))
    return g.graph_def


def test_each_cluster_is_one_function_that_keeps_its_tags(two_clusters):
    result, report = run_pass(two_clusters, backend="call")
    assert [tagged(function.node_def) for function in result.library.function] == [
        [set(cluster.nodes)] for cluster in report.graphs[0].clusters
    ]
    assert len(result.library.function) == 2 and not tagged(result.node)
    graphs.assert_same_results(two_clusters, result, ["y"], {"x": 0.5})


def test_tensorflow_does_not_inline_the_functions_again(two_clusters):
    metadata, options = tf1.RunMetadata(), tf1.RunOptions(output_partition_graphs=True)
    with graphs.session_for(run_pass(two_clusters, backend="call")[0]) as session:
        session.run("y:0", {"x:0": 1.0}, options, metadata)
    ran = [node.op for graph in metadata.partition_graphs for node in graph.node]
    assert ran.count("PartitionedCall") == 2 and "Neg" not in ran


def test_expanding_gives_back_the_tagged_graph(two_clusters):
    wrapped = run_pass(two_clusters, backend="call")[0]
    assert without_backend_tags(expanded(wrapped).graph_def) == run_pass(two_clusters)[0]


def test_one_cluster_can_be_expanded_alone(two_clusters):
    partly = expanded(run_pass(two_clusters, backend="xla")[0], only={0})
    assert cluster_backends(partly) == {1: "xla"}
    graphs.assert_same_results(two_clusters, partly.graph_def, ["y"], {"x": 0.5})


@pytest.mark.parametrize("backend", ["call", "xla"])
def test_a_second_run_on_a_random_program_gives_the_same_bytes(backend):
    for seed in range(case_count(4)):
        with building(control_flow_v2=seed % 2) as graph_def:
            inputs = [placeholder(spec.name, spec.shape, spec.dtype) for spec in INPUTS]
            for name, output in RandomProgram(seed)(*inputs).items():
                tf.identity(output, name=name)
        options = {"fetches": ["y", "total"], "deassign_clusters": True}
        once = run_pass(graph_def, backend=backend, **options)[0]
        twice = run_pass(once, backend=backend, **options)[0]
        assert twice.SerializeToString(deterministic=True) == once.SerializeToString(
            deterministic=True
        ), seed
        undone, plain = (run_pass(each, **options)[0] for each in (once, graph_def))
        for node in (*undone.node, *plain.node):
            node.input[:] = [text.removesuffix(":0") for text in node.input]
        assert (undone.node, undone.library) == (plain.node, plain.library), seed


def test_a_model_imported_under_a_prefix_still_goes_through(two_clusters):
    wrapped = run_pass(two_clusters, backend="call")[0]
    with building() as both:
        (first,) = tf.import_graph_def(wrapped, {"x": placeholder("x", ())}, ["y:0"], "first")
        (second,) = tf.import_graph_def(wrapped, {"x": first}, ["y:0"], "second")
        tf.identity(second, "out")
    graphs.assert_same_results(both, run_pass(both, backend="call")[0], ["out"], {"x": 0.5})


def test_fetched_and_fed_tensors_keep_their_names_and_shapes():
    with building() as graph_def:
        middle = tf.identity(layer(placeholder()), "middle")
        tf.identity(layer(tf.split(layer(middle), 2, axis=1, name="halves")[1]), "y")
    model = Rewritten(graph_def, "call", ["y", "halves:1"], feeds=["middle"])
    model.check(middle=values(3, 4))
    assert model.sessions[0].graph.get_tensor_by_name("halves:1").shape == (None, 2)


def test_a_fetched_node_without_outputs_still_runs():
    with building() as graph_def:
        total = tf1.Variable(np.zeros(4, "f"), name="total")
        added = total.assign_add(tf.reduce_sum(layer(placeholder()), 0), read_value=False)
        tf.group(added, name="step")
    result = tcp.optimize(graph_def, backend="call", fetches=["step"])
    assert "step" in result.report.graphs[0].clusters[0].nodes
    totals = []
    for each in (graph_def, result.graph_def):
        with graphs.session_for(each) as session:
            session.run("init")
            for _ in range(2):
                session.run("step", {"x:0": values(3, 4)})
            totals.append(session.run("total/Read/ReadVariableOp:0"))
    assert_close(*totals)


def test_a_colocation_target_keeps_its_name_and_a_missing_one_does_no_harm(g):
    inner = g.neg("b", g.neg("a", g.input("x"), _class=["loc:@x"]))
    g.op("y", graphs.BARRIER, inner, _class=["loc:@a"])
    result = run_pass(g, backend="call")[0]
    assert {"a", "y"} <= {node.name for node in result.node}
    graphs.assert_same_results(g.graph_def, result, ["y"], {"x": 1.0})


def test_a_large_constant_of_three_clusters_is_stored_once():
    with building() as graph_def:
        x, table = placeholder(shape=(None, 1024)), tf.constant(values(1024, 2048))
        for _ in range(3):
            x = barrier(tf.tanh(x @ table)[:, :1024])
        tf.identity(x, "y")
    model = Rewritten(graph_def, "call")
    assert len(model.clusters) == 3
    assert model.graph_def.ByteSize() < 1.01 * graph_def.ByteSize()


def test_a_meta_graph_with_conds_and_loops_still_imports(tmp_path):
    with building(control_flow_v2=False):
        x = layer(placeholder())
        x = tf.cond(tf.reduce_sum(x) > 0, lambda: layer(x, 2), lambda: layer(layer(x, 3)))
        y = tf.while_loop(lambda i, _: i * 2 < 6, lambda i, h: (i + 1, layer(h)), (0, x))[1]
        tf1.add_to_collection("outputs", tf.identity(y, "y"))
        tf1.train.export_meta_graph(str(tmp_path / "in.meta"))
    report = tcp.rewrite(tmp_path / "in.meta", tmp_path / "out.meta", backend="call")
    assert len(report.graphs[0].clusters) >= 4
    results = []
    for name in ("in.meta", "out.meta"):
        with tf.Graph().as_default(), tf1.Session() as session:
            tf1.train.import_meta_graph(str(tmp_path / name))
            assert len(tf1.get_collection("cond_context")) == 2
            fetch = tf1.get_collection("outputs")
            results.append([session.run(fetch, {"x:0": s * values(2, 4)}) for s in (1, -1)])
    assert_close(*results)


def test_thousands_of_clusters_are_wrapped_and_expanded(g):
    last = g.input("x")
    for _ in range(2000):
        last = g.barrier(None, g.neg(None, g.neg(None, last)))
    wrapped = run_pass(g, backend="call")[0]
    assert len(wrapped.library.function) == 2000
    restored = expanded(wrapped).graph_def
    assert [node.name for node in restored.node] == [node.name for node in g.graph_def.node]


def test_a_saved_model_that_was_loaded_and_saved_again_goes_through(tmp_path):
    tcp.rewrite(running.save_stack(tmp_path / "in"), tmp_path / "out", backend="call")
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    running.save(loaded, tmp_path / "again", dict(loaded.signatures))
    x = running.batch(64)
    result = tcp.load(tmp_path / "again", backend="call").predict(x)
    assert_close(result, running.stack_output(x, running.kernels(4, 64)))
