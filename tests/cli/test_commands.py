"""The commands, run in this process. test_terminal.py starts the real program."""

import json
import logging

import pytest
from google.protobuf import json_format

import tf_cluster_pass as tcp
from tests.support import reports
from tf_cluster_pass import api
from tf_cluster_pass.cli import main
from tf_cluster_pass.cli.parser import parse_arguments
from tf_cluster_pass.config.options import OPTIONS
from tf_cluster_pass.protos.report_pb2 import Report

TWO = "--device CPU:0=600KiB --device CPU:1=600KiB"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.pb").write_bytes(reports.layers().SerializeToString())

    def run(line, status=0):
        actual = main(line.split())
        printed = capsys.readouterr()
        assert actual == status, printed
        assert "Traceback" not in printed.err
        return printed

    return run


def test_plan_prints_the_summary_and_warns_on_standard_error(cli):
    out, err = cli(f"plan model.pb {TWO}")
    assert "600 KiB" in out
    assert out.split("\n\n")[-1].startswith("What splits this model most")
    assert err.startswith("Warning: ")
    assert "--batch-size" in err


def test_flags_keywords_and_config_give_one_report(cli, tmp_path):
    config = {
        "devices": [{"name": name, "memory": size} for name, size in reports.TWO_DEVICES.items()],
        "input_shapes": [{"name": "x", "dims": [2, 256]}],
        "fetches": ["layer2/tanh"],
        "disabled_ops": ["Tanh"],
        "min_cluster_size": 1,
        "strategy": "balance",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    cli("plan model.pb --config config.json --report config.out")
    cli(
        f"plan {TWO} --input-shape x=2,256 --fetch layer2/tanh model.pb --disabled-ops Tanh "
        "--min-cluster-size 1 --strategy balance --report flags.out"
    )
    keywords = config | {"devices": reports.TWO_DEVICES, "input_shapes": {"x": [2, 256]}}
    texts = [(tmp_path / name).read_text() for name in ("config.out", "flags.out")]
    found = [tcp.plan("model.pb", **keywords), *(json_format.Parse(t, Report()) for t in texts)]
    for device in (device for report in found for device in report.devices):
        device.ClearField("capacity_source")
    assert found[0] == found[1] == found[2] != tcp.plan("model.pb", devices=reports.TWO_DEVICES)


@pytest.mark.parametrize("option", OPTIONS, ids=lambda option: option.keyword)
def test_each_option_has_a_flag_and_is_unset_without_it(option):
    def parsed(*words):
        return parse_arguments(["plan", "model", *words])[1][option.keyword]

    assert parsed() is None
    if option.is_switch:
        assert parsed(option.flag) is option.switch_value
        assert parsed(option.opposite_flag) is (not option.switch_value)
    else:
        assert parsed(option.flag, "a", option.flag, "b") == (["a", "b"] if option.repeats else "b")


def test_rewrite_then_verify_and_a_difference_is_status_1(cli, tmp_path):
    assert cli(f"rewrite model.pb -o out.pb {TWO} --html a.html").out.endswith("out.pb, a.html\n")
    assert "--force" in cli("rewrite model.pb -o out.pb", status=2).err
    assert "layer3/tanh" in cli("verify model.pb out.pb").out
    other = reports.layers()
    other.node[-1].op = "Sin"
    (tmp_path / "other.pb").write_bytes(other.SerializeToString())
    cli("verify model.pb other.pb", status=1)
    cli("verify model.pb other.pb --tolerance 10")


def test_a_model_that_does_not_fit_is_status_3_and_still_has_its_page(cli, tmp_path):
    out, err = cli("rewrite model.pb -o out.pb --device CPU:0=600KiB --html a.html", status=3)
    assert (out, "Partitioning failed" in err, "from --device" in err) == ("", True, True)
    assert {path.name for path in tmp_path.iterdir()} == {"model.pb", "a.html"}


def test_explain_takes_one_node_or_two_around_flags(cli):
    assert "CPU:1" in cli(f"explain model.pb layer3/tanh {TWO}").out
    assert "They are apart" in cli(f"explain model.pb layer0/tanh {TWO} layer3/tanh").out
    assert "Did you mean" in cli("explain model.pb layer0/tahn", status=2).err
    assert "came nearest" in cli("explain model.pb layer0/tanh --device CPU:0=1KiB", status=3).out


def test_devices_echoes_budgets(cli):
    row = cli("devices --device gpu:0=8gb").out.splitlines()[1]
    assert row.split() == ["GPU:0", "7.45", "GiB", "0", "B", "--device"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "expected a command"),
        ("plna model.pb", 'Did you mean "plan"'),
        ("plan", "MODEL"),
        ("plan model.pb more.pb", '"more.pb" is one too many'),
        ("plan model.pb --batch 2", 'Did you mean "--batch-size"'),
        ("plan model.pb --batch-size -1", "--batch-size"),
        ("plan model.pb --device CPU:0=64MiBGiB", "64MiBGiB"),
        ("plan model.pb --flagfile=missing", "missing"),
        ("plan model.pb --verbosity=loud", "loud"),
        ("plan modle.pb", 'Did you mean "model.pb"'),
        ("rewrite model.pb", "-o"),
        ("verify model.pb model.pb --tolerance nan", "--tolerance"),
        ("worker --memory lots", "--memory"),
        ("run", "expected a script"),
        ("run missing.py", "missing.py"),
    ],
)
def test_bad_usage_is_status_2_and_says_what_is_wrong(cli, line, words):
    out, err = cli(line, status=2)
    assert out == ""
    assert words in err


@pytest.mark.parametrize(
    ("line", "target"),
    [("--strict a.py", "script"), ("--strict -m a.py", "module")],
)
def test_flags_after_a_script_are_its_own(line, target):
    own = ["-m", "--help", "--batch-size=2", "--flagfile=x", "y"]
    _, arguments = parse_arguments(["run", *line.split(), *own])
    assert arguments[target] == ["a.py", *own]
    assert (arguments["strict"], arguments["batch_size"]) == (True, None)


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (KeyboardInterrupt(), 130, "Interrupted"),
        (MemoryError(), 2, "out of memory"),
        (KeyError("\x1b[2J"), 2, "--verbosity=1"),
    ],
)
def test_nothing_ends_in_a_traceback(cli, monkeypatch, error, status, words):
    def fail(*args, **keywords):
        raise error

    monkeypatch.setattr(api, "process_model", fail)
    assert words in cli("plan model.pb", status).err


def test_a_warning_is_printed_once_whatever_handlers_exist(cli, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    for _ in range(2):
        assert cli("plan model.pb").err.count("Unknown dimensions") == 1


def test_explain_adds_the_keywords_for_a_python_caller_only(cli):
    printed = cli("explain model.pb layer0/tanh --disabled-ops Tanh --no-memory-check").out
    answer = tcp.explain("model.pb", "layer0/tanh", disabled_ops="Tanh", memory_check=False)
    before, note, after = answer.partition(" In Python, --disabled-ops is disabled_ops=")
    assert note
    assert f"{before}{after}\n" == printed
    assert "In Python" not in cli("explain model.pb layer0/tanh --device CPU:0=1KiB", 3).out


def test_a_new_plan_of_a_rewritten_model_is_not_passed_off_as_its_own(cli):
    cli(f"rewrite model.pb -o out.pb {TWO}")
    assert "already rewritten" in cli("explain out.pb x").err
    assert "already rewritten" not in cli(f"plan out.pb {TWO}").err + cli("plan model.pb").err
