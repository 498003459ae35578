"""The search's entry point."""

from __future__ import annotations

from tf_cluster_pass.placement.search.problem import Objective, Problem, Result


def solve(problem: Problem, objective: Objective = "pack", *, time_limit: float = 30.0) -> Result:
    """A plan, a proof that there is none, or neither once `time_limit` seconds have passed."""
    raise NotImplementedError
