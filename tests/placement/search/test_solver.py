import dataclasses
import itertools
import time

import numpy as np
import pytest

from tests.support import placement_problems as naive
from tests.support.placement_problems import problem
from tf_cluster_pass.placement.search.problem import DoesNotFit, Fits, Proof, Undecided
from tf_cluster_pass.placement.search.solver import solve

ROOMY = 10**12
strategies = pytest.mark.parametrize("strategy", ["pack", "balance"])


def placed(problem, objective="pack"):
    result = solve(problem, objective, time_limit=600)
    assert isinstance(result, Fits)
    assert naive.is_plan(problem, result.assignment)
    return result.assignment.tolist()


def refused(problem):
    result = solve(problem, time_limit=600)
    assert isinstance(result, DoesNotFit)
    return result


def cut_count(problem, assignment):
    devices, tensors = np.array(assignment), problem.tensors
    return (devices[tensors.producer[tensors.use_tensor]] != devices[tensors.use_task]).sum()


def layered(layers, capacity, *, tied=(), **options):
    """Layer k is the group of tasks k (a variable), layers + k (its read) and 2 * layers + k."""
    groups = [(k, layers + k, 2 * layers + k) for k in range(layers)]
    edges = [pair for group in groups for pair in itertools.pairwise(group)]
    edges += itertools.pairwise(range(2 * layers, 3 * layers))
    time = [0] * 2 * layers + [1] * layers
    resident = [100] * layers + [0] * 2 * layers
    return problem(resident, capacity, edges=edges, groups=[*groups, *tied], time=time, **options)


@strategies
@pytest.mark.parametrize(
    ("layers", "capacity"),
    [
        ([90, 5, 5], [20, 92]),
        ([3, 3, 7, 7], [10, 10]),
        ([4, 6, 10], [10, 10]),
        ([4, 6], [0, 10]),
        ([0, 0], [0, 0]),
        ([], [5, 5]),
        ([2**55, 1, 2**55 - 1], [2**55, 2**55]),
    ],
)
def test_tight_layers_get_a_plan(layers, capacity, strategy):
    assert len(placed(problem(layers, capacity), strategy)) == len(layers)


@pytest.mark.parametrize("equal", [True, False])
@pytest.mark.parametrize(
    ("device_count", "per_device", "spare"), [(4, 4, 0), (8, 3, 0), (16, 6, 1e-3), (8, 40, 1e-4)]
)
def test_many_large_tables_are_packed_with_little_to_spare(device_count, per_device, spare, equal):
    for seed in naive.seeds(3):
        sizes, capacity = naive.planted_packing(
            seed, device_count=device_count, per_device=per_device, spare=spare, equal=equal
        )
        assert len(set(placed(problem(sizes, capacity)))) == device_count


@strategies
def test_a_device_takes_both_ends_when_one_slice_each_cannot_fit(strategy):
    # As in a CNN, the first and last layers need working memory and the middle ones do not.
    transient = [300] * 20 + [0] * 160 + [300] * 20
    resident = np.random.default_rng(0).permutation(np.arange(200) % 19 + 1)
    model = problem(resident, [1170, 1170], transient=transient)
    assert cut_count(model, placed(model, strategy)) == 2


def test_the_ops_around_a_table_follow_it():
    tables = [30, 30, 70, 70]
    edges = [(4 * k + i, 4 * k + i + 1) for k in range(4) for i in range(3)]
    edges += [(4 * k + 3, 16) for k in range(4)]
    resident = [*itertools.chain(*([0, size, 0, 0] for size in tables)), 0]
    lookups = problem(resident, [100, 100], edges=edges)
    assert cut_count(lookups, placed(lookups)) == 2


def test_pack_takes_the_first_device_that_holds_everything():
    assert placed(problem([5, 5, 5], [10, 15, 99])) == [1, 1, 1]


def test_pack_takes_the_earliest_of_equal_devices():
    assert placed(problem([5] * 6, [10] * 5)) == [0, 0, 1, 1, 2, 2]


def test_pack_gives_up_contiguity_to_save_a_device():
    assert set(placed(problem([3, 3, 7, 7], [10, 10, 10]))) == {0, 1}


@pytest.mark.parametrize("length", [20, 5000])
def test_pack_cuts_where_least_crosses(length):
    sizes, narrow = np.full(length, 50), length * 2 // 5 + 1
    sizes[narrow - 1] = 1
    chain = problem([10] * length, [7 * length] * 2, sizes=sizes)
    assert placed(chain) == [0] * narrow + [1] * (length - narrow)


