"""The shape of every tensor at the planned input shapes, found without running the model."""
