"""The environment variables of ngraph-bridge, and the options that they set."""

from __future__ import annotations

import os
from functools import cache

from absl import logging

from tf_cluster_pass.config.options import BY_KEYWORD
from tf_cluster_pass.config.values import OFF_WORDS
from tf_cluster_pass.errors import did_you_mean

CONFIG_VARIABLE = "NGRAPH_TF_CONFIG"
VARIABLES = {
    "NGRAPH_TF_BACKEND": "backend",
    "NGRAPH_TF_DISABLE": "disable",
    "NGRAPH_TF_DISABLED_OPS": "disabled_ops",
    "NGRAPH_TF_DISABLE_DEADNESS_CHECK": "deadness_check",
    "NGRAPH_TF_DISABLE_DEASSIGN_CLUSTERS": "deassign_clusters",
    "NGRAPH_TF_DUMP_CLUSTERS": "dump_clusters",
    "NGRAPH_TF_DUMP_DIR": "dump_dir",
    "NGRAPH_TF_DUMP_GRAPHS": "dump_graphs",
    "NGRAPH_TF_LOG_PLACEMENT": "log_placement",
    "NGRAPH_TF_MIN_NONTRIVIAL_NODES": "min_cluster_size",
    "NGRAPH_TF_VLOG_LEVEL": "vlog_level",
    "TF_CONFIG": "cluster",
}

_PREFIX = "NGRAPH_TF_"


def read_environment() -> dict[str, tuple[str, object]]:
    """The variable and its unparsed value, by keyword, for each option that is set."""
    for name in sorted(os.environ):
        if name.startswith(_PREFIX) and name not in (*VARIABLES, CONFIG_VARIABLE):
            _warn_of_unknown(name)
    found: dict[str, tuple[str, object]] = {}
    for name, keyword in VARIABLES.items():
        text, option = os.environ.get(name), BY_KEYWORD[keyword]
        if text is not None and option.is_switch:
            # As in ngraph-bridge, any other value is on. On means "not the default".
            is_on = text.strip().lower() not in OFF_WORDS
            found[keyword] = name, is_on == option.switch_value
        elif text and text.strip():
            found[keyword] = name, text
    return found


@cache  # once for each name
def _warn_of_unknown(name: str) -> None:
    known = [variable.removeprefix(_PREFIX) for variable in (*VARIABLES, CONFIG_VARIABLE)]
    nearest = did_you_mean(name.removeprefix(_PREFIX), known)
    logging.warning("%s is set, but has no effect.%s", name, nearest.replace(' "', f' "{_PREFIX}'))
