import random
import tracemalloc

from tests.support.passes import case_count
from tf_cluster_pass.analysis.sets import EMPTY, Sets


def test_sets_are_equal_exactly_when_their_members_are():
    for seed in range(case_count(100)):
        draw = random.Random(seed)
        size = draw.randint(1, 14)
        sets = Sets(size, mask_bits=draw.choice([1, 2, 3, 16]))
        known = [(EMPTY, frozenset()), *((sets.only(n), frozenset([n])) for n in range(size))]
        for _ in range(60):
            (a, in_a), (b, in_b) = draw.choice(known), draw.choice(known)
            known += [(sets.union(a, b), in_a | in_b), (sets.without(a, b), in_a - in_b)]
        assert len(set(known)) == len(dict(known)) == len({members for _, members in known}), seed


def test_a_set_with_a_large_member_is_small():
    """As a plain bit mask, each of these would take 125 kB."""
    sets, members = Sets(1_000_000), range(999_900, 1_000_000)
    tracemalloc.start()
    try:
        held = [sets.only(member) for member in members]
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size < 5_000 * len(held)
