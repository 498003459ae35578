"""Turns clusters into library functions, and back."""

from tf_cluster_pass.rewriting.encapsulate.expand import cluster_backends, expand_clusters
from tf_cluster_pass.rewriting.encapsulate.wrap import Part, encapsulate

__all__ = ["Part", "cluster_backends", "encapsulate", "expand_clusters"]
