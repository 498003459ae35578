"""Numbered graph dumps, as ngraph-bridge wrote them."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import Message

from tf_cluster_pass.formats.atomic import write_file
from tf_cluster_pass.formats.disk import explained

_numbers: defaultdict[tuple[Path, str], Iterator[int]] = defaultdict(itertools.count)
_lock = threading.Lock()


def write_dump(folder: Path, stage: str, graph_def: Message) -> Path:
    """Writes `<stage>_NNNN.pbtxt` under the next free number, so no earlier dump is lost."""
    with _lock, explained("write to", folder):
        names = (f"{stage}_{number:04}.pbtxt" for number in _numbers[folder.absolute(), stage])
        path = next(folder / name for name in names if not (folder / name).exists())
    write_file(path, text_format.MessageToString(graph_def).encode())
    return path
