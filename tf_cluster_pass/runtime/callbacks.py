"""What ctypes callbacks need from CPython to be safe in a program that we do not control.

ctypes cannot raise an exception through C, and its callbacks take Python's lock even while the
interpreter shuts down. Python then ends the thread inside C++, and whoever waits for it hangs.
"""

from __future__ import annotations

import atexit
import ctypes
import threading
from collections.abc import Callable
from ctypes import c_void_p
from functools import partial
from typing import Any

_THUNK_WORDS = 6  # enough to reach the closure's two addresses in a CThunkObject
_CLOSURE_WORDS = 8  # and the last field of an ffi_closure


def keep_forever(thing: object) -> None:
    """For what C points to: it may be used while the interpreter tears modules down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def raise_when_released(error: BaseException) -> object:
    """An object whose release raises `error` in this thread, at its next Python instruction."""
    # CPython takes a class, and calls it for the instance.
    carrier = type(type(error).__name__, (type(error),), {"__new__": lambda _: error})
    thread = ctypes.c_ulong(threading.get_ident())
    send = partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, thread, ctypes.py_object(carrier))
    return type("Interruption", (), {"__del__": staticmethod(send)})()


def disconnect(callback: Any) -> None:
    """Makes the callback's C address return at once, without entering Python.

    That address belongs to a libffi closure, which ends with its function and that function's
    data, here ctypes' thunk. Each field is found by its known neighbour, or nothing is changed.
    """
    thunk = id(callback._objects["0"])
    fields = list((c_void_p * _THUNK_WORDS).from_address(thunk))
    address = ctypes.cast(callback, c_void_p).value
    if address not in fields:
        return
    # The closure's writable address comes just before its executable one. They may be equal.
    position = max(index for index, field in enumerate(fields) if field == address)
    closure = (c_void_p * _CLOSURE_WORDS).from_address(fields[position - 1])
    for index in range(1, _CLOSURE_WORDS):
        if closure[index] == thunk:
            closure[index - 1] = ctypes.cast(ctypes.CDLL(None).getpid, c_void_p).value
            return


def after_exit_handlers(action: Callable[[], None]) -> None:
    """Runs `action` after every atexit handler, while other threads can still run."""
    atexit.register(_LastAction(action))


class _LastAction:
    """atexit releases its handlers when all have run. In a forked child it may only drop them."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._is_exiting = action, False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            self._action()
