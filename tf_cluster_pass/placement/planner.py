"""Gives every node of a program a device, so that no device runs out of memory.

The nodes that must share a device form groups, and rules narrow the devices open to each group.
The search then places the groups that the counted steps run, and the others follow them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tf_cluster_pass import progress
from tf_cluster_pass.arrays import IntArray, ints, mask_of
from tf_cluster_pass.graph.program import Program
from tf_cluster_pass.placement.batch import largest_batch_size
from tf_cluster_pass.placement.choices import find_choices
from tf_cluster_pass.placement.devices import find_devices
from tf_cluster_pass.placement.fitting import Attempt, Fitter
from tf_cluster_pass.placement.followers import UNDECIDED, follow_neighbours
from tf_cluster_pass.placement.groups import find_groups
from tf_cluster_pass.placement.memory.details import describe
from tf_cluster_pass.placement.memory.trace import Trace
from tf_cluster_pass.placement.memory.tracer import Tracer
from tf_cluster_pass.placement.refusal import Refusal
from tf_cluster_pass.placement.requests import Requests
from tf_cluster_pass.placement.result import GraphPlacement, Placement
from tf_cluster_pass.placement.sites import Sites
from tf_cluster_pass.protos.report_pb2 import DeviceReport, Report
from tf_cluster_pass.settings import Settings


def place(
    program: Program,
    settings: Settings,
    *,
    seek_largest_batch: bool = False,
    engine_weight_copies: int = 0,
) -> Placement:
    """The program's placement. If it does not fit: the nearest miss, with `failure` set."""
    listed = find_devices(settings)
    with progress.stage("working out tensor sizes"):
        tracer = Tracer(program, settings)
        trace = tracer.trace()
    with progress.stage("searching for a placement"):
        sites = Sites(program)
        groups = find_groups(sites)
        op_site = sites.of_ops(trace)
        op_group = groups.of_site[op_site]
        choices = find_choices(sites, groups, mask_of(len(sites), op_site), listed, settings)
        if len(listed) == 1 and not settings.devices and listed[0].parsed.is_local:
            # There was no choice to make, and the model may move on to a machine that has one.
            choices = replace(choices, is_written=choices.is_written & program.is_live)
        fitter = Fitter(op_group, choices, settings, engine_weight_copies)
        attempt = fitter.fit(trace, settings.search_seconds)

    report = Report(
        devices=_device_reports(fitter, attempt),
        inputs=tracer.inputs.reports,
        warnings=[*trace.warnings, *choices.warnings],
        transfer_bytes=fitter.estimate(trace, attempt.assignment).transfer_bytes,
    )
    batch_size, largest = tracer.inputs.batch_size, None
    if batch_size is not None and (seek_largest_batch or not attempt.fits):
        with progress.stage("finding the largest batch size"):
            largest = report.largest_batch_size = largest_batch_size(
                fitter, tracer.trace, batch_size, attempt, settings.search_seconds
            )
    failure = None
    if not attempt.fits:
        failure = Refusal(sites, fitter, attempt, settings).error(batch_size, largest)

    owned = np.bincount(op_group[trace.weight_op], trace.weight_bytes, groups.count)
    device = np.full(groups.count, UNDECIDED, dtype=np.int64)
    device[op_group] = attempt.assignment
    device = follow_neighbours(device, groups, choices.allowed, ints(owned))
    requests = Requests(sites, groups, choices, device)
    reasons = choices.reasons[groups.of_site].tolist()
    graphs = _by_graph(sites, requests, reasons, trace)
    return Placement(graphs, requests.of_variables(), report, failure)


def _by_graph(
    sites: Sites, requests: Requests, reasons: list[str], trace: Trace
) -> dict[str, GraphPlacement]:
    weight_bytes = _weights_at_their_users(trace, sites.of_ops(trace), len(sites))
    return {
        graph.name: GraphPlacement(
            requests.devices[span],
            requests.requests[span],
            reasons[span],
            trace.edge_bytes(graph),
            weight_bytes[span],
        )
        for graph in sites.graphs
        for span in [sites.span(graph)]
    }


def _weights_at_their_users(trace: Trace, op_site: IntArray, site_count: int) -> IntArray:
    """By site. A variable's own node is in no cluster, so its first user stands for it."""
    holder = trace.weight_op.copy()
    used, first_use = np.unique(trace.use_weight, return_index=True)
    holder[used] = trace.use_op[first_use]
    weight_bytes = np.zeros(site_count, dtype=np.int64)
    np.add.at(weight_bytes, op_site[holder], trace.weight_bytes)
    return weight_bytes


def _device_reports(fitter: Fitter, attempt: Attempt) -> Iterator[DeviceReport]:
    found = fitter.estimate(attempt.trace, attempt.assignment)
    for index, (device, load) in enumerate(zip(fitter.devices, attempt.loads, strict=True)):
        report = describe(found, index)
        report.name = device.name
        report.capacity_bytes = device.capacity_bytes
        report.capacity_source = device.source
        report.headroom_bytes = device.headroom_bytes
        report.load_seconds = load
        yield report
