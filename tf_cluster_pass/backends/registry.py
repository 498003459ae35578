"""Finds back ends by name: ours, and those that other packages register by entry point.

Listing them imports neither TensorFlow nor any engine.
"""

from __future__ import annotations

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from tf_cluster_pass.backends.interface import Backend
from tf_cluster_pass.errors import BadInputError, ClusterPassError, did_you_mean

ENTRY_POINT_GROUP = "tf_cluster_pass.backends"

NONE = "none"  # only tags and places
CALL = "call"
XLA = "xla"
OPENVINO = "openvino"
AUTO = "auto"  # chooses among the others

_OURS = {
    CALL: "tf_cluster_pass.backends.call:CallBackend",
    XLA: "tf_cluster_pass.backends.xla:XlaBackend",
    OPENVINO: "tf_cluster_pass.backends.openvino:OpenVinoBackend",
}


def list_backends() -> list[str]:
    """The names that the `backend` setting takes."""
    return [NONE, *_OURS, AUTO, *(name for name in _entries() if name not in _OURS)]


@cache
def get_backend(name: str) -> Backend:
    """The back end of that name. The error says how to install one that is missing."""
    entry = _entries().get(name)
    if entry is None:
        raise BadInputError(
            f'There is no back end "{name}": expected one of {", ".join(list_backends())}.'
            f"{did_you_mean(name, list_backends())}",
            hint="install the package that provides it.",
        )
    try:
        backend = entry.load()()
    except ClusterPassError:
        raise
    except Exception as error:  # another package's code
        raise BadInputError(
            f'The back end "{name}" ({entry.value}) did not start: {error}',
            hint="reinstall the package that provides it, or choose another back end.",
        ) from error
    if not isinstance(backend, Backend):
        raise BadInputError(
            f'The back end "{name}" ({entry.value}) has the wrong type: expected a '
            f"tf_cluster_pass.Backend, got {type(backend).__name__}."
        )
    return backend


def engines_for(setting: str) -> dict[str, Backend]:
    """The back ends that a `backend` setting may use. For "auto", every engine that starts."""
    if setting != AUTO:
        return {} if setting == NONE else {setting: get_backend(setting)}
    engines = {}
    for name in _entries():
        try:
            engines[name] = get_backend(name)
        except ClusterPassError:
            continue
    del engines[CALL]  # TensorFlow's own kernels, which are a candidate anyway
    return engines


@cache
def _entries() -> dict[str, EntryPoint]:
    entries = {name: EntryPoint(name, value, ENTRY_POINT_GROUP) for name, value in _OURS.items()}
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda e: (e.name, e.value)):
        if entry.name.lower() not in (NONE, AUTO):
            entries.setdefault(entry.name.lower(), entry)
    return entries
