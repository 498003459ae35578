"""Random whole programs: variables, state, branches, loops and nested calls, on [n, 4] floats.

One value runs through every step, so the order of side effects is fixed. Branches depend on
inputs only, so a rounding difference cannot change the path.
"""

import random

import numpy as np
import tensorflow as tf

WIDTH = 4
INPUTS = [
    tf.TensorSpec([None, WIDTH], name="x"),
    tf.TensorSpec([2], tf.bool, name="flags"),
    tf.TensorSpec([], tf.int32, name="choice"),
]
FEEDS = [
    (
        np.linspace(-1, 1, rows * WIDTH, dtype=np.float32).reshape(rows, WIDTH),
        flags,
        np.int32(choice),
    )
    for rows, flags, choice in [(2, [True, False], 0), (3, [False, True], 2), (2, [True, True], 1)]
]

_PLAIN = [
    lambda a, b: tf.tanh(a) * b,
    lambda a, b: tf.nn.relu(a) - 0.5 * b,
    lambda a, b: tf.nn.softmax(a) + tf.sigmoid(b),
    lambda a, b: tf.math.special.bessel_j0(a),
    lambda a, b: a - tf.reduce_mean(b, axis=1, keepdims=True),
    lambda a, b: tf.reshape(tf.transpose(a), tf.shape(b)),
    lambda a, b: tf.concat(tf.split(a, 2, axis=1)[::-1], axis=1),
    lambda a, b: tf.where(tf.range(WIDTH) < 2, a, b),
]


def _checked(a, b):
    with tf.control_dependencies([tf.debugging.assert_equal(tf.shape(a), tf.shape(b))]):
        return tf.debugging.check_numerics(a, "a") - 0.5 * b


def _normalised(a, b):
    mean, variance = tf.nn.moments(a, [1], keepdims=True)
    return (a - mean) * tf.math.rsqrt(variance + 1.0) + tf.nn.gelu(b)


def _through_text(a, b):
    rows = tf.strings.to_number(tf.strings.as_string(tf.shape(a)[0]))
    return a / rows + b[::-1]


# These cut clusters, or suit only some engines.
_AWKWARD = [
    _checked,
    _normalised,
    _through_text,
    lambda a, b: tf.map_fn(lambda row: tf.tanh(row) + b[0], a),
    lambda a, b: tf.scan(lambda total, row: 0.5 * total + row, a) - b,
    lambda a, b: a + tf.reduce_sum(tf.boolean_mask(b, tf.range(tf.shape(b)[0]) > 0), axis=0),
    lambda a, b: tf.cast(tf.cast(a, tf.float64) * 0.3, tf.float32) + tf.math.top_k(b, WIDTH)[0],
    lambda a, b: a * tf.random.stateless_uniform(tf.shape(b), [1, 2]),
    lambda a, b: tf.tanh(tf.einsum("ij,kj,kl->il", a, b, b)),
    lambda a, b: tf.nn.conv1d(a[..., None], tf.fill([3, 1, 1], 0.3), 1, "SAME")[..., 0] + b,
    lambda a, b: tf.pad(a[1:], [[0, 1], [0, 0]]) + tf.cumsum(b, axis=1) / WIDTH,
    lambda a, b: tf.stack(tf.unstack(a, WIDTH, axis=1)[:2] * 2, axis=1) * tf.ones_like(b),
]


class _Draw(random.Random):
    """Most seeds keep to the plain ops, which make the larger clusters."""

    def __init__(self, seed):
        super().__init__(seed)
        self.ops = _PLAIN + _AWKWARD if seed % 7 in (0, 2, 4) else _PLAIN


class RandomProgram(tf.Module):
    """Makes its variables in the current graph. The same seed gives the same program."""

    def __init__(self, seed):
        super().__init__()
        draw, values = _Draw(seed), np.random.default_rng(seed)
        shapes = [(WIDTH, WIDTH)] * 3 + [(WIDTH,)] * 2
        self.held = [tf.Variable(values.uniform(-0.5, 0.5, s).astype(np.float32)) for s in shapes]
        self.run = _block(draw, tuple(self.held), draw.randint(1, 6), depth=0)

    def __call__(self, x, flags, choice):
        y = self.run(x, flags, choice)
        _ = tf.gather(x, [100]) + y  # it would fail, but nothing needs it
        return {"y": y, "total": tf.reduce_sum(y) + tf.reduce_sum(x)}


def _block(draw, variables, size, depth):
    steps = [(_step(draw, variables, depth), draw.random()) for _ in range(size)]

    def run(x, flags, choice):
        values = [x]
        for step, position in steps:
            values.append(step(values[-1], values[int(position * len(values))], flags, choice))
        return values[-1]

    return run


def _step(draw, variables, depth):
    kind = draw.choice(
        ["plain"] * 4 + ["dense", "dense", "lookup", "state"] + ["nested"] * (4 - 2 * depth)
    )
    plain, matrix, state = (
        draw.choice(draw.ops),
        draw.choice(variables[:3]),
        draw.choice(variables[3:]),
    )

    def update(a, b, flags, choice):
        change = 0.1 * tf.tanh(a[0])
        with tf.control_dependencies([change]):  # one on `a` is dropped if `a` is an argument
            before = state.read_value()
        with tf.control_dependencies([before]):
            return a + before - 2.0 * state.assign_add(change)

    if kind == "nested":
        return _nested(draw, variables, depth + 1)
    return {
        "plain": lambda a, b, flags, choice: plain(a, b),
        "dense": lambda a, b, flags, choice: tf.tanh(a @ matrix + 0.25),
        "lookup": lambda a, b, flags, choice: a + tf.gather(matrix, choice),
        "state": update,
    }[kind]


def _nested(draw, variables, depth):
    first, second = (_block(draw, variables, draw.randint(1, 3), depth) for _ in range(2))
    flag = draw.randrange(2)

    def cond(a, b, flags, choice):
        return tf.cond(
            flags[flag], lambda: first(a, flags, choice), lambda: second(a + b, flags, choice)
        )

    def case(a, b, flags, choice):
        branches = [
            lambda: first(a, flags, choice),
            lambda: a * 0.5,
            lambda: second(a, flags, choice),
        ]
        return tf.switch_case(choice, branches)

    def loop(a, b, flags, choice):
        def body(turn, value):
            return turn + 1, tf.tanh(first(value, flags, choice) + b)

        shapes = (tf.TensorShape([]), tf.TensorShape(None))
        result = tf.while_loop(lambda turn, _: turn < choice, body, (0, a), shapes)[1]
        return tf.ensure_shape(result, [None, WIDTH])

    def call(a, b, flags, choice):
        function = tf.function(lambda *arguments: first(*arguments), autograph=False)
        return function(function(a, flags, choice) - b, flags, choice)

    return draw.choice([cond, case, loop, call])
