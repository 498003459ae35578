"""Numbered graph dumps, as ngraph-bridge wrote them."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.message import Message

from tf_cluster_pass.formats.atomic import publishing, write_pieces
from tf_cluster_pass.formats.disk import explained

_numbers: defaultdict[tuple[Path, str], Iterator[int]] = defaultdict(itertools.count)
_lock = threading.Lock()


def write_dump(folder: Path, stage: str, graph_def: Message) -> Path:
    """Writes `<stage>_NNNN.pbtxt` under the next free number, so no earlier dump is lost."""
    text = text_format.MessageToString(graph_def).encode()
    with _lock, explained("write to", folder):
        while True:
            path = folder / f"{stage}_{next(_numbers[folder.absolute(), stage]):04}.pbtxt"
            if not path.exists():
                with suppress(FileExistsError):  # another process took the number just now
                    with publishing(path, replace=False) as draft:
                        write_pieces(draft, [text])
                    return path
