"""One function for each command. It takes the parsed flags, prints, and returns the exit status."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from tf_cluster_pass import progress
from tf_cluster_pass.cli.terminal import show
from tf_cluster_pass.config import values
from tf_cluster_pass.errors import DoesNotFitError
from tf_cluster_pass.reporting.summary import device_list, summary
from tf_cluster_pass.runtime.ngraph import resolve_settings
from tf_cluster_pass.text import printable
from tf_cluster_pass.units import parse_size

DONE = 0
DIFFERENT = 1

_OUTPUT_FLAGS = ("out", "report", "html", "dot", "tensorboard")


def plan(**flags: Any) -> int:
    _start_tensorflow()
    from tf_cluster_pass import api

    show(summary(api.plan(**flags, spelled_as_flags=True)))
    return DONE


def rewrite(**flags: Any) -> int:
    _start_tensorflow()
    from tf_cluster_pass import api

    show(summary(api.rewrite(**flags, spelled_as_flags=True), splits=False))
    show(printable(f"Wrote {', '.join(flags[name] for name in _OUTPUT_FLAGS if flags[name])}"))
    return DONE


def verify(**flags: Any) -> int:
    _start_tensorflow()
    from tf_cluster_pass import api

    result = api.verify(**flags, spelled_as_flags=True)
    show(str(result))
    return DONE if result.is_same else DIFFERENT


def explain(**flags: Any) -> int:
    _start_tensorflow()
    from tf_cluster_pass import api

    try:
        show(api.explain(**flags, spelled_as_flags=True))
    except DoesNotFitError as error:
        if error.report is not None:
            show(api.explain(error.report, flags["node"], flags["other"]))
        raise
    return DONE


def devices(**flags: Any) -> int:
    _start_tensorflow()
    from tf_cluster_pass import api

    show(device_list(api.devices(**flags, spelled_as_flags=True)))
    return DONE


def bench(**flags: Any) -> int:
    _start_tensorflow()
    from tf_cluster_pass import api

    show(str(api.bench(**flags, spelled_as_flags=True)))
    return DONE


def worker(task: str | None, address: str | None, memory: str | None, **flags: Any) -> int:
    from tf_cluster_pass.runtime.distributed import (
        workers,  # it caps the allocator before TensorFlow starts
    )

    with values.about("Bad value for --memory"):
        cap = None if memory is None else parse_size(memory)
    settings = resolve_settings(**flags, spelled_as_flags=True)
    workers.serve(settings, task=task, address=address, memory=cap)
    return DONE


def run(script: list[str], module: list[str] | None, **flags: Any) -> int:
    from tf_cluster_pass.runtime.grappler.script import run_script

    words = [*(module or []), *script]
    target, *arguments = words[1:] if words[0] == "--" and words[1:] else words
    return run_script(target, arguments, is_module=bool(module), spelled_as_flags=True, **flags)


def _start_tensorflow() -> None:
    with progress.stage("Starting TensorFlow"):
        importlib.import_module("tensorflow")


OFFLINE: dict[str, Callable[..., int]] = {
    command.__name__: command
    for command in (plan, rewrite, verify, explain, devices, bench, worker)
}
