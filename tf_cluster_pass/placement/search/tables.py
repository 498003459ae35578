"""Time, transfer and memory of every slice of one order, as matrices indexed [end, start].

A long order is cut at a few hundred candidates only: the edges of windows of equal weight, the
place in each window where least crosses, and the places where filling the devices one after another
would cut, since under tight memory those may be the only ones that fit.

A piece that has no choice of device is left out of the order. Its device starts with its bytes and
time, and its neighbours pay a toll on every other device.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tf_cluster_pass.arrays import BoolArray, FloatArray, IntArray, grouped, ints
from tf_cluster_pass.placement.search.orders import Order
from tf_cluster_pass.placement.search.pieces import distinct_pairs, float_sums, maxima, sums
from tf_cluster_pass.placement.search.referee import Referee
from tf_cluster_pass.placement.search.scope import Scope

_MAX_PIECES_FOR_EVERY_CUT = 600
_WINDOWS_PER_DEVICE = 20
_MIN_WINDOWS = 150
_MAX_CELLS = 8_000_000  # in one matrix for each device


class Blocks(NamedTuple):
    """An order in a few stretches. Block b lies between the candidates cuts[b] and cuts[b + 1]."""

    cuts: IntArray
    resident: FloatArray
    transient: FloatArray
    working: FloatArray
    crossing: FloatArray  # the transfer time of what passes the cut before it


class Tables:
    def __init__(self, referee: Referee, scope: Scope, order: Order, fixed: BoolArray) -> None:
        self._pieces = pieces = referee.pieces
        self._scope = scope
        self._fixed = fixed
        self._home = scope.first_choice()
        self._sequence = order.pieces[~fixed[order.pieces]]
        self._position = np.full(len(pieces), -1)
        self._position[self._sequence] = np.arange(len(self._sequence))

        is_free = ~fixed[pieces.nets.pin_piece]
        self._pin_net, self._pin_position = distinct_pairs(
            pieces.nets.pin_net[is_free], self._position[pieces.nets.pin_piece[is_free]]
        )
        may_cut = np.append(order.may_cut[:-1][~fixed[order.pieces]], True)
        may_cut[0] = True  # the order's own first piece may be fixed
        self._cuts = self._candidates(may_cut, referee.capacity)
        self.size = len(self._cuts)
        self._block = np.repeat(np.arange(self.size - 1), np.diff(self._cuts))
        self.is_backwards = ~np.tri(self.size, dtype=np.bool_)

        home, device_count = self._home[fixed], len(referee.devices)
        self.has_fixed = np.bincount(home, minlength=device_count) > 0
        self._fixed_resident = sums(home, pieces.resident[fixed], device_count)
        self._fixed_transient = maxima(home, pieces.transient[fixed], device_count)
        self._fixed_time = float_sums(home, pieces.time[home, fixed], device_count)

    def total(self, by_piece: FloatArray | IntArray | BoolArray) -> FloatArray:
        before = np.append(0.0, np.cumsum(by_piece[self._sequence]))[self._cuts]
        totals: FloatArray = before[:, None] - before
        return totals

    def time(self, device: int) -> FloatArray:
        return self.total(self._pieces.time[device]) + float(self._fixed_time[device])

    def longest_path(self, device: int) -> FloatArray:
        """A slice's time if pieces run side by side. Those between two candidates do not."""
        pieces, count = self._pieces, self.size - 1
        tails, heads = self._position[pieces.tails], self._position[pieces.heads]
        inside = (tails >= 0) & (tails < heads)
        heads, tails = distinct_pairs(self._block[heads[inside]], self._block[tails[inside]])
        duration = float_sums(self._block, pieces.time[device, self._sequence], count)
        finish = np.zeros((self.size, self.size))  # [block + 1, start]
        for block, inputs in enumerate(grouped(heads, tails + 1, count)):
            begin = finish[inputs, : block + 1].max(axis=0, initial=0)
            finish[block + 1, : block + 1] = begin + duration[block]
        return np.maximum.accumulate(finish, axis=0)

    def transfer(self, device: int) -> FloatArray:
        if self._scope.allowed[device].all() and not self._fixed.any():
            return self._crossing
        return self._crossing + self.total(self._tolls(device))

    def bound(self, device: int) -> FloatArray:
        transient = np.maximum(self._transient, float(self._fixed_transient[device]))
        return self._resident + transient + float(self._fixed_resident[device])

    def estimate(self, device: int) -> FloatArray:
        """Resident bytes, and the most that is alive at once if the slice runs in this order."""
        return self._resident + self._alive + float(self._fixed_resident[device])

    def fixed_bytes(self, device: int) -> tuple[int, int]:
        """The resident and transient bytes of the pieces that have no other device."""
        return int(self._fixed_resident[device]), int(self._fixed_transient[device])

    def blocks(self, count: int) -> Blocks:
        """About `count` blocks of equal weight, parted where least crosses."""
        cheapest = self._cheapest(self._cuts, self._windows(self._cuts, count))
        cuts = np.unique(np.concatenate([ints([0, self.size - 1]), cheapest]))
        starts, pieces = self._cuts[cuts[:-1]], self._pieces
        return Blocks(
            cuts,
            np.add.reduceat(pieces.resident[self._sequence], starts).astype(np.float64),
            np.maximum.reduceat(pieces.transient[self._sequence], starts).astype(np.float64),
            np.maximum.reduceat(pieces.working[self._sequence], starts).astype(np.float64),
            self._passing[starts],
        )

    def assignment(self, slices: list[tuple[int, int, int]]) -> IntArray:
        """From (device, start, end). A piece that its device refuses goes to the nearest other."""
        assignment = self._home.copy()
        chain = ints([device for device, _, _ in slices])
        is_idle = ints([start == end for _, start, end in slices]) & ~self.has_fixed[chain]
        for place, (device, start, end) in enumerate(slices):
            members = self._sequence[self._cuts[start] : self._cuts[end]]
            assignment[members] = device
            strays = members[~self._scope.allowed[device, members]]
            if not len(strays):
                continue
            distance = np.abs(np.arange(len(chain)) - place) + len(chain) * is_idle
            for other in chain[np.argsort(-distance, kind="stable")]:
                assignment[strays[self._scope.allowed[other, strays]]] = other
        refused = ~self._scope.allowed[assignment, np.arange(len(assignment))]
        return np.where(refused, self._home, assignment)

    @cached_property
    def _resident(self) -> FloatArray:
        return self.total(self._pieces.resident)

    @cached_property
    def _transient(self) -> FloatArray:
        return self._largest(self._pieces.transient[self._sequence])

    @cached_property
    def _crossing(self) -> FloatArray:
        """A net touches a slice (pins - neighbouring pairs) times, and is free if all inside."""
        net, block = distinct_pairs(self._pin_net, self._block[self._pin_position])
        cost = self._pieces.nets.transfer_time[net]
        is_first, is_last = _ends(net)
        inside = self._grid(
            np.concatenate([block, block[~is_last], block[is_first]]),
            np.concatenate([block, block[~is_first], block[is_last]]) + 1,
            np.concatenate([cost, -cost[~is_last], -cost[is_first]]),
        )
        crossing: FloatArray = inside.cumsum(axis=0)[:, ::-1].cumsum(axis=1)[:, ::-1]
        np.fill_diagonal(crossing, 0)
        return np.maximum(crossing, 0)

    @cached_property
    def _alive(self) -> FloatArray:
        """Tensors that pass over a slice are alive all through it, but on other devices."""
        size = self._pieces.nets.size
        alive = self._largest(self._spanning(size, past_last=1)[:-1])
        net, block = distinct_pairs(self._pin_net, self._block[self._pin_position])
        is_first, is_last = _ends(net)
        gaps = self._grid(block[~is_last] + 1, block[~is_first], size[net[~is_last]])
        passing = gaps.cumsum(axis=1)[::-1].cumsum(axis=0)[::-1]
        own: FloatArray = alive - passing
        return np.maximum(own, self._transient)

    def _grid(self, starts: IntArray, ends: IntArray, values: FloatArray | IntArray) -> FloatArray:
        return float_sums(ends * self.size + starts, values, self.size**2).reshape(self.size, -1)

    def _largest(self, by_position: FloatArray | IntArray) -> FloatArray:
        by_block = np.zeros(self.size)
        np.maximum.at(by_block, self._block + 1, by_position.astype(np.float64))
        return np.maximum.accumulate(by_block[:, None] * np.tri(self.size, k=-1), axis=0)

    def _spanning(self, by_net: FloatArray | IntArray, *, past_last: int) -> FloatArray:
        """By position, the sum over the nets that begin at or before it and end after it."""
        is_first, is_last = _ends(self._pin_net)
        values, length = by_net[self._pin_net[is_first]], len(self._sequence) + 1
        begun = float_sums(self._pin_position[is_first], values, length)
        ended = float_sums(self._pin_position[is_last] + past_last, values, length)
        return (begun - ended).cumsum()

    def _tolls(self, device: int) -> FloatArray:
        """By piece, the transfer to neighbours that cannot be on `device` with it."""
        nets = self._pieces.nets
        is_fixed = self._fixed[nets.pin_piece]
        is_there = is_fixed & (self._home[nets.pin_piece] == device)
        is_barred = ~self._scope.allowed[device, nets.pin_piece]
        leaves = np.bincount(nets.pin_net[is_barred], minlength=len(nets)) > 0
        leaves[nets.pin_net[is_there]] = False
        free_pins = np.maximum(np.bincount(self._pin_net, minlength=len(nets)), 1)
        share = nets.transfer_time * leaves / free_pins
        return float_sums(nets.pin_piece, share[nets.pin_net], len(self._pieces))

    def _candidates(self, may_cut: BoolArray, capacity: IntArray) -> IntArray:
        possible = ints(np.flatnonzero(may_cut))
        if len(possible) <= _MAX_PIECES_FOR_EVERY_CUT:
            return possible
        count = _window_count(len(self._scope.devices))
        window = self._windows(possible, count)
        is_first, is_last = _ends(window)
        cheapest = self._cheapest(possible, window)
        before_heavy = np.flatnonzero(is_last & (np.diff(window, append=count + 2) > 1))
        full = np.searchsorted(possible, self._fill_cuts(capacity), side="right") - 1
        chosen = np.concatenate([np.flatnonzero(is_first), cheapest, before_heavy, full])
        return ints(possible[np.unique(chosen)])

    def _windows(self, positions: IntArray, count: int) -> IntArray:
        """Which of `count` windows, equal in bytes, time and pieces, each position is in."""
        pieces, weight = self._pieces, np.zeros(len(self._sequence))
        for values in (pieces.resident, pieces.time[self._scope.devices[0]], ~self._fixed):
            weight += values[self._sequence] / (values[self._sequence].sum() or 1)
        return ints(np.append(0, np.cumsum(weight))[positions] * count / weight.sum())

    def _cheapest(self, positions: IntArray, window: IntArray) -> IntArray:
        """In each window, the index of the position that least passes."""
        return ints(np.lexsort((self._passing[positions], window))[_ends(window)[0]])

    @cached_property
    def _passing(self) -> FloatArray:
        """By position, the transfer time of the nets with pins both before it and from it on."""
        return np.append(0, self._spanning(self._pieces.nets.transfer_time, past_last=0))

    def _fill_cuts(self, capacity: IntArray) -> list[int]:
        resident = self._pieces.resident[self._sequence]
        transient = self._pieces.transient[self._sequence]
        cuts = [0]
        for device in self._scope.devices:
            start = cuts[-1]
            need = np.cumsum(resident[start:]) + np.maximum.accumulate(transient[start:])
            cuts.append(start + int(np.searchsorted(need, capacity[device], side="right")))
        return cuts


def _window_count(devices: int) -> int:
    """A multiple of `devices`, so that an even split is among the candidates."""
    wanted = max(_WINDOWS_PER_DEVICE * devices, _MIN_WINDOWS)
    affordable = math.isqrt(_MAX_CELLS // devices) // 2
    return max(min(wanted, affordable) // devices, 1) * devices


def _ends(labels: IntArray) -> tuple[BoolArray, BoolArray]:
    """Which of the sorted labels are the first, and which the last, of their run."""
    return np.diff(labels, prepend=-1) != 0, np.diff(labels, append=-1) != 0
