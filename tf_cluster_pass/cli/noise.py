"""A filter that drops TensorFlow's start-up noise from its input, and passes all else on.

TensorFlow prints some of it before it reads TF_CPP_MIN_LOG_LEVEL, and logs some as errors although
nothing is wrong. This file runs as a script of its own, and so imports nothing of the package.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

_NOISE = re.compile(
    rb"WARNING: All log messages before absl::InitializeLog"
    rb"|[IW]\d{4} [\d:.]+ +\d+ \S+:\d+\] "  # information and warnings, in absl's form
    rb"|[\d-]+ [\d:.]+: [IW] \S+:\d+\] "  # and in the older form
    rb"|.*failed call to cuInit: .*(\(303\)|\(34\)|CUDA_ERROR_NO_DEVICE)"  # the machine has no GPU
    rb"|.*Unable to register cu\w+ factory: "
)
_CONTINUATION = re.compile(
    rb"\s*$|=== Source Location Trace|\S+\.(cc|h):\d+\s*$|To enable the following instructions"
)


def without_noise(lines: Iterable[bytes]) -> Iterator[bytes]:
    is_noise = False
    for line in lines:
        is_noise = bool(_NOISE.match(line) or (is_noise and _CONTINUATION.match(line)))
        if not is_noise:
            yield line


if __name__ == "__main__":
    for kept in without_noise(sys.stdin.buffer):
        with suppress(OSError):  # nobody reads any more, but the writer must not be blocked
            sys.stdout.buffer.write(kept)
            sys.stdout.buffer.flush()
