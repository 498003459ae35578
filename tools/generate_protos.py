"""Writes the Python code and type stubs for protos/, or with --check says whether they are current.

protoc must be 3.21: its code imports under the protobuf of every supported TensorFlow.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("tf_cluster_pass/protos")
PROTOC_VERSION = "3.21."


def generate() -> dict[str, bytes]:
    """The generated files' contents by name."""
    with tempfile.TemporaryDirectory() as folder:
        sources = sorted(str(PACKAGE / source.name) for source in (ROOT / "protos").glob("*.proto"))
        outputs = [f"--python_out={folder}", f"--pyi_out={folder}"]
        # The mapping gives the messages their importable module name, which pickle needs.
        mapping = f"--proto_path={PACKAGE}={ROOT / 'protos'}"
        subprocess.run(["protoc", mapping, *outputs, *sources], check=True, cwd=folder)
        return {file.name: file.read_bytes() for file in (Path(folder) / PACKAGE).iterdir()}


def main() -> str | None:
    found = "none"
    if shutil.which("protoc"):
        found = subprocess.check_output(["protoc", "--version"], text=True).split()[-1]
    if not found.startswith(PROTOC_VERSION):
        return f"expected protoc {PROTOC_VERSION}x (Debian 12's protobuf-compiler), found {found}"
    for name, content in generate().items():
        target = ROOT / PACKAGE / name
        if "--check" not in sys.argv:
            target.write_bytes(content)
        elif not target.exists() or target.read_bytes() != content:
            return f"{PACKAGE / name} is out of date: run `make protos`"
    return None


if __name__ == "__main__":
    sys.exit(main())
