"""The search for a placement, on plain arrays: `solver.solve` answers a `problem.Problem`."""