def test_a_long_chain_that_fits_in_one_way_only_stays_contiguous():
    sizes = np.random.default_rng(0).integers(1, 1000, 6000)
    chain = problem(sizes, [part.sum() for part in np.split(sizes, [777, 1900, 3001, 5555])])
    assert cut_count(chain, placed(chain)) == 4


@strategies
def test_towers_stay_whole_however_they_are_numbered(strategy):
    edges = [(task, task + 2) for task in range(38)]
    towers = problem([10] * 40, [200, 200], edges=edges)
    assert cut_count(towers, placed(towers, strategy)) == 0


@strategies
def test_tied_first_and_last_layers_cost_one_more_cut(strategy):
    model = layered(900, [31_000] * 3, tied=[(0, 899)])
    assert cut_count(model, placed(model, strategy)) == 3


def test_two_signatures_over_the_same_weights_are_cut_at_the_same_layer():
    edges = [(task, task + 1) for task in range(79) if task != 39]
    groups = [(task, task + 40) for task in range(0, 40, 2)]
    model = problem([10, 0] * 20 + [0] * 40, [100, 100], edges=edges, groups=groups)
    assert cut_count(model, placed(model)) == 2


def test_a_loops_back_edge_orders_nothing_but_costs_transfer():
    loop = problem([5] * 4, [10, 10], edges=[(0, 1), (1, 2), (2, 3), (3, 0)])
    assert solve(loop).loads.tolist() == [4, 4]


def test_a_pinned_task_in_a_cycle_of_groups_still_gives_a_nearest_miss():
    model = problem([9] * 3, [10, 10], groups=[(0, 2)], only={0: {0}})
    assert solve(model, "throughput").nearest.assignment.tolist() == [0, 1, 0]


def test_balance_splits_a_model_whose_transfers_outweigh_its_compute():
    small = problem([1] * 12, [ROOMY] * 4, sizes=1000)
    assert min(np.bincount(placed(small, "balance"), minlength=4)) >= 2
    assert set(placed(small, "throughput")) == {0}


def test_balance_shifts_a_cut_off_a_large_tensor():
    chain = problem([1] * 8, [ROOMY] * 2, time=10.0, sizes=[50, 50, 1, 50, 50, 50, 50, 50])
    assert placed(chain, "balance") == [0] * 3 + [1] * 5


def test_balance_gives_a_faster_device_more():
    chain = problem([1] * 40, [ROOMY] * 2, sizes=0, speed=np.array([1.0, 3.0]))
    assert np.bincount(placed(chain, "balance")).tolist() == [10, 30]


def test_balance_evens_out_the_devices_beside_a_dominant_op():
    chain = problem([1] * 13, [ROOMY] * 4, sizes=0, time=[100.0] + [1.0] * 12)
    assert np.bincount(placed(chain, "balance")).tolist() == [1, 4, 4, 4]


def test_balance_counts_pinned_work_and_stays_next_to_it():
    chain = problem([1] * 20, [ROOMY] * 2, only={task: {1} for task in range(6)})
    assert placed(chain, "balance") == [1] * 10 + [0] * 10


def test_balance_uses_a_device_that_refuses_scattered_ops():
    only = {task: {0, 2} for task in range(0, 90, 10)}
    chain = problem([1] * 90, [ROOMY] * 3, only=only, time=10.0)
    assert min(np.bincount(placed(chain, "balance"))) >= 25


@strategies
def test_only_what_a_gpu_cannot_run_spills(strategy):
    model = problem([5] * 6, [ROOMY, 100], spill=[0], only={2: {0}})
    assert placed(model, strategy) == [1, 1, 0, 1, 1, 1]


@strategies
def test_gpus_fill_before_the_rest_spills(strategy):
    model = layered(30, [1000, 750, ROOMY], spill=[2])
    assert np.bincount(placed(model, strategy)[:30]).tolist() == [10, 7, 13]


def test_a_table_fills_the_room_that_a_cut_left_on_the_gpu():
    model = problem([750, 800, 200, 800, 300], [1000, ROOMY], spill=[1])
    assert placed(model) == [0, 1, 0, 1, 1]


