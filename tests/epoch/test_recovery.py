import os
import signal
import sys
import time
import warnings

import psutil
import pytest
import torch
from support import Calling, Sharded, Stateful, first_time, flat, noise, segfault, unchecked

import surefeed
from surefeed import DataLoader, LoaderWarning, WorkerDiedError
from surefeed._epoch.faults import REFILL_BATCHES


def _raise():
    raise KeyError("on purpose")


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


FAULTS = {"SIGSEGV": segfault, "exit code 7": lambda: os._exit(7), "on purpose": _raise}


def dying_once(folder, indices, function=int, death=kill):
    def sample(index):
        if index in indices and first_time(folder / str(index)):
            death()
        return function(index)

    return sample


class OnUnpickle:
    def __init__(self, fault):
        self.fault = fault

    def __reduce__(self):
        return self.fault, ()


class OnPickle(OnUnpickle):
    def __reduce__(self):
        return self.fault()


@pytest.mark.parametrize("words", FAULTS)
@pytest.mark.parametrize("stage", ["unpack", "worker_init_fn", "fetch", "collate", "send"])
def test_crash_matrix(stage, words):
    fault = FAULTS[words]
    options, where = {
        "unpack": (
            {"dataset": [OnUnpickle(fault)] * 4, "collate_fn": len, "multiprocessing_context": "spawn"},
            "unpacking",
        ),
        "worker_init_fn": ({"worker_init_fn": lambda _: fault()}, "worker_init_fn"),
        "fetch": ({"dataset": Calling(lambda i: fault() if i == 3 else i)}, "sample 3"),
        "collate": ({"collate_fn": lambda _: fault()}, "collating samples [0, 1]"),
        "send": ({"collate_fn": lambda _: OnPickle(fault)}, "samples [0, 1]"),
    }[stage]
    loader = DataLoader(**{"dataset": range(8), "batch_size": 2, "num_workers": 1} | options)
    if (stage, fault) == ("unpack", _raise):
        with pytest.warns(surefeed.FallbackWarning, match="can't be unpickled.*on purpose"):
            assert list(loader) == [2, 2]
        return
    with warnings.catch_warnings(), pytest.raises(KeyError if fault is _raise else WorkerDiedError) as caught:
        warnings.simplefilter("ignore", LoaderWarning)
        list(loader)
    text = " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert words in text and where in text


@pytest.mark.parametrize("death", [kill, segfault, lambda: os._exit(0), sys.exit])
def test_with_a_seed_nothing_shows_but_the_warning(Loader, tmp_path, death):
    options = {"batch_size": 3, "shuffle": True, "seed": 1}
    loader = Loader(Calling(dying_once(tmp_path, {4, 17}, noise, death), 30), num_workers=2, **options)
    with pytest.warns(LoaderWarning, match="has been replaced"):
        assert flat(loader) == flat(DataLoader(Calling(noise, 30), **options))
    assert loader.stats().restarts == 2


def test_without_a_seed_no_draw_is_replayed(tmp_path):
    loader = DataLoader(Calling(dying_once(tmp_path, {9}, noise), 20), num_workers=1, worker_init_fn=torch.manual_seed)
    with pytest.warns(LoaderWarning, match="SIGKILL while loading sample 9"):
        rows = flat(loader)
    assert [row[0] for row in rows] == list(range(20))
    assert len({value for row in rows for value in row[1:]}) == 60


def test_a_replacement_has_the_first_dataset_and_hash_secret(tmp_path, context):
    dataset = Calling(dying_once(tmp_path, {6}, lambda _: (dataset.label, "text".__hash__())), 10)
    dataset.label = 1
    batches = iter(unchecked(DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context=context)))
    dataset.label = 2
    with pytest.warns(LoaderWarning):
        rows = list(batches)
    assert rows == [[1, rows[0][1]]] * 10


