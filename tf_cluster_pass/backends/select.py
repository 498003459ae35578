"""Where back ends meet the pipeline: which nodes may join clusters, and applying the choice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tf_cluster_pass.backends import registry
from tf_cluster_pass.graph.program import Program
from tf_cluster_pass.graph.view import Graph
from tf_cluster_pass.settings import Settings


def eligibility(program: Program, graph: Graph, settings: Settings, devices: Sequence[str]) -> Any:
    from tf_cluster_pass.clustering.mark import Eligibility

    registry.engines_for(settings.backend)
    return Eligibility({}, None, frozenset())


def weight_copies(settings: Settings) -> int:
    return 0


def apply_backends(plan: Any) -> None:
    registry.engines_for(plan.settings.backend)
