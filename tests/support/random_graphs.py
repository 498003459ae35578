"""Random TF1 graphs, and a rewrite that makes each cluster behave as one op."""

import itertools
import random

import tensorflow as tf

from tests.support.graphs import GraphBuilder, session_for
from tests.support.passes import tagged

FLAGS = ("p", "q", "r")


class RandomGraph(GraphBuilder):
    """Conds, nested loops, unguarded Switches, control edges and barriers, on float scalars."""

    def __init__(self, seed, size=22):
        super().__init__()
        self.random = random.Random(seed)
        self.loop_count = 0
        flags = [self.flag(name) for name in FLAGS]
        values = self.grow([self.input("x"), self.input("y")], flags, size, depth=0, anchor=None)
        used = {_node(text) for node in self.graph_def.node for text in node.input}
        self.fetches = [value for value in values if _node(value) not in used]

    def grow(self, values, flags, steps, depth, anchor):
        values, pick = list(values), self.random.choice
        for _ in range(steps):
            a, b, roll = pick(values[-5:]), pick(values), self.random.random()
            controls = [f"^{_node(pick(values))}"] if self.random.random() < 0.15 else []
            if roll < 0.40:
                values.append(self.op(None, pick(["AddV2", "Sub", "Maximum"]), a, b, *controls))
            elif roll < 0.55:
                controls += [f"^{_node(anchor)}"] if anchor else []
                constant = self.const(None, self.random.uniform(-1, 1), *controls)
                values += [constant, self.add(None, a, constant)][self.random.randrange(2) :]
            elif roll < 0.67:
                values.append(self.barrier(None, a, *controls))
            elif roll < 0.76 and not anchor:
                values += self.switch(a, pick(flags))[self.random.randrange(2) :]
            elif roll < 0.91 and depth < 3:
                values.append(self.cond(a, values, flags, depth, anchor))
            elif depth < 2:
                values += self.counted_loop(a, b, flags, depth)
        return values

    def cond(self, data, values, flags, depth, anchor):
        flag = self.random.choice(flags)
        if self.random.random() < 0.3:
            flag = self.op(None, "Less", data, self.random.choice(values))
        ends = []
        for side in self.switch(data, flag):
            pivot = self.identity(None, side)
            inner = self.grow([self.random.choice(values), pivot], flags, 2, depth + 1, anchor)
            ends.append(self.add(None, pivot, inner[-1]))
        return self.merge(*ends)

    def counted_loop(self, first, second, flags, depth):
        self.loop_count += 1
        frame = f"loop{self.loop_count}"
        if self.random.random() < 0.85:  # else one variable may enter dead while the other runs
            first, second = self.add(None, first, second), self.sub(None, first, second)
        invariant = self.enter(first, frame, constant=True)
        inner_flags = [
            self.op(None, "Enter", flag, T=tf.bool, frame_name=frame, is_constant=True)
            for flag in flags[:2]
        ]

        def body(a, b):
            values = self.grow([self.add(None, a, invariant), a, b], inner_flags, 4, depth + 1, a)
            return [self.op(None, "Maximum", self.random.choice(values), v) for v in (a, b)]

        return self.loop(frame, [first, second], body, turns=2.0)


def _node(text):
    return text.lstrip("^").partition(":")[0]


def make_atomic(graph_def):
    """Each cluster waits for all of its inputs, dies with any, and gives all results at once."""
    result = GraphBuilder()
    result.graph_def.CopyFrom(graph_def)
    nodes = {node.name: node for node in result.graph_def.node}
    clusters = tagged(graph_def.node)
    owner = {name: number for number, cluster in enumerate(clusters) for name in cluster}
    awaited = [set() for _ in clusters]
    for node in list(nodes.values()):
        for position, text in enumerate(node.input):
            near, far = owner.get(_node(text)), owner.get(node.name)
            if near == far:
                continue
            if near is not None:
                node.input[position] = text = _after(result, nodes, text, f"^done{near}")
            if far is not None:
                awaited[far].add(text if text[0] == "^" else "^" + _after(result, nodes, text))
    for number, cluster in enumerate(clusters):
        result.node(f"start{number}", "NoOp", *sorted(awaited[number]))
        result.node(f"done{number}", "NoOp", *(f"^{name}" for name in sorted(cluster)))
        for name in cluster:
            nodes[name].input.append(f"^start{number}")
    return result.graph_def


def _after(builder, nodes, text, *controls):
    if text.startswith("^"):
        return controls[0]
    source = nodes[_node(text)]
    held = source.attr["dtype"] if "dtype" in source.attr else source.attr.get("T")
    dtype = tf.bool if source.op in ("Less", "LoopCond") else tf.as_dtype(held.type)
    name = builder.identity(None, text, *controls, T=dtype)
    nodes[name] = builder.graph_def.node[-1]
    return name


def observe(graph_def, fetches):
    """For each setting of the flags, each fetch's value or "dead"; None where the run fails."""
    probed = GraphBuilder()
    probed.graph_def.CopyFrom(graph_def)
    probes = []
    for fetch in fetches:
        value = probed.identity(None, fetch)
        settled = probed.node(None, "ControlTrigger", f"^{value}")
        probes.append(probed.merge(value, probed.const(None, 0.0, f"^{settled}")))
    results = []
    with session_for(probed.graph_def, grappler=False) as session:
        for flags in itertools.product([False, True], repeat=len(FLAGS)):
            feeds = {
                "x:0": 0.7,
                "y:0": -0.4,
                **{f"{n}:0": v for n, v in zip(FLAGS, flags, strict=True)},
            }
            try:
                pairs = session.run([(f"{probe}:0", f"{probe}:1") for probe in probes], feeds)
            except tf.errors.InvalidArgumentError:
                results.append(None)
            else:
                results.append(["dead" if side else float(value) for value, side in pairs])
    return results
