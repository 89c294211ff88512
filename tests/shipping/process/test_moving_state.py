"""Finalizers and other threads change things while a dataset is being packed."""

import contextlib
import copyreg
import gc
import itertools
import statistics
import sys
import threading

import pytest
from support import Calling, flat, fresh_loader

from surefeed import FallbackWarning


@contextlib.contextmanager
def at_each_collection(action):
    callback, thresholds = lambda phase, _: phase == "start" and action(), gc.get_threshold()
    gc.callbacks.append(callback)
    gc.set_threshold(50, 10**6, 10**6)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)


@contextlib.contextmanager
def in_another_thread(action):
    stop, interval = threading.Event(), sys.getswitchinterval()

    def repeat():
        while not stop.wait(0.0001):
            action()

    thread = threading.Thread(target=repeat)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


def churn(table):
    """Each call changes the size of a dict or set, which stays within a hundred of where it began."""
    steps = itertools.count()

    def step():
        falling, key = divmod(next(steps) % 200, 100)
        if falling:
            table.remove(-1 - key) if isinstance(table, set) else table.pop(-1 - key)
        else:
            table.update({-1 - key: 0})

    return step


@pytest.mark.parametrize("meanwhile", [at_each_collection, in_another_thread])
@pytest.mark.parametrize("name, kind, size", [("TABLE", dict, 4000), ("TABLE", set, 1500), ("_private", dict, 1500)])
def test_a_librarys_table_that_changes_meanwhile(monkeypatch, meanwhile, name, kind, size):
    table = kind(dict.fromkeys(range(size), 0))
    monkeypatch.setattr(statistics, name, table, raising=False)
    loader = fresh_loader(Calling(lambda _: statistics.FLAG, 1), num_workers=1)
    with meanwhile(churn(table)):
        for flag in range(3):
            monkeypatch.setattr(statistics, "FLAG", flag, raising=False)
            assert flat(loader) == [flag]


class Grows:
    """Adds to the dict that holds it whenever it is pickled, as a thread that fills a cache would."""

    def __init__(self, times):
        self.times = [times]


def reduce_grows(entry):
    if entry.times[0]:
        entry.times[0] -= 1
        entry.home[f"new {len(entry.home)}"] = 0
    return Grows, (0,)


copyreg.pickle(Grows, reduce_grows)


def holding(entry):
    cache = entry.home = {"entry": entry, "value": 7}
    return Calling(lambda _: cache["value"], 2)


def test_a_dataset_that_changes_while_it_is_packed_is_packed_again():
    loader = fresh_loader(holding(Grows(times=2)), num_workers=1)
    assert flat(loader) == [7, 7]
    assert loader.stats().start_method == "fresh"


def test_a_dataset_that_never_holds_still_takes_the_fallback():
    with pytest.warns(FallbackWarning, match="keeps changing while it is copied"):
        assert flat(fresh_loader(holding(Grows(times=1000)), num_workers=1)) == [7, 7]
