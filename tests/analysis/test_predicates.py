import random

from tests.support.passes import case_count
from tf_cluster_pass.analysis.predicates import ALWAYS, NEVER, Predicates

SYMBOLS = 5
ROWS = range(2**SYMBOLS)


def random_formulas(logic, draw):
    """Pairs of a predicate and its truth table, as the set of rows where it holds."""
    known = [(NEVER, frozenset()), (ALWAYS, frozenset(ROWS))]
    for bit in range(SYMBOLS):
        known.append((logic.symbol(f"s{bit}"), frozenset(r for r in ROWS if r >> bit & 1)))
    for _ in range(80):
        (a, rows_a), (b, rows_b) = draw.choice(known), draw.choice(known)
        operation, rows = draw.choice(
            [
                (logic.both, rows_a & rows_b),
                (logic.either, rows_a | rows_b),
                (logic.without, rows_a - rows_b),
            ]
        )
        known.append((operation(a, b), rows))
    return known


def test_predicates_are_equal_exactly_when_their_truth_tables_are():
    for seed in range(case_count(100)):
        known = random_formulas(Predicates(), random.Random(seed))
        assert len(set(known)) == len(dict(known)) == len({rows for _, rows in known})


def test_past_the_budget_equal_predicates_still_have_equal_truth_tables():
    gave_up = 0
    for seed in range(case_count(100)):
        logic = Predicates(budget=4)
        known = random_formulas(logic, random.Random(seed))
        assert len(set(known)) == len(dict(known))
        gave_up += logic.symbol_count > SYMBOLS
    assert gave_up


def test_forgetting_symbols_quantifies_them_away():
    for seed in range(case_count(30)):
        logic = Predicates()
        known = random_formulas(logic, random.Random(seed))
        for predicate, rows in known:
            result, low_bits = logic.forget_from(predicate, 2), {row % 4 for row in rows}
            expected = frozenset(row for row in ROWS if row % 4 in low_bits)
            assert all((result == other) == (expected == table) for other, table in known)


def test_the_text_of_a_predicate_has_its_truth_table():
    logic = Predicates()
    for predicate, rows in random_formulas(logic, random.Random(1)):
        text = logic.text(predicate)
        if "..." not in text:
            code = text.replace("!", "not ").replace("&", "and").replace("|", "or")
            for row in ROWS:
                values = {f"s{bit}": row >> bit & 1 for bit in range(SYMBOLS)}
                assert bool(eval(code, {"always": 1, "never": 0}, values)) == (row in rows), text
