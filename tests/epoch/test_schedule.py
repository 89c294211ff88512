import numpy as np
import torch
from torch.utils.data import DataLoader as Stock

import surefeed
from surefeed._batches.spec import BatchResult
from surefeed._config import LoaderConfig, Options
from surefeed._epoch import schedule
from surefeed._epoch.schedule import Schedule


def result_for(batch):
    result = BatchResult()
    result.number = batch.number
    return result


def fill(schedule):
    batches = []
    while schedule.has_room():
        batches.append(schedule.add(len(batches), None))
    return batches


def test_in_order_goes_in_turn_and_waits_for_the_oldest():
    schedule = Schedule(workers=3, depth=2, in_order=True)
    batches = fill(schedule)
    assert [batch.worker for batch in batches] == [0, 1, 2, 0, 1, 2]
    schedule.arrive(result_for(batches[1]))
    assert schedule.ready() is None
    schedule.arrive(result_for(batches[0]))
    assert schedule.ready() is batches[0]


def test_out_of_order_feeds_the_worker_that_is_free():
    schedule = Schedule(workers=3, depth=1, in_order=False)
    batches = fill(schedule)
    schedule.arrive(result_for(batches[2]))
    schedule.remove(schedule.ready())
    assert [batch.worker for batch in fill(schedule)] == [2]


def test_a_retired_worker_gets_no_more():
    schedule = Schedule(workers=2, depth=1, in_order=True)
    fill(schedule)
    schedule.retire(0)
    assert [batch.worker for batch in fill(schedule)] == [1]


def config_of(kind=surefeed.DataLoader, **options):
    return LoaderConfig(kind(range(4), num_workers=2, **options), Options(seed=options.get("seed")))


def test_a_wait_is_covered_within_the_budget_of_memory():
    def depth(batch_seconds, waited, megabytes=0, is_other_idle=False, delivered=10_000):
        result, policy, config = BatchResult(), schedule.Prefetch(), config_of()
        result.fetch_seconds, result.buffers = batch_seconds, [np.empty(megabytes << 20, "u1")] * bool(megabytes)
        policy.note_wait(config, waited, result, result if is_other_idle else None)
        return policy.depth(config, delivered)

    assert depth(0.0002, 0.0002) == 18 and depth(0.0002, 0.0002, delivered=8) == 4
    assert depth(0.05, 0.05) == depth(0.0002, 0.0002, megabytes=1) == 2
    assert depth(0.02, 0.2, is_other_idle=True) == 22 and depth(0.02, 0.2, 3, is_other_idle=True) == 4


def test_it_deepens_only_where_that_cannot_show():
    def allowed(kind=surefeed.DataLoader, shares=False, **options):
        return schedule.may_deepen(config_of(kind, **options), shares)

    assert allowed(shuffle=True) and allowed(Stock, shuffle=True)
    assert allowed(shuffle=True, persistent_workers=True, seed=0)
    assert not any([allowed(), allowed(sampler=iter([0])), allowed(shuffle=True, generator=torch.Generator())])
    assert not any(allowed(shuffle=True, **each) for each in ({"prefetch_factor": 2}, {"persistent_workers": True}))
    assert not allowed(shuffle=True, shares=True)
