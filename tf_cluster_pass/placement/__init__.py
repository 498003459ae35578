"""Devices, the memory model and the search for a split."""