@pytest.mark.filterwarnings("ignore::surefeed.LoaderWarning")
@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_sample_that_kills_twice_is_named_with_its_stack(Loader, concurrency):
    dataset = Calling(lambda i: segfault() if i == 5 else i)
    with pytest.raises(WorkerDiedError, match=r"(?s)SIGSEGV while loading sample 5, twice.*in segfault.*dataset\[5\]"):
        list(Loader(dataset, batch_size=2, num_workers=2, concurrency=concurrency))


def test_no_restarts_is_torchs_behaviour_and_sigkill_gives_the_memory(Loader):
    with pytest.raises(WorkerDiedError, match=r"(?s)SIGKILL while loading sample 0.*Memory in use.*max_restarts=0"):
        list(Loader(Calling(lambda _: kill()), num_workers=1, max_restarts=0))


def test_a_death_is_seen_though_the_workers_child_holds_its_descriptors():
    def sample(_):
        if not os.fork():
            time.sleep(600)
        kill()

    with pytest.raises(WorkerDiedError):
        list(DataLoader(Calling(sample), num_workers=1, max_restarts=0, timeout=20))


@pytest.mark.filterwarnings("ignore::surefeed.LoaderWarning")
def test_the_budget_runs_out_and_refills(tmp_path):
    with pytest.raises(WorkerDiedError, match="max_restarts=2"):
        list(DataLoader(Calling(dying_once(tmp_path, {1, 5, 9}), 12), num_workers=1, max_restarts=2))
    spaced = range(20, 700, REFILL_BATCHES + 40)
    assert flat(DataLoader(Calling(dying_once(tmp_path, spaced), 700), num_workers=1, max_restarts=1)) == [*range(700)]


@pytest.mark.filterwarnings("ignore::surefeed.LoaderWarning")
@pytest.mark.parametrize("with_server", [False, True])
def test_deaths_at_one_moment_count_once_and_their_parents_is_survived(with_server, context):
    options = {"num_workers": 3, "max_restarts": 1, "multiprocessing_context": context}
    loader = DataLoader(Calling(lambda i: (i, os.getpid()), 60), batch_size=None, **options)
    batches = iter(loader)
    head = [next(batches) for _ in range(3)]
    victims = [psutil.Process(pid) for _, pid in head]
    for victim in [victims[0].parent()] * with_server + victims:
        victim.kill()
    psutil.wait_procs(victims, timeout=1)
    assert [index for index, _ in [*head, *batches]] == list(range(60))


@pytest.mark.parametrize("start", ["fork", "template"])
def test_workers_that_were_started_otherwise_are_replaced_too(tmp_path, start):
    items = [(f"path/{i}", i) for i in range(100_000)]  # enough to be unpacked in a template
    dataset = Calling(dying_once(tmp_path, {3}, lambda i: items[i][1], segfault), 12)
    loader = DataLoader(dataset, num_workers=2, multiprocessing_context="fork" if start == "fork" else "spawn")
    with pytest.warns(LoaderWarning, match=r"(?s)SIGSEGV while loading sample 3.*in segfault"):
        assert flat(loader) == list(range(12))


def test_a_stream_is_recovered_only_through_its_state(Loader, tmp_path):
    options = {"batch_size": 2, "num_workers": 2, "seed": 0}
    with pytest.warns(LoaderWarning, match="replaced"):
        assert flat(Loader(Stateful(dying_once(tmp_path, {9}, noise)), **options)) == flat(
            Loader(Stateful(noise), **options)
        )
    with pytest.raises(WorkerDiedError, match="place in the stream is lost"):
        list(Loader(Sharded(dying_once(tmp_path, {10})), **options))


@pytest.mark.filterwarnings("ignore::surefeed.LoaderWarning")
def test_two_samples_that_each_kill_once_are_not_one_that_did_twice(tmp_path):
    dying = dying_once(tmp_path, {0, 1})
    dataset = Calling(lambda i: time.sleep(0.3 if i == 0 else 0.05) or dying(i))
    loader = DataLoader(dataset, None, num_workers=1, concurrency=3, multiprocessing_context="fork")
    assert list(loader) == list(range(8)) and loader.stats().restarts == 2
