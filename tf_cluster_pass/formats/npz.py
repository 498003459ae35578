"""Reads example inputs from an .npz file. Pickled objects could run code, and are refused."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np
import numpy.typing as npt

from tf_cluster_pass.errors import BadInputError
from tf_cluster_pass.formats.disk import explained

_SAVE_AGAIN = 'save them with numpy.savez("inputs.npz", x=array), one keyword for each input.'
_DAMAGE = (
    ValueError, EOFError, MemoryError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def read_arrays(path: Path) -> dict[str, npt.NDArray[np.generic]]:
    with explained("read the inputs", path), path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise BadInputError(f'"{path}" is not an .npz file of named arrays.', hint=_SAVE_AGAIN)
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                arrays = {name: archive[name] for name in archive.files}
        except _DAMAGE as error:
            if "allow_pickle" in str(error):
                raise BadInputError(
                    f'"{path}" holds Python objects, and reading those could run code.',
                    hint='store strings as array.astype("S"), and numbers in a numeric type.',
                ) from None
            raise BadInputError(f'"{path}" is damaged: {error}.', hint=_SAVE_AGAIN) from None
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise BadInputError(f'"{path}" does not hold arrays alone.', hint=_SAVE_AGAIN)
    return arrays