@strategies
def test_lifetimes_move_the_cut_within_a_few_trials(strategy):
    # The first half keeps 40 tensors alive at a time, which the bound knows nothing about.
    edges = [*itertools.pairwise(range(400)), *((task, task + 40) for task in range(160))]
    model = naive.with_lifetimes(problem([10] * 400, [2250, 2250], edges=edges, sizes=10))
    result = solve(model, strategy)
    assert model.peaks.calls <= 8  # two for each order
    assert naive.is_plan(model, result.assignment)
    assert np.count_nonzero(np.diff(result.assignment)) == 1


def test_a_generous_budget_costs_one_trial():
    model = naive.with_lifetimes(layered(50, [ROOMY] * 4))
    assert set(solve(model).assignment) == {0}
    assert model.peaks.calls == 1


def test_too_small_a_total_is_given_with_its_figures():
    result = refused(problem([6] * 5, [10, 8], transient=1))
    assert (result.proof, result.required, result.available) == (Proof.TOTAL_TOO_SMALL, 31, 18)
    assert (result.devices_needed, result.nearest.excess) == (5, 14)


def test_overfull_pins_name_their_tasks_and_device():
    result = refused(problem([6, 1, 6], [ROOMY, 10], only={0: {1}, 2: {1}}))
    assert (result.proof, result.required, result.available) == (Proof.TOTAL_TOO_SMALL, 12, 10)
    assert (result.tasks.tolist(), result.devices) == ([0, 2], (1,))


def test_one_device_is_refused_with_the_full_models_figure():
    result = refused(naive.with_lifetimes(problem([4, 4], [10], sizes=3)))
    assert (result.proof, result.required, result.available) == (Proof.TOTAL_TOO_SMALL, 14, 10)


def test_a_group_larger_than_every_device_is_named():
    result = refused(problem([6, 1, 6], [10, 11], groups=[(0, 2)]))
    assert (result.proof, result.required, result.available) == (Proof.PIECE_TOO_LARGE, 12, 11)
    assert (result.tasks.tolist(), result.devices_needed) == ([0, 2], None)


@pytest.mark.parametrize(
    ("sizes", "capacity"),
    [
        ([6, 6, 6], [10, 10]),
        ([*range(3400, 3433), *[1] * 500], [10_000] * 16),  # two to a device
        ([7000, 7000, 4000, 4000, 4000, *range(1, 60)], [10_000] * 3),  # among sand
        (list(range(200, 280, 2)), [2391, 2391, 2389, 2389]),  # even sizes, odd devices
    ],
)
def test_no_packing_is_proved_although_the_total_is_enough(sizes, capacity):
    result = refused(problem(sizes, capacity))
    assert (result.proof, result.required) == (Proof.NO_PACKING, sum(sizes))


def test_working_memory_that_every_device_needs_is_proved_without_a_search():
    sizes = np.random.default_rng(0).integers(50, 150, 300)
    model = problem(sizes, [sizes.sum() // 3 + 900] * 3, transient=np.arange(300) + 1000)
    result = solve(naive.with_lifetimes(model), time_limit=None)
    assert (result.proof, result.devices_needed) == (Proof.NO_PACKING, 4)


@pytest.mark.parametrize("time_limit", [0.05, None])
def test_running_out_of_time_is_not_called_a_proof(time_limit):
    def just_over(assignment):
        return np.array([101, 101])

    model = dataclasses.replace(problem([1] * 60, [100, 100]), peaks=just_over)
    result = solve(model, time_limit=time_limit)
    assert isinstance(result, Undecided)
    assert result.seconds >= (time_limit or 0)
    assert result.nearest.excess == 2


def test_a_slow_machine_gets_the_same_plan(monkeypatch):
    model = naive.with_lifetimes(layered(40, [1500] * 4, sizes=20))
    expected = placed(model)
    monkeypatch.setattr(time, "monotonic", itertools.count(step=1000).__next__)
    assert solve(model, time_limit=1).assignment.tolist() == expected


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (problem([1, 1], [9, 9], only={0: {0}, 1: {1}}, groups=[(0, 1)]), "group of task 0"),
        (problem([1], []), "no device"),
        (problem([-1], [9]), "not negative"),
        (problem([1], [9], time=np.nan), "finite"),
    ],
)
def test_a_problem_that_breaks_its_contract_is_rejected(broken, message):
    with pytest.raises(ValueError, match=message):
        solve(broken)
