"""The program as a process: what it imports, what it prints, and how it ends."""

import os
import signal
import subprocess
import sys

import pytest

import tf_cluster_pass as tcp
from tests.support import reports
from tf_cluster_pass.cli.noise import without_noise

PROGRAM = [sys.executable, "-m", "tf_cluster_pass"]


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_help_version_and_usage_errors_do_not_import_tensorflow():
    done = python(
        """
import sys
from tf_cluster_pass.cli import main
commands = "plan rewrite verify explain devices run worker bench".split()
assert {main([*words, "--help"]) for words in [[], *([c] for c in commands)]} == {0}
assert (main(["--version"]), main(["plan"]), main(["plan", "m", "--devise"])) == (0, 2, 2)
assert "tensorflow" not in sys.modules
"""
    )
    assert done.returncode == 0, done.stderr
    assert f"tf-cluster-pass {tcp.__version__}\n" in done.stdout
    assert "--device NAME=SIZE" in done.stdout


def test_an_ascii_terminal_gets_the_summary_and_no_noise(tmp_path):
    model = tmp_path / "modèle.pb"
    model.write_bytes(reports.layers().SerializeToString())
    command = [*PROGRAM, "plan", model, "--batch-size=1"]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.decode("ascii").startswith(f"{tmp_path}/mod\\xe8le.pb: 1 cluster")


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PROGRAM, "devices"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_behind_standard_output_is_an_error_in_words():
    done = in_a_command("os.dup2(os.open('/dev/full', os.O_WRONLY), 1); commands.show('table')")
    assert done.returncode == 2
    assert done.stderr.splitlines()[0].startswith("Cannot write to standard output")
    assert len(done.stderr.splitlines()) == 2


def in_a_command(statement):
    """Runs a statement as the body of a command, without the cost of TensorFlow."""
    return python(
        f"""
import os, resource, signal, sys, time
from tf_cluster_pass.cli import commands, main
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
os.setpgid(0, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
def command(name, flags):
    {statement}
commands.offline = command
sys.exit(main(["devices"]))
"""
    )


def test_ctrl_c_ends_with_one_word():
    done = in_a_command("os.killpg(os.getpid(), signal.SIGINT); time.sleep(60)")
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


def test_the_last_words_of_an_abort_are_not_lost():
    done = in_a_command("os.write(2, b'F0000 00:00:1.2 3 a.cc:4] no AVX\\n'); os.abort()")
    assert (done.returncode, done.stderr) == (-signal.SIGABRT, "F0000 00:00:1.2 3 a.cc:4] no AVX\n")


def test_only_noise_is_dropped():
    noise = [
        b"WARNING: All log messages before absl::InitializeLog() is called are written to STDERR\n",
        b"I0000 00:00:1798204567.888897   10488 port.cc:153] oneDNN custom operations are on.\n",
        b"2024-05-01 10:00:00.1: E a/cuda_dnn.cc:9] Unable to register cuDNN factory: again\n",
        b"E0000 00:00:1.1 1 cuda_platform.cc:57] failed call to cuInit: UNKNOWN ERROR (303)\n",
        b"=== Source Location Trace: === \n",
        b"external/xla/xla/stream_executor/cuda/cuda_status.cc:50\n",
        b"\n",
    ]
    real = [
        b"E0000 00:00:1.1 1 a.cc:57] failed call to cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH\n",
        b"=== Source Location Trace: === \n",
        b"\n",
        b"printed by the model \xff\n",
    ]
    assert list(without_noise([*noise, *real, *noise])) == real
