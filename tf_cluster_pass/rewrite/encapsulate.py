"""Turns clusters into library functions, and back."""

from __future__ import annotations

from collections.abc import Container

from tf_cluster_pass.tf_internals import MetaGraphDef


def expand_clusters(meta_graph: MetaGraphDef, only: Container[int] | None = None) -> bool:
    return False


def cluster_backends(meta_graph: MetaGraphDef) -> dict[int, str]:
    return {}
