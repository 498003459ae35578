"""Keeps the live pass off the graphs that we run ourselves, such as the candidates of `auto`.

Grappler runs on the thread that first calls a graph, so the pause is per thread, and the user's
other threads still get the pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_paused = ContextVar("is_paused", default=False)


@contextmanager
def paused() -> Iterator[None]:
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def is_paused() -> bool:
    return _is_paused.get()
