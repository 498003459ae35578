"""Runs the pass on a small graph, and reads its result back from the tags."""

import os

import tensorflow as tf

from tests.support.graphs import BARRIER
from tf_cluster_pass import pipeline
from tf_cluster_pass.config.resolve import resolve


def case_count(quick):
    """How many cases a property test tries. TF_CLUSTER_PASS_LONG=N asks for N."""
    return int(os.environ.get("TF_CLUSTER_PASS_LONG") or quick)


def run_pass(graph, **keywords):
    """The tagged GraphDef and the report. No placement, and small clusters are kept."""
    keywords = {
        "memory_check": False,
        "deassign_clusters": False,
        "disabled_ops": [BARRIER],
        **keywords,
    }
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=getattr(graph, "graph_def", graph))
    outcome = pipeline.run([meta_graph], resolve(**keywords), label="test")
    return meta_graph.graph_def, outcome.report


def tagged(nodes):
    """The node names of each cluster."""
    clusters = {}
    for node in nodes:
        if "_ngraph_cluster" in node.attr:
            clusters.setdefault(node.attr["_ngraph_cluster"].i, set()).add(node.name)
    return list(clusters.values())


def groups(graph, among=None, **keywords):
    """The clusters as sorted strings of names, such as ["a b", "c"]."""
    clusters = tagged(run_pass(graph, **keywords)[0].node)
    if among:
        clusters = [cluster & set(among.split()) for cluster in clusters]
    return sorted(" ".join(sorted(cluster)) for cluster in clusters if cluster)
