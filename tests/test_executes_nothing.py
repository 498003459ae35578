"""Planning, rewriting and explaining run none of a model's ops, not even its constant ones."""

import pytest

import tf_cluster_pass as tcp
from tests.support.graphs import session_for
from tests.support.model_files import put, small_saved_model


@pytest.mark.parametrize("backend", ["none", "call", "xla", "openvino"])
def test_a_model_that_writes_a_file_writes_none(tmp_path, g, backend):
    if backend == "openvino":
        pytest.importorskip("openvino")
    trace = tmp_path / "ran"
    g.node("write", "WriteFile", g.const("path", str(trace)), g.const("text", "x"))
    g.mul("y", g.add("a", g.input("x"), g.const("c", 2.0, "^write")), "x")
    model = small_saved_model()
    meta_graph = model.meta_graphs[0]
    meta_graph.graph_def.CopyFrom(g.graph_def)
    meta_graph.collection_def["saved_model_main_op"].node_list.value.append("write")
    folder = put(tmp_path / "in" / "saved_model.pb", model).parent

    tcp.plan(folder, backend=backend)
    tcp.explain(folder, "a", "write", backend=backend)
    assert tcp.rewrite(folder, tmp_path / "out", backend=backend).graphs[0].clusters
    assert not trace.exists()

    with session_for(g.graph_def) as session:
        session.run("y:0", {"x:0": 1.0})
    assert trace.exists()
