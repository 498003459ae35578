import numpy as np
import pytest
import tensorflow as tf

from tests.support.memory import built, given, saved, shape_of, tf1, trace_of, tracer_of
from tf_cluster_pass.errors import BadInputError, ShapeMismatchError


@pytest.fixture(scope="module")
def two_signatures(tmp_path_factory):
    def signature(name, *shape):
        spec = tf.TensorSpec(shape, name=name)
        return tf.function(lambda x: {"y": x * 2.0}).get_concrete_function(spec)

    signatures = {
        "see": signature("image", None, 224, 224, 3),
        "hear": signature("sound", None, None),
    }
    return saved(tf.Module(), tmp_path_factory.mktemp("model"), signatures)


def planned(model, **options):
    return {r.name: (tuple(r.shape), r.assumed) for r in tracer_of(model, **options).inputs.reports}


def test_unknown_dimensions_are_one_and_named(two_signatures):
    assert planned(two_signatures) == {"image": ((1, 224, 224, 3), True), "sound": ((1, 1), True)}
    (warning,) = trace_of(two_signatures).warnings
    for part in ('"image" [?, 224, 224, 3]', '"sound" [?, ?]', "--batch-size", "--input-shape"):
        assert part in warning


def test_batch_size_sets_leading_dimensions_only(two_signatures):
    expected = {"image": ((8, 224, 224, 3), False), "sound": ((8, 1), True)}
    assert planned(two_signatures, batch_size=8) == expected


@pytest.mark.parametrize("name", ["sound", "hear_sound", "hear_sound:0"])
def test_input_goes_by_key_node_or_tensor_and_beats_the_batch_size(two_signatures, name):
    found = planned(two_signatures, input_shapes={name: (3, 50)}, batch_size=8)
    assert found["sound"] == ((3, 50), False)


def test_example_gives_what_the_batch_size_does_not(two_signatures):
    examples = {"sound": np.zeros((2, 70))}
    assert planned(two_signatures, inputs=examples)["sound"] == ((2, 70), False)
    assert planned(two_signatures, inputs=examples, batch_size=8)["sound"] == ((8, 70), False)


@pytest.mark.parametrize("shape", [(8, 224, 224), (8, 224, 224, 4)])
def test_wrong_shape_shows_both(two_signatures, shape):
    with pytest.raises(ShapeMismatchError) as caught:
        trace_of(two_signatures, input_shapes={"image": shape})
    assert caught.value.problem == f'input "image": expected [?, 224, 224, 3], got {list(shape)}'


def test_unknown_name_gets_a_suggestion(two_signatures):
    with pytest.raises(BadInputError, match='Did you mean "image"'):
        trace_of(two_signatures, input_shapes={"imgae": (1,)})


def test_fixed_inputs_have_no_batch():
    tracer = tracer_of(built(lambda: given(2, 3)), batch_size=8)
    assert tracer.inputs.batch_size is None
    assert "has no effect" in tracer.trace().warnings[0]


def test_fed_inner_tensor_has_the_shape_that_its_producer_would_give():
    graph_def = built(lambda: -tf.matmul(given(None, 4), tf.ones([4, 9]), name="inner"))
    assert planned(graph_def, feeds=("inner",), batch_size=5) == {"inner": ((5, 9), False)}
    assert trace_of(graph_def, feeds=("inner",)).weight_names == []


def test_iterator_is_an_input():
    def build():
        batches = tf.data.Dataset.from_tensors(tf.zeros([6])).repeat().batch(3)
        return tf1.data.make_one_shot_iterator(batches).get_next()

    assert shape_of(trace_of(built(build), batch_size=16)) == (16, 6)


def test_empty_shape_in_an_old_graph_means_unknown(g):
    g.graph_def.versions.producer = 21
    g.neg("y", g.input("x", []))
    assert shape_of(trace_of(g.graph_def, input_shapes={"x": (4, 4)})) == (4, 4)


def test_live_graph_ignores_shapes_meant_for_another(g):
    g.neg("y", g.input("x", [2]))
    assert shape_of(trace_of(g.graph_def, is_live=True, input_shapes={"z": (1,), "x": (3,)})) == (
        2,
    )
