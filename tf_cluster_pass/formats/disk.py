"""Reads whole files, and puts what the operating system refuses into plain words."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tf_cluster_pass.errors import BadInputError, UnsupportedGraphError, did_you_mean
from tf_cluster_pass.units import format_size

AnyPath = str | os.PathLike[str]

BLOCK_BYTES = 2**20

_HINTS = {
    errno.ENOMEM: "check that it is the right file, or give the process more memory.",
    errno.EBUSY: "if it is a mount point, name a new folder inside it.",
    errno.ENOSPC: "free some space, or write to another disk.",
    errno.EDQUOT: "free some space, or write to another disk.",
    errno.EFBIG: "raise the limit on file size (ulimit -f), or write to another disk.",
    errno.EACCES: "check the permissions, or choose another path.",
    errno.EPERM: "check the permissions, or choose another path.",
    errno.EROFS: "write to a folder that can be changed.",
    errno.EISDIR: "name a file, not a folder.",
    errno.ENOTDIR: "check the path: a part of it is a file, not a folder.",
}


def as_path(value: AnyPath, what: str) -> Path:
    """A user's path, with "~" expanded. Path("") would silently mean the working folder."""
    if not isinstance(value, str | os.PathLike):
        raise BadInputError(
            f"Expected the path of {what}, got a value of type {type(value).__name__}.",
            hint="give a str or a Path. For a GraphDef in memory, use tcp.optimize.",
        )
    text = os.fspath(value)
    if not text or "\0" in text:
        raise BadInputError(f"Expected the path of {what}, got {value!r:.80}.")
    if "://" in text:
        raise BadInputError(
            f'Expected a local path for {what}, got the address "{text}".',
            hint="work on a copy on this machine.",
        )
    return Path(os.path.expanduser(text))


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turns an OSError inside the block into "Cannot ACTION PATH: why"."""
    try:
        yield
    except OSError as error:
        problem = f'Cannot {action} "{path}": {(error.strerror or str(error)).lower()}.'
        if error.errno == errno.ENOENT:
            problem += did_you_mean(path.name, _names_beside(path))
        hint = _HINTS.get(error.errno or 0, "check the path.")
        raise BadInputError(problem, hint=hint) from None


def _names_beside(path: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(path.parent) if name != path.name)
    except OSError:
        return []


def read_file(path: Path, what: str, limit: int) -> bytes:
    """All of a file or a pipe, unless it holds more than `limit` bytes."""
    with explained(f"read {what}", path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        check_size(path, what, size, limit)
        try:
            if size:
                return file.read(size)
            data = bytearray()  # a pipe has no size
            while block := file.read(BLOCK_BYTES):
                data += block
                check_size(path, what, len(data), limit)
            return bytes(data)
        except MemoryError:
            raise OSError(errno.ENOMEM, "There is not enough memory to hold it") from None


def check_size(path: Path, what: str, size: int, limit: int) -> None:
    if size > limit:
        raise UnsupportedGraphError(
            f'"{path}" is too large for {what}: expected at most {format_size(limit)}, '
            f"found {format_size(size)}.",
            hint="check that it is the right file. Large weights belong in a SavedModel's "
            "variables, which may have any size.",
        )
