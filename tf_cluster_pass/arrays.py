"""The array types that the package shares, and grouping by label."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

IntArray = npt.NDArray[np.int64]
BoolArray = npt.NDArray[np.bool_]
FloatArray = npt.NDArray[np.float64]

Value = TypeVar("Value", bound=Hashable)


def ints(values: Any) -> IntArray:
    return np.asarray(values, dtype=np.int64)


def indices(mask: BoolArray) -> list[int]:
    """The positions that are true, as plain ints."""
    positions: list[int] = np.flatnonzero(mask).tolist()
    return positions


def mask_of(size: int, positions: Iterable[int]) -> BoolArray:
    mask = np.zeros(size, dtype=np.bool_)
    mask[list(positions)] = True
    return mask


def intern(values: Iterable[Value]) -> tuple[IntArray, list[Value]]:
    """Numbers values by first appearance: each one's number, and the distinct values."""
    numbers: dict[Value, int] = {}
    return ints([numbers.setdefault(value, len(numbers)) for value in values]), list(numbers)


def distinct(values: IntArray) -> IntArray:
    """As np.unique, which from NumPy 2.3 on hashes, and is many times slower than sorting."""
    ordered = np.sort(values)
    return ints(ordered[np.diff(ordered, prepend=ordered[:1] - 1) != 0])


def joint_labels(first: IntArray, *others: IntArray) -> IntArray:
    """Labels that are equal exactly where all of the given, non-negative labels are."""
    labels = first
    for other in others:
        if other.any():
            labels = ints(np.unique(labels * (other.max() + 1) + other, return_inverse=True)[1])
    return labels


def grouped(keys: IntArray, values: IntArray, size: int) -> list[list[int]]:
    """For each key below `size`, its values in their given order."""
    ordered = values[np.argsort(keys, kind="stable")].tolist()
    ends = np.cumsum(np.bincount(keys, minlength=size)).tolist()
    return [ordered[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def components(size: int, left: IntArray, right: IntArray) -> IntArray:
    """Labels each item with the smallest item that the pairs (left, right) connect it to."""
    label = np.arange(size, dtype=np.int64)
    while len(left):
        np.minimum.at(label, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(jumped := label[label], label):
            label = jumped
        left, right = label[left], label[right]
        apart = left != right
        left, right = left[apart], right[apart]
    return label
