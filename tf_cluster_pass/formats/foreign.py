"""Says what a file is when it is not a model that the pass can read, and what to do about it."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from tf_cluster_pass.errors import BadInputError

EXPECTED = "a SavedModel, a GraphDef, a MetaGraphDef, or a .keras or .h5 model"
CHECKPOINT = (
    "a checkpoint, which holds weights but no graph",
    "give its .meta file if it has one, or restore it in your program and export a SavedModel.",
)
LFS_POINTER = b"version https://git-lfs"

_HEAD_BYTES = 4096
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # ends a checkpoint's .index file
_FROM_SOURCE = "give the TensorFlow model that it was converted from."
_UNPACK = "unpack it, and give the model inside."
_PYTORCH = ("a PyTorch file or a Python pickle", "export the model as a TensorFlow SavedModel.")

# How each kind of file begins, what it is, and what to try.
_SIGNATURES = [
    (re.compile(pattern, re.DOTALL), what, hint)
    for pattern, what, hint in (
        (
            LFS_POINTER,
            "a Git LFS pointer, not the file that it stands for",
            'run "git lfs pull" in its repository.',
        ),
        (
            rb"(?i)\s*<(!doctype|html|head|body|\?xml|!--)",
            "an HTML or XML page",
            "download the model again, from the link to the raw file.",
        ),
        (rb".{4}TFL3", "a TensorFlow Lite (TFLite) model", _FROM_SOURCE),
        (rb"PK\x03\x04.*\.pkl|\x80[\x02-\x05]", *_PYTORCH),
        (rb"PK\x03\x04.{26}[^\0]{1,200}\.npy|\x93NUMPY", "a NumPy file", "give a model instead."),
        (rb"PK\x03\x04", "a zip archive, or a .keras file that was cut short", _UNPACK),
        (rb"\x1f\x8b|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar", "an archive", _UNPACK),
        (rb"\s*model_checkpoint_path", *CHECKPOINT),
        (rb'.{4}\0{4}\{"', "a safetensors file, which holds weights but no graph", _FROM_SOURCE),
        (rb'\{\s*"format_version".*"model"', "a report of this pass", "give the model itself."),
        (rb"\s*[{\[]\s*[\"{\[\]}]", "JSON, such as a TensorFlow.js model", _FROM_SOURCE),
        # ONNX begins with its version, from 3 up, in the field where a SavedModel has 1.
        (rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", "an ONNX model", _FROM_SOURCE),
    )
]


def refusal(path: Path, what: str, hint: str) -> BadInputError:
    return BadInputError(f'Cannot read "{path}": it is {what}. Expected {EXPECTED}.', hint=hint)


def recognise(data: bytes, path: Path) -> BadInputError | None:
    """The refusal for a well-known kind of file, or None."""
    if data.endswith(_TABLE_MAGIC):
        return refusal(path, *CHECKPOINT)
    head = data[:_HEAD_BYTES].removeprefix(codecs.BOM_UTF8)
    if len(data) < _HEAD_BYTES and not head.strip():
        return refusal(path, "empty", "export or download the model again.")
    for pattern, what, hint in _SIGNATURES:
        if pattern.match(head):
            return refusal(path, what, hint)
    return None
