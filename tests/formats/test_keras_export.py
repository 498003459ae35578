import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.model_files import contents, copy, put, read
from tf_cluster_pass.errors import BadInputError, UnsupportedGraphError
from tf_cluster_pass.formats.model import Kind

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def saved(path, layer=None):
    model = keras.Sequential([keras.Input([3], name="x"), layer or keras.layers.Dense(2)])
    model.save(path)
    return model


@pytest.mark.parametrize("form", ["model.keras", "model.h5", "renamed", "unpacked"])
def test_a_keras_model_becomes_a_saved_model_in_silence(tmp_path, capsys, form):
    path = tmp_path / (form if "." in form else "model.keras")
    model = saved(path)
    if form == "renamed":
        path = path.rename(tmp_path / "model.h5")
    if form == "unpacked":
        with zipfile.ZipFile(path) as archive:
            archive.extractall(path := tmp_path / form)
    before = contents(path)
    capsys.readouterr()
    out = copy(path, tmp_path / "out")
    assert capsys.readouterr() == ("", "")
    assert contents(path) == before
    loaded = tf.saved_model.load(str(out))
    (result,) = loaded.signatures["serving_default"](tf.constant(X)).values()
    np.testing.assert_allclose(result, model(X), rtol=1e-6)


def test_the_export_is_removed_afterwards(tmp_path):
    saved(tmp_path / "model.keras")
    model = read(tmp_path / "model.keras")
    assert model.kind is Kind.SAVED_MODEL
    assert not model.saved_model_dir.exists()


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_code_in_a_lambda_layer_never_runs(tmp_path, capfd, name):
    saved(tmp_path / name, keras.layers.Lambda(lambda x: print("it ran") or x))
    capfd.readouterr()
    with pytest.raises(UnsupportedGraphError, match=r"holds Python code.*\nTry: .*model.export"):
        read(tmp_path / name)
    assert "it ran" not in "".join(capfd.readouterr())


def test_a_keras_2_lambda_is_refused_without_relying_on_keras(tmp_path, monkeypatch):
    monkeypatch.setattr(keras.saving, "load_model", lambda *_, **__: pytest.fail("loaded"))
    layer = {"class_name": "Lambda", "config": {"function": ["4wE="], "function_type": "lambda"}}
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.attrs["model_config"] = json.dumps({"config": {"layers": [layer]}})
    with pytest.raises(UnsupportedGraphError, match="holds Python code"):
        read(tmp_path / "model.h5")


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_custom_layer_is_named_in_a_short_message(tmp_path, name):
    class Doubler(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    saved(tmp_path / name, Doubler())
    with pytest.raises(BadInputError, match=r"Doubler.*\nTry: .*model.export") as raised:
        read(tmp_path / name)
    assert len(str(raised.value)) < 700


def test_weights_alone_are_not_a_model(tmp_path):
    saved(tmp_path / "model.keras").save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(BadInputError, match="no model in it, such as weights alone"):
        read(tmp_path / "model.weights.h5")


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_a_keras_file_that_was_cut_short_says_so(tmp_path, name):
    saved(tmp_path / name)
    with pytest.raises(BadInputError, match=r"cut short|damaged"):
        read(put(tmp_path / name, contents(tmp_path / name)[:2000]))
