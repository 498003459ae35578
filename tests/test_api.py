import json

import numpy as np
import pytest
import tensorflow as tf

import tf_cluster_pass as tcp
from tests.support import graphs, reports

OUTPUTS = {"report": "r.json", "html": "r.html", "dot": "r.dot", "tensorboard": "logs"}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.pb").write_bytes(reports.layers().SerializeToString())
    return tmp_path / "model.pb"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_optimize_splits_a_copy_that_gives_the_same_results():
    before = reports.layers()
    result = tcp.optimize(before, fetches=["layer3/tanh"], devices=reports.TWO_DEVICES)
    assert before == reports.layers()
    assert {node.device for node in result.graph_def.node} >= {"/device:CPU:0", "/device:CPU:1"}
    assert len(result.report.graphs[0].clusters) == 2
    graphs.assert_same_results(before, result.graph_def, ["layer3/tanh"], {"x": np.ones((1, 256))})


@pytest.mark.parametrize("wrong", ["model.pb", None, tf.Graph(), tf.compat.v1.MetaGraphDef()])
def test_optimize_refuses_what_is_not_a_graph_def(wrong):
    with pytest.raises(tcp.BadInputError, match=f"expected a GraphDef.*{type(wrong).__name__}"):
        tcp.optimize(wrong)


def test_plan_writes_nothing_and_gives_a_batch_size_that_is_tight(model):
    largest = tcp.plan(model, devices=reports.TWO_DEVICES).largest_batch_size
    assert list(files_in(model.parent)) == [model]
    tcp.plan(model, devices=reports.TWO_DEVICES, batch_size=largest)
    with pytest.raises(tcp.DoesNotFitError):
        tcp.plan(model, devices=reports.TWO_DEVICES, batch_size=largest + 1)


def test_warnings_are_logged_once(model, caplog):
    (warning,) = tcp.plan(model).warnings
    assert caplog.messages.count(warning) == 1


def test_rewrite_checks_out_before_it_reads_the_model(model, tmp_path):
    (tmp_path / "broken.pb").write_bytes(b"")
    with pytest.raises(tcp.BadInputError, match="already exists"):
        tcp.rewrite("broken.pb", model)


def test_rewrite_replaces_only_with_force_and_verifies(model):
    tcp.rewrite(model, "out.pb")
    tcp.rewrite(model, "out.pb", force=True, devices=reports.TWO_DEVICES)
    assert b"CPU:1" in model.with_name("out.pb").read_bytes()
    assert tcp.verify(model, "out.pb").is_same


def test_reports_are_written_but_no_model_when_it_does_not_fit(model, tmp_path):
    with pytest.raises(tcp.DoesNotFitError) as caught:
        tcp.rewrite(model, "out.pb", devices={"CPU:0": "300KiB"}, **OUTPUTS)
    assert {path.name for path in tmp_path.iterdir()} == {"model.pb", *OUTPUTS.values()}
    assert json.loads((tmp_path / "r.json").read_text())["failure"] == str(caught.value)


def test_pictures_change_no_report_and_are_the_same_each_time(model, tmp_path):
    report = tcp.plan(model, devices=reports.TWO_DEVICES, **OUTPUTS)
    first = files_in(tmp_path)
    assert report == tcp.plan(model, devices=reports.TWO_DEVICES)
    tcp.plan(model, devices=reports.TWO_DEVICES, **OUTPUTS)
    assert files_in(tmp_path) == first


@pytest.mark.parametrize("keyword", OUTPUTS)
def test_no_output_replaces_the_model(model, tmp_path, keyword):
    (tmp_path / "link").symlink_to(model)
    before = files_in(tmp_path)
    for path in (model, "link"):
        with pytest.raises(tcp.BadInputError, match="never changed"):
            tcp.plan(model, **{keyword: path})
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    "outputs",
    [
        {"html": "./out.pb"},
        {"html": "a", "report": "a"},
        {"dot": "folder"},
        {"tensorboard": __file__},
    ],
)
def test_outputs_that_clash_are_refused_before_anything_is_written(model, tmp_path, outputs):
    (tmp_path / "folder").mkdir()
    with pytest.raises(tcp.BadInputError):
        tcp.rewrite(model, "out.pb", **outputs)
    assert list(files_in(tmp_path)) == [model]


def test_a_report_may_lie_inside_the_rewritten_model(tmp_path):
    model, out = reports.save_looping_model(tmp_path / "model"), tmp_path / "out"
    tcp.rewrite(model, out, report=out / "report.json")
    assert {"saved_model.pb", "report.json"} <= {path.name for path in out.iterdir()}


def test_a_mistyped_keyword_gets_a_suggestion(model):
    with pytest.raises(tcp.BadInputError, match='Did you mean "batch_size"'):
        tcp.plan(model, batchsize=2)


def test_devices_gives_budgets_and_their_source():
    (device,) = tcp.devices(devices={"gpu:3": "8GB"}, headroom="10%")
    assert (device.name, device.capacity_bytes, device.headroom_bytes) == ("GPU:3", 8e9, 8e8)
    assert [device.name for device in tcp.devices()][-4:] == ["CPU:0", "CPU:1", "CPU:2", "CPU:3"]


def test_force_and_tolerance_take_their_flags_text(model):
    tcp.rewrite(model, "out.pb")
    with pytest.raises(tcp.BadInputError, match="already exists"):
        tcp.rewrite(model, "out.pb", force="false")
    assert tcp.verify(model, "out.pb", tolerance="1e-3").is_same
    with pytest.raises(tcp.BadInputError, match=r'tolerance: expected a number .*"tight"'):
        tcp.verify(model, "out.pb", tolerance="tight")


def test_no_output_replaces_the_config_or_the_inputs(model, tmp_path):
    (tmp_path / "plan.json").write_text('{"batch_size": 2}')
    np.savez("x.npz", x=np.ones((1, 256), np.float32))
    before = files_in(tmp_path)
    for keyword, path in {"config": "plan.json", "inputs": "x.npz"}.items():
        with pytest.raises(tcp.BadInputError, match="never changed"):
            tcp.plan(model, report=path, **{keyword: path})
    assert files_in(tmp_path) == before
