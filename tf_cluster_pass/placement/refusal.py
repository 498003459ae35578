"""The error for a model that does not fit: which of the four cases it is, and what would help.

The advice is checked. A larger budget is one under which the nearest miss fits; for a smaller
batch or for more devices, a plan was found.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tf_cluster_pass.arrays import IntArray
from tf_cluster_pass.errors import DoesNotFitCase, DoesNotFitError
from tf_cluster_pass.placement.devices import Device
from tf_cluster_pass.placement.fitting import Attempt, Fitter
from tf_cluster_pass.placement.search.problem import DoesNotFit, Proof
from tf_cluster_pass.placement.sites import Sites
from tf_cluster_pass.settings import Settings, Share
from tf_cluster_pass.text import counted
from tf_cluster_pass.units import format_size, parse_size

_HEADLINES = {
    "total": "Partitioning failed: the devices do not have enough memory to run this model.",
    "piece": "Partitioning failed: one piece of this model cannot be split, and is larger than "
    "every device that can take it.",
    "packing": "Partitioning failed: the devices have enough memory in total, but there is no way "
    "to divide this model among them.",
    "undecided": "Partitioning is undecided: the search ran out of time before it found a split "
    "that fits, and has not shown that there is none.",
}
_MAX_DEVICES_SHOWN = 8
_MAX_DEVICES_ADDED = 64


@dataclass(frozen=True)
class _Piece:
    """Ops that must share a device."""

    name: str
    bytes: int
    weight_bytes: int


class Refusal:
    def __init__(self, sites: Sites, fitter: Fitter, attempt: Attempt, settings: Settings) -> None:
        self._sites, self._fitter, self._attempt, self._settings = sites, fitter, attempt, settings
        self._proof = attempt.result if isinstance(attempt.result, DoesNotFit) else None
        self._required, self._weights = fitter.required(attempt.trace)
        self._available = fitter.available_bytes
        self._widest = max(device.usable_bytes for device in fitter.listed)
        self._case = self._find_case()
        proof = self._proof if self._case == "piece" else None
        self._piece = self._piece_of(proof.tasks if proof else self._largest_group())
        # The devices that pins, op lists or kernels confine the part to that does not fit.
        open_to = [fitter.devices[index] for index in self._proof.devices] if self._proof else []
        is_confined = self._case != "total" and not set(open_to).issuperset(fitter.listed)
        self._confined_to = open_to if is_confined else []
        self._devices_to_add = self._find_devices_to_add()

    def error(self, batch_size: int | None, largest_batch_size: int | None) -> DoesNotFitError:
        """The batch size that was planned for and the largest that fits, where there are any."""
        rows = {
            "Required": self._required_text(batch_size),
            "Available": self._available_text(),
            "Confined": self._confined_text(),
            "Devices": self._devices_text(),
            "Largest": self._largest_text(),
            "Nearest": self._nearest_text(),
        }
        lines = [f"  {label + ':':<12}{text}" for label, text in rows.items() if text]
        proof = self._proof if self._case == "piece" else None
        return DoesNotFitError(
            "\n".join([_HEADLINES[self._case], *lines]),
            case=self._case,
            required_bytes=proof.required if proof else self._required,
            available_bytes=proof.available if proof else self._available,
            weight_bytes=self._weights,
            largest=self._piece.name,
            largest_bytes=self._piece.bytes,
            devices_needed=self._devices_needed(),
            hint=f"{self._remedies()}. {self._batch_advice(largest_batch_size)}".rstrip(),
        )

    def _find_case(self) -> DoesNotFitCase:
        if self._required > self._available:
            return "total"
        if self._proof is None:
            return "undecided"
        return "piece" if self._proof.proof is Proof.PIECE_TOO_LARGE else "packing"

    def _largest_group(self) -> IntArray:
        tasks = self._attempt.problem.tasks
        size = np.zeros(int(tasks.group.max()) + 1, dtype=np.int64)
        np.maximum.at(size, tasks.group, tasks.transient)
        np.add.at(size, tasks.group, tasks.resident)
        is_listed = tasks.allowed[:, : len(self._fitter.listed)].any(axis=1)
        return np.flatnonzero(tasks.group == tasks.group[np.argmax(size[tasks.group] * is_listed)])

    def _piece_of(self, members: IntArray) -> _Piece:
        """It is named after its largest weight, or after its op if that needs more."""
        tasks, trace = self._attempt.problem.tasks, self._attempt.trace
        resident, transient = tasks.resident[members], tasks.transient[members]
        weights = np.flatnonzero(np.isin(trace.weight_op, members))
        if len(weights) and resident.sum() > transient.max():
            name = trace.weight_names[weights[np.argmax(trace.weight_bytes[weights])]]
        else:
            name = self._sites.name(self._sites.of_ops(trace)[members[np.argmax(transient)]])
        return _Piece(name, int(resident.sum() + transient.max()), int(resident.sum()))

    def _devices_needed(self) -> int | None:
        """At least so many devices like the largest, or None if no number of them would do."""
        if self._piece.bytes > self._widest or not self._widest or self._confined_to:
            return None
        needed = max(1, -(-self._required // self._widest))
        if self._proof is None:
            return needed
        is_uniform = all(device.usable_bytes == self._widest for device in self._fitter.listed)
        beyond_these = len(self._fitter.listed) + 1 if is_uniform else 1
        return max(needed, self._proof.devices_needed or 1, beyond_these)

    def _find_devices_to_add(self) -> int | None:
        """A number of further devices like the largest with which the model fits."""
        needed = self._devices_needed()
        if needed is None:
            return None
        lacking = -(-(self._required - self._available) // self._widest)
        least = max(1, lacking, needed - len(self._fitter.listed))
        for count in (least, least + 1, least + 2, 2 * least + 3):
            if count > _MAX_DEVICES_ADDED:
                break
            if self._fitter.with_more_devices(count).fit(self._attempt.trace, None).fits:
                return count
        return None

    def _required_text(self, batch_size: int | None) -> str:
        conditions = [] if batch_size is None else [f" at batch size {batch_size}"]
        if self._settings.concurrency > 1:
            conditions.append(f" for {self._settings.concurrency} calls at once")
        return (
            f"{_apart(self._required, self._available)} (weights {format_size(self._weights)}, "
            f"activations {format_size(self._required - self._weights)}{''.join(conditions)})"
        )

    def _available_text(self) -> str:
        listed = self._fitter.listed
        headroom = sum(device.headroom_bytes for device in listed)
        return (
            f"{_apart(self._available, self._required)} on {counted(len(listed), 'device')} "
            f"({_budgets(listed)})"
            + (f", with {format_size(headroom)} of headroom set aside" if headroom else "")
        )

    def _confined_text(self) -> str:
        if self._proof is None or not self._confined_to:
            return ""
        required, available = self._proof.required, self._proof.available
        return (
            f"pins, op lists or kernels keep {_apart(required, available)} on "
            f"{' or '.join(device.name for device in self._confined_to)}, where "
            f"{_apart(available, required)} can be used"
        )

    def _devices_text(self) -> str:
        needed, given = self._devices_needed(), len(self._fitter.listed)
        if self._confined_to or self._case == "undecided":
            return ""
        if needed is None:
            widest = _apart(self._widest, self._piece.bytes)
            return f"no number of devices of {widest} would do: the largest piece needs more"
        verb = "given" if self._settings.devices else "found"
        bound = "" if self._devices_to_add == needed - given else "at least "
        smaller = ", but not all that large" if needed <= given else ""
        return (
            f"the model needs {bound}{counted(needed, 'device')} of {format_size(self._widest)}; "
            f"{given} {'was' if given == 1 else 'were'} {verb}{smaller}"
        )

    def _largest_text(self) -> str:
        piece = self._piece
        text = f"{piece.name}, {_apart(piece.bytes, min(piece.bytes, self._widest))}"
        if format_size(piece.weight_bytes) == format_size(piece.bytes):
            return text
        weights, rest = map(format_size, (piece.weight_bytes, piece.bytes - piece.weight_bytes))
        return f"{text} (weights {weights}, activations {rest})"

    def _nearest_text(self) -> str:
        if self._case not in ("packing", "undecided"):
            return ""
        return "the best split found puts " + " and ".join(
            f"{_apart(device.usable_bytes + excess, device.usable_bytes)} on {device.name}"
            for device, excess in self._overfull()[:_MAX_DEVICES_SHOWN]
        )

    def _overfull(self) -> list[tuple[Device, int]]:
        """The devices that the nearest miss overfills, and by how much."""
        peaks = self._fitter.estimate(self._attempt.trace, self._attempt.assignment).peak_bytes
        excesses = (peaks - self._fitter.usable_bytes).tolist()
        return [pair for pair in zip(self._fitter.devices, excesses, strict=True) if pair[1] > 0]

    def _remedies(self) -> str:
        remedies = []
        if self._case == "undecided":
            remedies.append(f"raise --search-seconds from {self._settings.search_seconds:g}")
        if self._confined_to:
            remedies.append("loosen the pins and op lists (--clear-devices drops the model's own)")
        elif count := self._devices_to_add:
            largest = max(self._fitter.listed, key=lambda device: device.usable_bytes)
            devices = "a device" if count == 1 else f"{count} devices"
            remedies.append(f"add {devices} of {format_size(largest.capacity_bytes)}")
        elif self._piece.weight_bytes > self._widest:
            remedies.append(f"shard {self._piece.name} in the model's source")
        headroom = self._settings.headroom
        kept = 1 - headroom.fraction if isinstance(headroom, Share) else 1.0
        if kept > 0:
            remedies.append(_raises({d.name: math.ceil(by / kept) for d, by in self._overfull()}))
        if self._available < self._required <= sum(d.capacity_bytes for d in self._fitter.listed):
            remedies.append("lower --headroom")
        return ", or ".join(remedies or ["lower --headroom"])

    def _batch_advice(self, largest_batch_size: int | None) -> str:
        if largest_batch_size:
            return f"A smaller batch would do too: it fits at batch size {largest_batch_size}."
        if self._weights > self._available or self._piece.weight_bytes > self._widest:
            return "A smaller batch cannot help: the weights alone are too big."
        if largest_batch_size is not None and self._proof is not None:
            return "A smaller batch does not help: no plan was found at batch size 1."
        return "Smaller shapes in --input-shape may help." if self._settings.input_shapes else ""


def _budgets(devices: Sequence[Device]) -> str:
    shown = devices[:_MAX_DEVICES_SHOWN]
    sizes = [f"{device.name} {format_size(device.capacity_bytes)}" for device in shown]
    more = [f"{len(devices) - len(shown)} more"] if len(shown) < len(devices) else []
    if len({device.source for device in devices}) > 1:
        sourced = [f"{size} from {d.source}" for size, d in zip(sizes, shown, strict=True)]
        return "; ".join([*sourced, *more])
    each = {1: "", 2: "both "}.get(len(devices), "all ")
    return ", ".join([*sizes, *more, f"{each}from {devices[0].source}"])


def _raises(by_device: Mapping[str, int]) -> str:
    if len(by_device) > 2:
        return f"raise every budget by {_at_least(max(by_device.values()))}"
    raises = (f"of {name} by {_at_least(size)}" for name, size in by_device.items())
    return f"raise the budget {' and '.join(raises)}"


def _apart(size: int, other: int) -> str:
    """The size, in bytes if rounding would make it look the same as the other."""
    is_alike = size != other and format_size(size) == format_size(other)
    return f"{size:,} bytes" if is_alike else format_size(size)


def _at_least(size: int) -> str:
    """The size, rounded up, so that a user who types it in has enough."""
    shown = size
    while parse_size(format_size(shown)) < size:
        shown += 1 + size // 1000
    return format_size(shown)
