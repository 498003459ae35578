"""The memory model: a Program and its shapes become a Trace, which is costed for a placement."""
