"""Reads a Config from a file of text proto or JSON, told apart by content."""

from __future__ import annotations

from pathlib import Path

from tf_cluster_pass import limits
from tf_cluster_pass.formats.disk import read_file
from tf_cluster_pass.formats.text import decode_file, parse_json, parse_text
from tf_cluster_pass.protos.config_pb2 import Config


def read_config(path: Path) -> Config:
    text = decode_file(read_file(path, "a config", limits.MAX_CONFIG_BYTES), path)
    parse = parse_json if text.lstrip().startswith(("{", "[")) else parse_text
    config = Config()
    parse(text, config, path)
    return config
