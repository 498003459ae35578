"""Small values kept between runs, one file a key.

A cache only saves time. An entry that is damaged or unreadable counts as missing, and one that
cannot be written costs a warning. Writes are atomic, so runs may share a folder without locks.
"""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from absl import logging

from tf_cluster_pass.errors import ClusterPassError
from tf_cluster_pass.formats.atomic import write_file
from tf_cluster_pass.formats.disk import read_file

_MAX_ENTRY_BYTES = 2**26


def read(folder: Path | None, key: str) -> bytes | None:
    """What `write` stored under `key`. A folder of None means the user's cache folder."""
    try:
        entry = read_file(_path(folder, key), "a cache entry", _MAX_ENTRY_BYTES)
    except ClusterPassError:
        return None
    checksum, _, data = entry.partition(b"\n")
    return data if checksum == _digest(data).encode() else None


def write(folder: Path | None, key: str, data: bytes) -> None:
    try:
        write_file(_path(folder, key), _digest(data).encode() + b"\n" + data)
    except ClusterPassError as error:
        logging.warning("%s The next run will have to measure again.", error.problem)


def _path(folder: Path | None, key: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return (folder or Path(home, "tf-cluster-pass")) / _digest(key.encode(errors="replace"))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
