"""Says why a node is where it is, and why two nodes are apart."""
