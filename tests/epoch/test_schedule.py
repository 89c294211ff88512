from torch.utils.data import DataLoader as Stock

import surefeed
from surefeed._batches.recipe import Made
from surefeed._epoch import pace
from surefeed._epoch.schedule import Schedule
from surefeed._epoch.setup import Options, Setup


def fill(schedule):
    slots = []
    while schedule.has_room():
        slots.append(schedule.add(len(slots), None))
    return slots


def test_in_order_goes_in_turn_and_waits_for_the_oldest():
    schedule = Schedule(workers=3, depth=2, in_order=True)
    slots = fill(schedule)
    assert [slot.worker for slot in slots] == [0, 1, 2, 0, 1, 2]
    schedule.arrive(slots[1].number, Made())
    assert schedule.ready() is None
    schedule.arrive(slots[0].number, Made())
    assert schedule.ready() is slots[0]


def test_out_of_order_feeds_the_worker_that_is_free():
    schedule = Schedule(workers=3, depth=1, in_order=False)
    slots = fill(schedule)
    schedule.arrive(slots[2].number, Made())
    schedule.remove(schedule.ready())
    assert [slot.worker for slot in fill(schedule)] == [2]


def test_a_retired_worker_gets_no_more():
    schedule = Schedule(workers=2, depth=1, in_order=True)
    fill(schedule)
    schedule.retire(0)
    assert [slot.worker for slot in fill(schedule)] == [1]


def test_only_a_loop_starved_of_quick_small_batches_is_deepened():
    def judged(seconds, waited, slabs):
        found = pace.Pace()
        found.judge(seconds, waited, slabs)
        return found.is_deep

    assert judged(0.01, 0.009, False)
    assert not any([judged(0.01, 0.001, False), judged(1.0, 0.9, False), judged(0.01, 0.009, True)])


def test_deepening_yields_to_the_users_choice_sampler_and_shared_memory():
    def allowed(kind=surefeed.DataLoader, shares=False, **options):
        return pace.may_deepen(Setup(kind(range(4), num_workers=1, **options), Options()), shares)

    assert allowed() and allowed(shuffle=True) and allowed(Stock)
    assert not any([allowed(prefetch_factor=2), allowed(sampler=iter([0])), allowed(shares=True)])
