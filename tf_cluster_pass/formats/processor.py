"""The name of this machine's processor, for timings that hold only for it."""

from __future__ import annotations

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

# The flags tell apart the processors that a virtual machine gives one name.
_FIELDS = ("model name", "flags", "CPU implementer", "CPU part", "Features")


@cache
def processor_name() -> str:
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
        fields = (line.partition(":") for line in first.splitlines())
        return "; ".join(value.strip() for name, _, value in fields if name.strip() in _FIELDS)
    return f"{platform.machine()} {platform.processor()}"
