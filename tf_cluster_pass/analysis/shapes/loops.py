"""How often a loop turns, and how large its variables get.

Both follow from one turn: whatever grew or counted in the first is taken to go on at that rate.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tf_cluster_pass.analysis.expansion import NONE, Expansion, Loop
from tf_cluster_pass.analysis.shapes.containers import length_of
from tf_cluster_pass.analysis.shapes.values import Value, widest

_MAX_TURNS = 2**30
# For each comparison: the input that is the smaller while the loop goes on, and whether a tie does.
_COMPARISONS = {"Less": (0, 0), "LessEqual": (0, 1), "Greater": (1, 0), "GreaterEqual": (1, 1)}


def turn_count(expansion: Expansion, loop: Loop, values: Sequence[Value]) -> int | None:
    """The most turns, given the values of the first. None if the data decides."""
    counts, seen = [], set()
    pending = [] if loop.predicate == NONE else [loop.predicate]
    while pending:
        op = expansion.producer(expansion.origin[pending.pop()])
        name, inputs = expansion.op_type(op), expansion.op_inputs[op]
        if name == "LogicalAnd" and op not in seen:
            seen.add(op)
            pending += inputs
        elif name in _COMPARISONS and len(inputs) == 2:
            smaller, tie = _COMPARISONS[name]
            sides = [expansion.origin[inputs[side]] for side in (smaller, 1 - smaller)]
            counts.append(_turns_until_equal(loop, values, sides, tie))
    # Otherwise a list that the loop fills tells, as in a recurrent layer.
    lengths = [values[start].length for start in loop.carried if length_of(values[start])]
    return min((c for c in counts if c is not None), default=max(lengths, default=0) or None)


def _turns_until_equal(
    loop: Loop, values: Sequence[Value], sides: list[int], tie: int
) -> int | None:
    contents = [values[t].content for side in sides for t in (side, loop.carried.get(side, side))]
    numbers = [content[0] for content in contents if content and len(content) == 1]
    if len(numbers) < len(contents):
        return None
    low, next_low, high, next_high = numbers
    gain = (next_low - low) - (next_high - high)
    if not (gain > 0 and abs(turns := (high - low) / gain) <= _MAX_TURNS):
        return None
    return max(math.floor(turns) + 1 if tie else math.ceil(turns), 1)


def at_last_turn(before: Value, after: Value, turns: int) -> Value:
    """A variable as the last turn begins, given how the first turn changed it."""

    def projected(first: int, second: int) -> int:
        return first + (turns - 1) * max(second - first, 0)

    if after.filled > before.filled:
        filled = projected(before.filled, after.filled)
        length = projected(before.length, after.length)
        return after._replace(filled=min(filled, length or filled), length=length).doubted()
    if before.shape != after.shape and len(before.shape) == len(after.shape):
        return Value(before.dtype, tuple(map(projected, before.shape, after.shape)))
    if not before.shape and before.integer is not None and after.integer is not None:
        last = projected(before.integer, after.integer)
        return before._replace(content=(last,) if last < 2**31 else None)
    return widest(before, after).doubted()


def grows(before: Value, after: Value) -> bool:
    return after.size > before.size
