"""Whatever stops a write, the input and any earlier output stay whole."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.model_files import contents, copy, put, read, small_folder
from tf_cluster_pass.errors import BadInputError
from tf_cluster_pass.formats import atomic, write

NOBODY = 65534
KILLED_IN_MID_WRITE = """
import os, pathlib, signal, sys
from tf_cluster_pass.formats.atomic import publishing
with publishing(pathlib.Path(sys.argv[1]), replace=True) as draft:
    draft.mkdir()
    (draft / "saved_model.pb").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(params=["one step", "two steps"])
def either_rename(request, monkeypatch):
    if request.param == "two steps":
        monkeypatch.setattr(atomic, "_rename_at_once", lambda *_: False)


@pytest.fixture
def source(tmp_path):
    return small_folder(tmp_path / "in", bytes(2**22))


@pytest.fixture
def out(tmp_path):
    return small_folder(tmp_path / "out", b"earlier")


@contextmanager
def nothing_changes(folder):
    before = contents(folder), sorted(os.listdir(folder))
    yield
    assert (contents(folder), sorted(os.listdir(folder))) == before


@contextmanager
def disk_that_fills_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_changes_nothing(tmp_path, source, out):
    put(tmp_path / "report.json", "earlier")
    with nothing_changes(tmp_path), disk_that_fills_at(2**21):
        with pytest.raises(BadInputError, match=r'Cannot write ".*out": file too large'):
            copy(source, out, force=True)
        with pytest.raises(BadInputError, match=r'Cannot write ".*report.json"'):
            atomic.write_file(tmp_path / "report.json", bytes(2**22))


def test_ctrl_c_in_mid_copy_changes_nothing(tmp_path, source, out, monkeypatch):
    def interrupted(_):
        yield b"half"
        raise KeyboardInterrupt

    monkeypatch.setattr(write, "_blocks", interrupted)
    with nothing_changes(tmp_path), pytest.raises(KeyboardInterrupt):
        copy(source, out, force=True)


def test_ctrl_c_between_two_renames_puts_the_old_output_back(tmp_path, source, out, monkeypatch):
    def rename(self, target):
        if self.name == "new":
            raise KeyboardInterrupt
        os.rename(self, target)

    monkeypatch.setattr(atomic, "_rename_at_once", lambda *_: False)
    monkeypatch.setattr(Path, "rename", rename)
    with nothing_changes(tmp_path), pytest.raises(KeyboardInterrupt):
        copy(source, out, force=True)


def test_a_kill_leaves_the_old_output_and_the_next_run_clears_up(tmp_path, source, out):
    earlier = contents(out)
    child = subprocess.run([sys.executable, "-c", KILLED_IN_MID_WRITE, out], check=False)
    assert child.returncode == -signal.SIGKILL
    assert contents(out) == earlier
    assert len(os.listdir(tmp_path)) == 3
    assert contents(copy(source, out, force=True)) == contents(source)
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_a_report_clears_up_after_a_killed_run_too(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_IN_MID_WRITE, tmp_path / "report"], check=False)
    assert len(os.listdir(tmp_path)) == 1
    atomic.write_file(tmp_path / "report", b"whole")
    assert os.listdir(tmp_path) == ["report"]


@pytest.mark.usefixtures("either_rename")
@pytest.mark.parametrize("force", [False, True])
def test_a_run_that_is_overtaken_obeys_force(tmp_path, source, monkeypatch, force):
    other, out = small_folder(tmp_path / "other"), tmp_path / "out"
    blocks = write._blocks

    def overtaken(path):
        monkeypatch.setattr(write, "_blocks", blocks)
        copy(other, out)
        return blocks(path)

    monkeypatch.setattr(write, "_blocks", overtaken)
    if force:
        copy(source, out, force=True)
    else:
        with pytest.raises(BadInputError, match="already exists"):
            copy(source, out)
    assert contents(out) == contents(source if force else other)
    assert sorted(os.listdir(tmp_path)) == ["in", "other", "out"]


def test_of_many_runs_on_one_output_one_wins_whole(tmp_path):
    sources = [small_folder(tmp_path / "in" / str(n), bytes([n]) * 1000) for n in range(4)]
    for n, source in enumerate(sources):
        put(source / "assets" / f"only in {n}", "")
    start = threading.Barrier(len(sources))

    def run(source):
        start.wait()
        for _ in range(5):
            copy(source, tmp_path / "out", force=True)

    with ThreadPoolExecutor(len(sources)) as pool:
        list(pool.map(run, sources))
    assert contents(tmp_path / "out") in [contents(source) for source in sources]
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


@contextmanager
def without_privilege():
    """Permissions do not bind root, as which containers often run the tests."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


def test_a_read_only_folder_is_read_but_not_written():
    with without_privilege(), tempfile.TemporaryDirectory() as name:
        root = Path(name)
        source, out = small_folder(root / "in"), small_folder(root / "locked" / "out", b"earlier")
        for path in (source, *source.rglob("*"), out.parent):
            path.chmod(0o555)
        model = read(source)
        with nothing_changes(root), pytest.raises(BadInputError, match="check the permissions"):
            write.write_model(model, out, force=True)
        write.write_model(model, root / "free")
        put(root / "free" / "variables" / "added", "")


def test_a_pipe_is_written_to_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    atomic.write_file(tmp_path / "pipe", b"report")
    assert os.read(reader, 100) == b"report"
    os.close(reader)


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "latest").symlink_to(put(tmp_path / "real", "old"))
    atomic.write_file(tmp_path / "latest", b"new")
    assert (tmp_path / "real").read_bytes() == b"new"
