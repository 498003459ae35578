"""Other people's models go through the whole pass, and still give their outputs when split."""

import os

import numpy as np
import pytest
import tensorflow as tf

import tf_cluster_pass as tcp
from tests.support import public_data
from tf_cluster_pass.formats.model import open_model

OPTIONS = {"devices": {"CPU:0": "64GiB", "CPU:1": "64GiB"}, "strategy": "balance"}
IS_LONG = "TF_CLUSTER_PASS_LONG" in os.environ
SMALL_NODE_COUNT = 1000


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        if wanted.dtype.kind in "fc":
            np.testing.assert_allclose(actual[name], wanted, rtol=1e-4, atol=1e-5, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name)


def outputs_when_loaded(entry, path, policy=None):
    options = tf.saved_model.LoadOptions(experimental_variable_policy=policy)
    loaded = tf.saved_model.load(str(path), entry["tags"], options)
    make_feed = public_data.runner().make_feed
    feeds = {name: tf.constant(make_feed(name, spec)) for name, spec in entry["feeds"].items()}
    outputs = loaded.signatures[entry["signature"]](**feeds)
    return {name: np.asarray(value) for name, value in outputs.items()}


@pytest.mark.parametrize("entry", public_data.models())
def test_model_gives_the_same_outputs_on_two_devices(entry, tmp_path):
    source, run = public_data.path_of(entry), public_data.runner().run_model
    out = tmp_path / source.name
    interface = public_data.interface_of(entry)
    report = tcp.rewrite(source, out, **OPTIONS, **interface)
    assert [device.name for device in report.devices] == ["CPU:0", "CPU:1"]
    if not entry["runnable"]:
        return
    expected = run(entry)
    assert_same(run(entry, out, cpus=2), expected)
    if interface and (IS_LONG or report.graphs[0].node_count < SMALL_NODE_COUNT):
        tcp.rewrite(source, out, force=True, **OPTIONS)  # as a user would first try it
        assert_same(run(entry, out, cpus=2), expected)
    with open_model(out) as model:
        objects = model.meta_graphs[0].object_graph_def.nodes
    # Without Keras 2, TensorFlow cannot load an optimizer's slots, from the original either.
    if objects and not any(saved.slot_variables for saved in objects):
        expected = outputs_when_loaded(entry, source)
        for policy in (None, "save_variable_devices"):
            assert_same(outputs_when_loaded(entry, out, policy), expected)
