import io
import sys
from collections import Counter

import pytest
import tensorflow as tf

import tf_cluster_pass as tcp
from tests.support.graphs import BARRIER
from tests.support.placement_log import parse_blocks, parse_edges
from tf_cluster_pass.reporting.placement_log import print_placement_log


@pytest.fixture
def log(g, capsys):
    def print_log(**options):
        tcp.optimize(g.graph_def, log_placement=True, disabled_ops=BARRIER, **options)
        return capsys.readouterr()

    return print_log


def test_the_lines_are_ngraph_bridges_then_ours(g, log):
    b = g.neg("b", g.neg("a", g.input("x")))
    d = g.neg("d", g.add("c", b, g.barrier("u", b)))
    g.neg("e", g.barrier("v", d), "^x")
    out, err = log(devices={"CPU:0": "1MiB"}, memory_check=False)
    assert out.split("\n") == [
        "",
        "=============New sub-graph logs=============",
        "NGTF_SUMMARY: Op_not_supported:  BesselJ0 -> 2, Placeholder -> 1",
        "NGTF_SUMMARY: Op_failed_confirmation: None",
        "NGTF_SUMMARY: Op_failed_type_constraint: None",
        "Encapsulate i->j: non contraction reason histogram (Cannot be UNSUPPORTED, NOTANOP or "
        "SAMECLUSTER because unsupported ops will not be assigned an encapsulate)",
        "0->1: DEADNESS:0, STATICINPUT:0, PATHEXISTS:1",
        "",
        "NGTF_SUMMARY: Summary of reasons why a pair of edge connected encapsulates did not merge",
        "NGTF_SUMMARY: DEADNESS: 0, STATICINPUT: 0, PATHEXISTS: 1",
        "NGTF_SUMMARY: Summary of reasons why a pair of edge connected clusters did not merge",
        "NGTF_SUMMARY: NOTANOP: 3, UNSUPPORTED: 6, DEADNESS: 0, SAMECLUSTER: 2, STATICINPUT: 0, "
        "PATHEXISTS: 1",
        "",
        "NGTF_SUMMARY: Number of nodes in the graph: 10",
        "NGTF_SUMMARY: Number of nodes marked for clustering: 5 (50% of total nodes)",
        "NGTF_SUMMARY: Number of nodes assigned a cluster: 4 (40% of total nodes) \t "
        "(80% of nodes marked for clustering) \t",
        "NGTF_SUMMARY: Number of ngraph clusters :2",
        "NGTF_SUMMARY: Nodes per cluster: 2",
        "NGTF_SUMMARY: Size of nGraph Cluster[0]:\t2",
        "NGTF_SUMMARY: Size of nGraph Cluster[1]:\t2",
        "NGTF_SUMMARY: Op_deassigned:  Neg -> 1",
        "",
        "OP_placement:\tHost\t_SOURCE (NoOp)",
        "OP_placement:\tHost\t_SINK (NoOp)",
        "OP_placement:\tHost\tx (Placeholder)",
        "OP_placement:\tHost\tu (BesselJ0)",
        "OP_placement:\tHost\tv (BesselJ0)",
        "OP_placement:\tHost\te (Neg)",
        "OP_placement:\tnGraph[0]\ta (Neg)",
        "OP_placement:\tnGraph[0]\tb (Neg)",
        "OP_placement:\tnGraph[1]\tc (AddV2)",
        "OP_placement:\tnGraph[1]\td (Neg)",
        "",
        "=============Ending sub-graph logs=============",
        "TCP_GRAPH: main",
        "TCP_CLUSTER: nGraph[0]: device any, backend none",
        "TCP_CLUSTER: nGraph[1]: device any, backend none",
        "TCP_PATHEXISTS: b -> c: by way of b -> u -> c",
        "",
    ]
    assert {
        "NONCONTRACTION: NOTANOP: _SOURCE<NoOp>[-1] -> _SINK<NoOp>[-1]",
        "NONCONTRACTION: NOTANOP: _SOURCE<NoOp>[-1] -> x<Placeholder>[-1]",
        "NONCONTRACTION: NOTANOP: e<Neg>[-1] -> _SINK<NoOp>[-1]",
        "NONCONTRACTION: UNSUPPORTED: x<Placeholder>[-1] -> e<Neg>[-1]",
        "NONCONTRACTION: UNSUPPORTED: u<BesselJ0>[0] -> c<AddV2>[1]",
        "NONCONTRACTION: SAMECLUSTER: a<Neg>[0] -> b<Neg>[0]",
        "NONCONTRACTION: PATHEXISTS: b<Neg>[0] -> c<AddV2>[0]",
    } <= set(err.split("\n"))
    assert len(parse_edges(err)) == 12


def test_our_reasons_follow_theirs_and_the_counts_add_up(g, log):
    b = g.neg("b", g.neg("a", g.input("x")))
    _, yes = g.switch("x", g.flag("p"))
    g.neg("d", g.add("c", b, yes))
    g.neg("f", g.neg("e", b, device="/device:CPU:1"), device="/device:CPU:1")
    out, err = log(devices={"CPU:0": "1MiB", "CPU:1": "2MiB"}, pins={"[a-d]": "CPU:0"})
    (block,) = parse_blocks(out)
    reasons = block.counts("reasons")
    assert (reasons["DEADNESS"], list(reasons.items())[-1]) == (1, ("DEVICE", 1))
    assert Counter(edge[0] for edge in parse_edges(err)) == +Counter(reasons)
    ours = [line for (line,) in block["ours"]]
    assert "TCP_CLUSTER: nGraph[2]: device CPU:1, backend none" in ours
    (deadness,) = [line for line in ours if line.startswith("TCP_DEADNESS: b -> c: ")]
    assert deadness.endswith("against p")
    assert ours[-1].startswith("TCP_MEMORY: CPU:1: weights 0 bytes, peak ")
    assert ours[-1].endswith("capacity 2097152 bytes")


def test_a_graph_without_clusters_divides_nothing_by_zero(g, log):
    g.op("y", "Neg", g.input("x", dtype=tf.float64), T=tf.float64)
    (block,) = parse_blocks(log(allowed_dtypes="float32").out)
    assert block.counts("failed_type") == {"Neg": 1}
    assert (block["assigned"], block["mean"]) == (("0", "0", "0"), ("0",))


def hostile_report(name):
    graph = {
        "name": name,
        "nodes": [{"name": name, "op": "Neg", "cluster": 0}, {"name": "b", "op": name}],
        "clusters": [{"id": 0, "nodes": [name], "device": name}],
        "left_out": [{"op": name, "nodes": ["b"]}],
        "edges": [{"source": name, "target": "b", "reason": "PATHEXISTS", "path": [name]}],
    }
    return tcp.Report(graphs=[graph], devices=[{"name": name}])


def test_names_cannot_forge_lines_or_steer_a_terminal(capsys):
    print_placement_log(hostile_report("a\x1b[2J\nOP_placement:\tHost\r\u2028\x9b"))
    out, err = capsys.readouterr()
    (block,) = parse_blocks(out)
    assert len(block["places"]) == 4
    assert len(err.splitlines()) == 1
    assert (out + err).replace("\n", "").replace("\t", "").isprintable()


def test_a_stream_that_cannot_encode_a_name_gets_it_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    print_placement_log(hostile_report("größe"))
    assert rb"gr\xf6\xdfe (Neg)" in sys.stdout.buffer.getvalue()
