"""Public models and placement problems. They are other people's files, so they live elsewhere."""

import importlib.util
import json
import os
from functools import cache
from pathlib import Path

import pytest

VARIABLE = "TF_CLUSTER_PASS_TEST_DATA"
REASON = f"{VARIABLE} does not name the folder of public test data"


def folder():
    if not os.environ.get(VARIABLE):
        pytest.skip(REASON)
    return Path(os.environ[VARIABLE]).resolve()


def models(keep=lambda entry: True):
    """One pytest parameter for each manifest entry, with `root` set to the models' folder."""
    if not os.environ.get(VARIABLE):
        return [pytest.param(None, marks=pytest.mark.skip(reason=REASON))]
    root = folder() / "models"
    entries = json.loads((root / "manifest.json").read_text())
    return [pytest.param({**e, "root": str(root)}, id=e["name"]) for e in entries if keep(e)]


def path_of(entry):
    return Path(entry["root"]) / entry["path"]


def interface_of(entry):
    """The keywords that tell the pass what callers feed and fetch."""
    if entry["kind"] == "saved_model" or not entry["runnable"]:
        return {}
    fetches = [*entry["fetches"], *entry.get("init_ops", []), *entry.get("step_ops", [])]
    return {"feeds": list(entry["feeds"]), "fetches": fetches}


@cache
def runner():
    """The data's own `run_model.py`, which runs a model in stock TensorFlow."""
    spec = importlib.util.spec_from_file_location("run_model", folder() / "models/run_model.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
