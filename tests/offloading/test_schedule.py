"""Which steps are watched, where a step cannot be run twice."""

import random

import pytest
import torch

from lightning_memguard.offloading.schedule import WatchSchedule
from lightning_memguard.probes.data_cap import host_cap, prepare_host
from lightning_memguard.units import GIB, MIB
from tests.end_to_end.capped import needs_cap
from tests.support.isolation import run_isolated


def watched(schedule, costs, fits=float("inf")):
    """Whether each step was watched. One that costs more than `fits` has to offload."""
    found = []
    for cost in costs:
        found.append(schedule.wants(cost))
        schedule.record(cost, offloaded=cost > fits)
    return found


@pytest.fixture
def schedule():
    return WatchSchedule(torch.device("cpu"))


def test_the_first_steps_and_each_record_are_watched(schedule):
    assert watched(schedule, [9, 9, 9]) == [True] * 3
    assert watched(schedule, [9, 5, 10, 10, 9]) == [False, False, True, False, False]


@pytest.mark.parametrize("seed", range(10))
def test_few_steps_are_watched_but_all_that_do_not_fit(schedule, seed):
    draw = random.Random(seed)
    costs = [int(draw.lognormvariate(6, 1)) for _ in range(1000)]
    fits = sorted(costs)[-10]
    found = watched(schedule, costs, fits)
    assert all(seen for seen, cost in zip(found, costs, strict=True) if cost > fits)
    assert sum(found) <= 50


def test_a_size_that_offloaded_is_watched_until_it_has_long_fitted_again(schedule):
    watched(schedule, [9] * 4)
    watched(schedule, [9], fits=0)
    assert watched(schedule, [9] * 22) == [True] * 20 + [False] * 2


def watched_as_the_room_shrinks():
    prepare_host()
    schedule = WatchSchedule(torch.device("cpu"))
    watched(schedule, [9] * 4)
    with host_cap(GIB):
        found = [watched(schedule, [9, 9])]
        _leak = torch.empty(100 * MIB, dtype=torch.uint8)
        found.append(watched(schedule, [9, 9]))
    return [*found, watched(schedule, [9, 9])]


@needs_cap
def test_a_new_limit_and_growth_under_it_are_noticed():
    assert run_isolated(watched_as_the_room_shrinks) == [[True, False]] * 2 + [[False, False]]
