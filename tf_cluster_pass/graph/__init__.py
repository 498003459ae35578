"""Read-only, integer-indexed views of graphs and functions."""
