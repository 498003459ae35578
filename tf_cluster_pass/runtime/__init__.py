"""Everything that runs a model: the Grappler hook, the loader, workers, verify."""
