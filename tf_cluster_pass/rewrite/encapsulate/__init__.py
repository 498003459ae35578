"""Turns clusters into library functions, and back."""

from tf_cluster_pass.rewrite.encapsulate.expand import cluster_backends, expand_clusters
from tf_cluster_pass.rewrite.encapsulate.wrap import Part, encapsulate

__all__ = ["Part", "cluster_backends", "encapsulate", "expand_clusters"]
