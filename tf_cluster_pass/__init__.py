"""Cluster a TensorFlow graph, split it over devices, and run each part on its fastest engine."""

__version__ = "0.1.0"
