from torch.utils.data import DataLoader as Stock

import surefeed
from surefeed._batches.spec import BatchResult
from surefeed._config import LoaderConfig, Options
from surefeed._epoch import prefetch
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


def test_only_a_loop_starved_of_quick_small_batches_is_deepened():
    def judged(seconds, waited, slabs):
        found = prefetch.AdaptivePrefetch()
        found.judge(seconds, waited, slabs)
        return found.is_deep

    assert judged(0.01, 0.009, False)
    assert not any([judged(0.01, 0.001, False), judged(1.0, 0.9, False), judged(0.01, 0.009, True)])


def test_deepening_yields_to_the_users_choice_sampler_and_shared_memory():
    def allowed(kind=surefeed.DataLoader, shares=False, **options):
        return prefetch.may_deepen(LoaderConfig(kind(range(4), num_workers=1, **options), Options()), shares)

    assert allowed() and allowed(shuffle=True) and allowed(Stock)
    assert not any([allowed(prefetch_factor=2), allowed(sampler=iter([0])), allowed(shares=True)])
