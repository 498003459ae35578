"""Cluster a TensorFlow graph, split it over devices, and run each part on its fastest engine.

Each name is imported on first use, because importing TensorFlow takes seconds.
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "api": "OptimizeResult devices explain optimize plan rewrite summary verify",
    "backends.interface": "Backend ClusterGraph Operation",
    "errors": """BadInputError ClusterPassError DoesNotFitError InternalError MalformedGraphError
        ShapeMismatchError UnsupportedGraphError WorkerError""",
    "protos.config_pb2": "Config",
    "reporting": "Report",
    "runtime.live": "disable enable is_enabled reports update_config",
    "runtime.loader": "load report_of",
    "runtime.ngraph": """get_backend get_disabled_ops is_logging_placement list_backends
        set_backend set_disabled_ops start_logging_placement stop_logging_placement""",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


class _Package(types.ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the submodules `plan` and `rewrite` must not hide the functions.
        if not (name in _MODULES and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
