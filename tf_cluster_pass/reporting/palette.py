"""One colour for each device, the same in every picture."""

from __future__ import annotations

from itertools import cycle

from tf_cluster_pass.protos.report_pb2 import Report

# Mid tones, which read on white and on black. The first ones differ most, also without red-green.
_COLOURS = (
    "#3b82d6", "#e08a1e", "#1fa187", "#b060c8", "#d95f76", "#8a9a22", "#2fa8c9", "#9c755f",
    "#6f6fe0", "#c9a400", "#4fae4a", "#d45fb0", "#c8602c", "#5b8c9e", "#8f6fb0", "#7f8c5a",
)  # fmt: skip
NO_DEVICE_COLOUR = "#7d8799"


def device_colours(report: Report) -> dict[str, str]:
    """By device name. The empty name stands for the device that TensorFlow chooses."""
    named = {cluster.device for graph in report.graphs for cluster in graph.clusters}
    named |= {node.device for graph in report.graphs for node in graph.nodes}
    planned = [device.name for device in report.devices]
    names = [*planned, *sorted(named - {"", *planned})]
    return {"": NO_DEVICE_COLOUR, **dict(zip(names, cycle(_COLOURS)))}
