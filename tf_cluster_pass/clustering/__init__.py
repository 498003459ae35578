"""Mark, contract, deassign, check."""
