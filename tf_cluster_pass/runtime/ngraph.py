"""ngraph-bridge's setters and getters. What they set holds for the process, offline and live.

A setter ranks below a call's own keyword, and above the environment and the config file.
"""

from __future__ import annotations

from typing import Any

from tf_cluster_pass.config.resolve import resolve
from tf_cluster_pass.settings import Settings

_chosen: dict[str, Any] = {}  # by keyword


def resolve_settings(
    config: Any = None, *, spelled_as_flags: bool = False, **keywords: Any
) -> Settings:
    """The settings of one call: `config.resolve.resolve`, with what the setters chose."""
    given = {name: value for name, value in keywords.items() if value is not None}
    return resolve(config, spelled_as_flags=spelled_as_flags, **(_chosen | given))
