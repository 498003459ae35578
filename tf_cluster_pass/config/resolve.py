"""Settles each option: a keyword or flag, then the environment, then the config, then the default.

One source wins an option whole: lists from two sources are never joined.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tf_cluster_pass.config import values
from tf_cluster_pass.config.environment import CONFIG_VARIABLE, read_environment
from tf_cluster_pass.config.options import BY_KEYWORD
from tf_cluster_pass.errors import BadInputError, did_you_mean
from tf_cluster_pass.formats.config_file import read_config
from tf_cluster_pass.formats.disk import AnyPath, as_path
from tf_cluster_pass.protos.config_pb2 import Config
from tf_cluster_pass.settings import Settings

# These are not options, but are given beside them, so a mistyped keyword may mean one.
_PATH_KEYWORDS = ("config", "dot", "html", "report", "tensorboard")


def resolve(
    config: Config | AnyPath | None = None, *, spelled_as_flags: bool = False, **keywords: Any
) -> Settings:
    """A keyword of None is not given. With `spelled_as_flags`, messages name the flags."""
    _check_keywords(keywords)
    given = {keyword: value for keyword, value in keywords.items() if value is not None}
    chosen = _from_config(config)
    for keyword, (variable, value) in read_environment().items():
        if keyword not in given:
            parsed = _parse(keyword, value, variable)
            if keyword != "cluster" or parsed:  # TF_CONFIG often names no cluster
                chosen[keyword] = parsed
    for keyword, value in given.items():
        source = BY_KEYWORD[keyword].flag if spelled_as_flags else f"{keyword}="
        chosen[keyword] = _parse(keyword, value, source)
    return Settings(**chosen)


def _check_keywords(keywords: Mapping[str, object]) -> None:
    for keyword in keywords:
        if keyword not in BY_KEYWORD:
            nearest = did_you_mean(keyword, {*BY_KEYWORD, *_PATH_KEYWORDS} - {keyword})
            hint = "correct it." if nearest else f"use one of {', '.join(sorted(BY_KEYWORD))}."
            raise BadInputError(f'There is no option "{keyword}".{nearest}', hint=hint)


def _from_config(config: Config | AnyPath | None) -> dict[str, Any]:
    if config is None:
        if not (path := os.environ.get(CONFIG_VARIABLE, "").strip()):
            return {}
        with values.about(CONFIG_VARIABLE):
            return _from_config(path)
    if isinstance(config, Config):
        message, place = config, "the config"
    else:
        file = as_path(config, "a config file", "give a path or a Config, or set keywords.")
        message, place = read_config(file), f'"{file}"'
    return {
        field.name: _parse(field.name, value, f"{field.name} in {place}", place)
        for field, value in message.ListFields()
    }


def _parse(keyword: str, value: object, source: str, origin: str = "") -> Any:
    """`source` names the setting in errors, and `origin` where a device's budget is from."""
    with values.about(f"Bad value for {source.removesuffix('=')}"):
        parsed = BY_KEYWORD[keyword].parser(value)
    if keyword == "devices":
        return tuple(replace(device, source=origin or source) for device in parsed)
    return parsed
