"""The pass, stage by stage. Offline and live both come through `run`.

Nodes are placed before they are clustered. The memory search may then cut anywhere, and a cluster
that would be too large for a device comes out already split where little data crosses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tf_cluster_pass import diagnostics, progress
from tf_cluster_pass.analysis.facts import Facts, analyse
from tf_cluster_pass.backends.select import (
    apply_backends,
    eligibility,
    review_clusters,
    weight_copies,
)
from tf_cluster_pass.clustering.check import check
from tf_cluster_pass.clustering.cluster import Clustering, cluster_graph, requested_devices
from tf_cluster_pass.diagnostics import stage
from tf_cluster_pass.graph.build import read_program
from tf_cluster_pass.graph.program import Program
from tf_cluster_pass.placement.planner import place
from tf_cluster_pass.placement.result import Placement
from tf_cluster_pass.planning import Plan, make_plan
from tf_cluster_pass.protos.report_pb2 import Report
from tf_cluster_pass.reporting.build import FORMAT_VERSION, build_report
from tf_cluster_pass.rewriting.devices import apply_devices, clear_devices, restore_devices
from tf_cluster_pass.rewriting.encapsulate import expand_clusters
from tf_cluster_pass.rewriting.inline import inline_calls
from tf_cluster_pass.rewriting.tags import apply_tags, remove_tags
from tf_cluster_pass.settings import Settings
from tf_cluster_pass.tf_internals import MetaGraphDef


@dataclass(frozen=True)
class Outcome:
    report: Report
    plans: Sequence[Plan]  # one for each MetaGraph


def run(
    meta_graphs: Sequence[MetaGraphDef],
    settings: Settings,
    *,
    label: str,
    is_live: bool = False,
    apply: bool = True,
    seek_largest_batch: bool = False,
    choose: Callable[[Plan], None] | None = None,
) -> Outcome:
    """Edits `meta_graphs` in place, so they must be the caller's own copy.

    `choose` may set each cluster's back end before anything is applied.
    """
    label = label.encode(errors="backslashreplace").decode()  # a path need not be UTF-8
    if settings.disable:
        warning = "The pass is switched off (NGRAPH_TF_DISABLE or disable), so nothing was changed."
        return Outcome(Report(format_version=FORMAT_VERSION, model=label, warnings=[warning]), [])
    with progress.stage(label):
        plans: list[Plan] = []
        for meta_graph in meta_graphs:
            program = _read(meta_graph, settings, is_live)
            first_id = sum(len(plan.clusters) for plan in plans)
            plans.append(_decide(program, settings, seek_largest_batch, first_id))
        failure = next((plan.failure for plan in plans if plan.failure), None)
        for plan in plans:
            if choose and not failure:
                choose(plan)
            diagnostics.dump_plan(plan)
            if apply and not failure:
                _apply(plan)
        with stage(settings, "reporting"):
            report = build_report(plans, label)
    diagnostics.log_report(report, settings)
    if failure:
        failure.report = report
        raise failure
    return Outcome(report, plans)


def _read(meta_graph: MetaGraphDef, settings: Settings, is_live: bool) -> Program:
    with stage(settings, "reading"):
        # Undoing an earlier run first is what makes a second run give the same result.
        expand_clusters(meta_graph)
        remove_tags(meta_graph.graph_def)
        if settings.memory_check:
            restore_devices(meta_graph)
        if settings.clear_devices:
            clear_devices(meta_graph)
        program = read_program(meta_graph, settings, is_live)
        while inline_calls(program):
            del program  # it is stale, and as large as the next one
            program = read_program(meta_graph, settings, is_live)
    return program


def _decide(program: Program, settings: Settings, seek_largest_batch: bool, first_id: int) -> Plan:
    with stage(settings, "analysing"):
        analysed = [analyse(program, graph, settings) for graph in program.editable]
    placement = None
    if settings.memory_check:
        with stage(settings, "placing"):
            placement = place(
                program,
                settings,
                seek_largest_batch=seek_largest_batch,
                engine_weight_copies=weight_copies(settings),
            )
    with stage(settings, "clustering"):
        clusterings = [_cluster(program, facts, placement, settings) for facts in analysed]
    plan = make_plan(program, settings, placement, clusterings, first_id)
    if not plan.failure:
        review_clusters(plan)
    return plan


def _cluster(
    program: Program, facts: Facts, placement: Placement | None, settings: Settings
) -> Clustering:
    graph = facts.graph
    devices = placement.devices_of(graph) if placement else requested_devices(facts)
    eligible = eligibility(program, graph, settings, devices)
    clustering = cluster_graph(facts, settings, devices, eligible, program.is_live)
    check(clustering, settings)
    return clustering


def _apply(plan: Plan) -> None:
    with stage(plan.settings, "rewriting"):
        apply_tags(plan)
        if plan.placement:
            apply_devices(plan.program, plan.placement)
        apply_backends(plan)
    diagnostics.dump_result(plan)
