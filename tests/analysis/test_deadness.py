import tensorflow as tf

from tests.support.passes import groups, run_pass


def predicates(g, **keywords):
    (graph,) = run_pass(g, details=True, **keywords)[1].graphs
    return {node.name: node.predicate for node in graph.nodes}


def test_a_merge_of_both_sides_is_as_live_as_the_switch(g):
    _, inside = g.switch(g.input("x"), g.flag("p"))
    no, yes = g.switch(inside, g.flag("q"))
    g.merge(g.neg("no", no), g.neg("yes", yes), name="merge")
    found = predicates(g)
    assert (found["no"], found["yes"], found["merge"]) == ("p & !q", "p & q", "p")


def test_switches_on_one_flag_agree_through_identities(g):
    x, p = g.input("x"), g.flag("p")
    g.neg("a", g.switch(x, p)[1])
    g.neg("b", g.switch(x, g.identity("copy", p, T=tf.bool))[1])
    assert predicates(g)["a"] == predicates(g)["b"] == "p"
    assert predicates(g, feeds=["copy"])["b"] == "copy"


def test_switches_on_one_reference_need_not_agree(g):
    x = g.input("x")
    flag = g.node("flag", "VariableV2", dtype=tf.bool, shape=tf.TensorShape([]))
    g.add("b", g.neg("a", g.switch(x, flag)[1]), g.switch(x, flag)[1])
    assert groups(g) == ["a", "b"]


def test_control_edges_carry_deadness_but_not_into_a_merge_or_a_trigger(g):
    x = g.input("x")
    pivot = g.identity("pivot", g.switch(x, g.flag("p"), name="switch")[1])
    g.const("guarded", 1.0, f"^{pivot}")
    g.const("after_switch", 1.0, "^switch")
    g.node("trigger", "ControlTrigger", f"^{pivot}")
    g.op("merge", "Merge", x, f"^{pivot}", N=1)
    found = predicates(g)
    assert found["guarded"] == "p"
    assert found["after_switch"] == found["trigger"] == found["merge"] == "always"


def test_a_three_way_switch_has_three_exclusive_sides(g):
    switch = g.op("s", "_SwitchN", g.input("x"), g.input("i", dtype=tf.int32), num_outs=3)
    sides = [g.neg(f"side{k}", f"{switch}:{k}") for k in range(3)]
    g.merge(*sides, name="all")
    g.merge(*sides[:2], name="two")
    g.add("both", *sides[1:])
    found = predicates(g)
    assert len({found[name] for name in [*sides, "two"]}) == 4
    assert (found["all"], found["both"]) == ("always", "never")


def test_a_receive_may_be_dead(g):
    g.add("b", g.neg("a", g.input("x")), g.node("r", "_Recv", tensor_type=tf.float32))
    assert predicates(g)["b"] == "received(r)"


def test_a_fed_tensor_is_live_whatever_produces_it(g):
    g.neg("b", g.neg("a", g.switch(g.input("x"), g.flag("p"))[1]))
    assert predicates(g, feeds=["a"])["b"] == "always"


def test_the_control_edges_of_a_fed_placeholder_are_live(g):
    pivot = g.identity("pivot", g.switch(g.input("x"), g.flag("p"))[1])
    g.const("after", 1.0, "^" + g.node("fed", "Placeholder", f"^{pivot}", dtype=tf.float32))
    assert predicates(g)["after"] == "always"


def test_a_value_from_the_last_iteration_is_not_there_in_the_first(g):
    def body(v):
        g.add("late", g.neg("early", v), g.op(None, "NextIteration", v))
        return ["early"]

    g.loop("loop", [g.input("x")], body)
    assert groups(g, among="early late") == ["early", "late"]


def test_exits_of_nested_loops_are_as_live_as_the_entry(g):
    _, inside = g.switch(g.input("x"), g.flag("p"))

    def outer(a, b):
        (result,) = g.loop("inner", [a], lambda v: [g.neg("innermost", v)])
        return [g.add("after_inner", result, b), g.neg("beside", b)]

    g.add("after", *g.loop("outer", [inside, g.neg(None, inside)], outer))
    found = predicates(g)
    assert found["after"] == "p"
    assert found["after_inner"] == found["beside"] != found["innermost"]


def test_a_variable_that_may_die_in_mid_loop_is_not_as_live_as_the_entry(g):
    def body(steady, dying):
        return [g.neg(None, steady), g.switch(dying, g.op(None, "Less", dying, steady))[1]]

    x = g.input("x")
    steady, dying = g.loop("loop", [x, x], body)
    g.add("b", g.neg("a", steady), dying)
    assert groups(g, among="a b") == ["a", "b"]


def test_200_conds_in_a_row_end_always_live(g):
    value = g.input("x")
    for number in range(200):
        no, yes = g.switch(value, g.flag(f"p{number}"))
        value = g.merge(g.neg(None, no), g.neg(None, yes))
    assert predicates(g)[value] == "always"


def test_conds_nested_50_deep_end_always_live(g):
    value, others = g.input("x"), []
    for number in range(50):
        other, value = g.switch(value, g.flag(f"p{number}"))
        others.append(other)
    innermost = value = g.neg(None, value)
    for other in reversed(others):
        value = g.merge(value, g.neg(None, other))
    found = predicates(g)
    assert found[value] == "always"
    assert found[innermost].endswith("p48 & p49")


def test_a_condition_whose_diagram_would_be_exponential_still_separates(g):
    x = g.input("x")
    sides = [g.switch(x, g.flag(f"p{number}"))[1] for number in range(60)]
    some_pair = g.merge(*(g.add(None, sides[k], sides[k + 30]) for k in range(30)))
    g.add("b", g.neg("a", x), some_pair)
    assert groups(g, among="a b", fetches=["a", "b"]) == ["a", "b"]
