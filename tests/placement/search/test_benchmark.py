"""benchmarks/placement.py, judged by the public problems' own scorer where they are at hand."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import public_data

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "placement.py"
BEST_KNOWN = {  # the optimal load, and the lowest latency
    "op_bert_l-3": (27.918568, 408.474),
    "op_bert_l-6": (29.579506, 438.062),
    "op_bert_l-12": (147.477984, 729.567),
    "op_resnet50": (124.348850, 651.121),
    "layer_bert24": (17.789906, 100.219),
    "layer_resnet50": (33.774666, 1156.881),
    "layer_inceptionv3": (51.551864, 1265.230),
    "layer_gnmt": (32.910658, 225.648),
}


def main_of(path, monkeypatch):
    spec = importlib.util.spec_from_file_location(f"script_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    return module.main


@pytest.mark.parametrize("name", BEST_KNOWN)
@pytest.mark.parametrize(("objective", "kind"), [("load", "throughput"), ("latency", "latency")])
def test_public_problem_meets_its_target(name, objective, kind, tmp_path, monkeypatch, capsys):
    folder = public_data.folder() / "placement"
    workload, out = str(folder / kind / f"{name}_inference.json"), str(tmp_path / "out.json")
    assert main_of(SCRIPT, monkeypatch)([workload, "--objective", objective, "--out", out]) == 0
    ours = capsys.readouterr().out
    assert main_of(folder / "score.py", monkeypatch)([workload, out, "--objective", objective]) == 0
    score = capsys.readouterr().out.strip()
    assert score in ours
    load, latency = BEST_KNOWN[name]
    assert float(score) <= (load + 1e-6 if objective == "load" else 1.05 * latency)


def test_a_workload_is_placed_without_tensorflow(tmp_path):
    node = {"cpuLatency": 50, "fpgaLatency": 1, "size": 6}
    workload = {
        "maxFPGAs": 2,
        "maxCPUs": 1,
        "maxSizePerFPGA": 10,
        "nodes": [{"id": key, "supportedOnFpga": key != 8, **node} for key in (9, 8, 7)],
        "edges": [{"sourceId": key, "destId": key + 1, "cost": 1} for key in (7, 8)],
    }
    (tmp_path / "in.json").write_text(json.dumps(workload))
    arguments = [SCRIPT, tmp_path / "in.json", "--out", tmp_path / "out.json"]
    run = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
    )
    assert json.loads((tmp_path / "out.json").read_text()) == {
        "7": "acc0",
        "8": "cpu0",
        "9": "acc1",
    }
    assert "tensorflow" not in run.stderr


def test_a_generated_problem_is_placed(monkeypatch, capsys):
    assert main_of(SCRIPT, monkeypatch)(["--nodes", "3000", "--devices", "4"]) == 0
    assert "balance: 3000 nodes on 4 of 4 devices" in capsys.readouterr().out


def test_a_file_that_is_no_workload_is_refused(tmp_path, monkeypatch, capsys):
    (tmp_path / "in.json").write_text("{}")
    assert main_of(SCRIPT, monkeypatch)([str(tmp_path / "in.json")]) == 2
    assert "is not a workload" in capsys.readouterr().err
