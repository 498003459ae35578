"""An outline as few enough boxes and arrows to read.

1. Left-out nodes that no caller needs, or that only compute a constant, are not drawn.
2. Left-out nodes of one op type, reason and device that stand side by side share a box.
3. If there are still too many boxes, stretches of the graph fold into one box for each device.
   A fold holds fewer units than its picture, and can be drawn as a picture of its own.
4. Of too many arrows, those between devices and the largest into each box come first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tf_cluster_pass.protos.report_pb2 import LeftOut
from tf_cluster_pass.reporting.outline import Outline, Unit
from tf_cluster_pass.reporting.text import counted
from tf_cluster_pass.units import format_size

_FOLDS = 8
_ARROWS_PER_BOX = 2
_PLAIN_NAMES = {"_Arg": "Argument", "_Retval": "Result"}

Pair = tuple[int, int]


@dataclass(frozen=True)
class Box:
    kind: Literal["cluster", "nodes", "fold"]
    units: list[int]
    device: str
    title: str
    caption: str


@dataclass(frozen=True)
class Arrow:
    source: int
    target: int
    bytes: int
    is_transfer: bool


@dataclass(frozen=True)
class Picture:
    boxes: list[Box]  # in an order of execution
    arrows: list[Arrow]
    hidden_arrows: int
    inner_pairs: dict[int, list[Pair]]  # by box: the connections that stay inside it


def picture_of(outline: Outline, max_boxes: int) -> Picture:
    reasons = [unit.left_out.reason if unit.left_out else None for unit in outline.units]
    is_drawn = [reason not in (LeftOut.UNUSED, LeftOut.SMALL_CLUSTER) for reason in reasons]
    for source, target in sorted(outline.connections):
        is_drawn[target] |= is_drawn[source] and reasons[target] == LeftOut.SMALL_CLUSTER
    units = [unit for unit in range(len(reasons)) if is_drawn[unit]]
    pairs = [pair for pair in outline.connections if is_drawn[pair[0]] and is_drawn[pair[1]]]
    return picture_of_part(outline, units, pairs, max_boxes)


def picture_of_part(
    outline: Outline, units: Sequence[int], pairs: Sequence[Pair], max_boxes: int
) -> Picture:
    """Draws some units, given in rising order, and the connections among them."""
    groups = _side_by_side(outline, units, pairs)
    is_folded = len(groups) > max_boxes
    if is_folded:
        groups = _stretches(outline, units)
    boxes = [_box(outline, group, is_folded) for group in groups]
    box_of = {unit: number for number, box in enumerate(boxes) for unit in box.units}
    tensors: dict[Pair, dict[str, int]] = defaultdict(dict)
    inner_pairs: dict[int, list[Pair]] = defaultdict(list)
    for pair in pairs:
        source, target = box_of[pair[0]], box_of[pair[1]]
        if source == target:
            inner_pairs[source].append(pair)
        else:
            tensors[source, target] |= outline.connections[pair].tensor_bytes
    arrows = _main_arrows(boxes, tensors)
    return Picture(boxes, arrows, len(tensors) - len(arrows), dict(inner_pairs))


def _side_by_side(outline: Outline, units: Sequence[int], pairs: Sequence[Pair]) -> list[list[int]]:
    height = dict.fromkeys(units, 0)  # the longest way down; units of one height share no path
    for source, target in sorted(pairs, reverse=True):
        if source < target:
            height[source] = max(height[source], height[target] + 1)

    def likeness(number: int) -> Hashable:
        unit = outline.units[number]
        if unit.left_out is None:
            return number
        return height[number], unit.left_out.op, unit.left_out.detail, unit.device

    groups = _grouped((likeness(unit), unit) for unit in units)
    return sorted(groups, key=lambda group: -height[group[0]])


def _stretches(outline: Outline, units: Sequence[int]) -> list[list[int]]:
    devices = [outline.units[unit].device for unit in units]
    count = max(2, _FOLDS // len(set(devices)))
    return _grouped(
        ((place * count // len(units), devices[place]), unit) for place, unit in enumerate(units)
    )


def _grouped(keyed: Iterable[tuple[Hashable, int]]) -> list[list[int]]:
    groups = defaultdict(list)
    for key, unit in keyed:
        groups[key].append(unit)
    return list(groups.values())


def _box(outline: Outline, numbers: list[int], is_folded: bool) -> Box:
    units: list[Unit] = [outline.units[number] for number in numbers]
    first, nodes = units[0], counted(sum(len(unit.nodes) for unit in units), "node")
    if is_folded and len(units) > 1:
        clusters = counted(sum(unit.cluster is not None for unit in units), "cluster")
        return Box("fold", numbers, first.device, clusters, nodes)
    if first.left_out is not None:
        caption = first.nodes[0] if len(units) == 1 else nodes
        title = _PLAIN_NAMES.get(first.left_out.op, first.left_out.op)
        return Box("nodes", numbers, first.device, title, caption)
    assert first.cluster is not None
    if first.cluster.weight_bytes:
        nodes += f", {format_size(first.cluster.weight_bytes)}"
    return Box("cluster", numbers, first.device, f"Cluster {first.cluster.id}", nodes)


def _main_arrows(boxes: Sequence[Box], tensors: Mapping[Pair, Mapping[str, int]]) -> list[Arrow]:
    arrows = []
    for (source, target), sizes in sorted(tensors.items()):
        here, there = boxes[source].device, boxes[target].device
        is_transfer = bool(here and there and here != there)
        arrows.append(Arrow(source, target, sum(sizes.values()), is_transfer))
    by_size = sorted(arrows, key=lambda arrow: (arrow.bytes, arrow.source - arrow.target))
    largest_in = set({arrow.target: arrow for arrow in by_size}.values())
    ranked = sorted(by_size, key=lambda arrow: (arrow in largest_in, arrow.is_transfer))
    kept = set(ranked[-_ARROWS_PER_BOX * len(boxes) :])
    return [arrow for arrow in arrows if arrow in kept]
