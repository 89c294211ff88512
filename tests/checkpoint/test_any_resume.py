"""Any kind of loader, saved in any way at any step, goes on with the samples of an undisturbed run."""

import io
import itertools
import json
import os
import random
import signal
import sys
import warnings

import numpy as np
import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import PROGRAMS, Calling, Sharded, Stateful, first_time, flat, own_share, run_apart
from torch.utils import data

import surefeed
from surefeed import DataLoader, LoaderWarning, WorkerDiedError
from surefeed._batches import stream

pytestmark = pytest.mark.filterwarnings("ignore:This stream has no exact state", "ignore:torch.distributed is")


class Buffered(data.IterableDataset):
    """Its state is exact, and too large to take after every batch."""

    def __init__(self, length=60, width=1000, sample=int):
        self.length, self.width, self.sample = length, width, sample
        self.buffer, self.read, self.asked = [], 0, 0

    def __iter__(self):
        for number in own_share(self.length)[self.read :]:
            self.read += 1
            self.buffer.append([self.sample(number)] * self.width)
            if len(self.buffer) > 20:
                yield self.buffer.pop(random.randrange(20))[0]
        while self.buffer:
            yield self.buffer.pop()[0]
        self.read = 0

    def state_dict(self):
        self.asked += 1
        return {"read": self.read, "buffer": self.buffer}

    def load_state_dict(self, state):
        self.read, self.buffer = state["read"], state["buffer"]


class Remembering(data.Sampler):
    """Only its large state knows its order."""

    def __init__(self):
        self.rest, self.passes, self.asked = [], 0, 0

    def __iter__(self):
        if not self.rest:
            self.passes += 1
            self.rest = random.Random(self.passes).sample(range(40), 40)
        while self.rest:
            yield self.rest.pop()

    def state_dict(self):
        self.asked += 1
        return {"rest": self.rest, "passes": self.passes, "ballast": "x" * 100_000}

    def load_state_dict(self, state):
        self.rest, self.passes = state["rest"], state["passes"]


KINDS = {
    "shuffle": lambda: {"dataset": range(40), "shuffle": True, "seed": 1},
    "generator": lambda: {"dataset": range(40), "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "distributed": lambda: {"dataset": range(40), "sampler": data.DistributedSampler(range(40), 1, 0), "seed": 0},
    "large sampler": lambda: {"dataset": range(40), "sampler": Remembering()},
    "replayed": lambda: {"dataset": Sharded(int, 40)},
    "stateful": lambda: {"dataset": Stateful(int, 40)},
    "large stream": lambda: {"dataset": Buffered(), "seed": 2},
    "shards": lambda: {"dataset": surefeed.ShardStream([9, 20, 14], range, shuffle_buffer=6)},
}


def by_torch(loader, resumed, folder):
    torch.save(loader.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def by_json(loader, resumed, folder):
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))


def by_distributed_checkpoint(loader, resumed, folder):
    dcp.save({"loader": loader}, checkpoint_id=folder)
    dcp.load({"loader": resumed}, checkpoint_id=folder)


def by_signal_inside_iter(loader, resumed, folder):
    """The job is stopped again while it opens the epoch that it has resumed."""

    resumed.load_state_dict(loader.state_dict())
    states, calls = [], itertools.count()
    before = signal.signal(signal.SIGUSR1, lambda *_: states.append(resumed.state_dict()))
    own = os.getpid()
    sys.setprofile(lambda *_: os.getpid() == own and not next(calls) % 97 and signal.raise_signal(signal.SIGUSR1))
    try:
        iter(resumed)
    finally:
        sys.setprofile(None), signal.signal(signal.SIGUSR1, before)
    assert {(state["epoch"], state["batches"]) for state in states} == {(states[0]["epoch"], states[0]["batches"])}
    return states[-1]


@pytest.mark.parametrize("seed", range(96))
def test_a_resume_gives_the_samples_of_an_undisturbed_run(seed, tmp_path, monkeypatch):
    chance, kind = random.Random(seed), list(KINDS)[seed % len(KINDS)]
    monkeypatch.setattr(stream, "TIME_SHARE", chance.choice([1e-9, 1000]))
    options = {"batch_size": chance.choice([3, 8]), "num_workers": chance.choice([0, 2])}
    make = lambda: DataLoader(**KINDS[kind]() | options)
    undisturbed = make()
    epochs = [[batch.tolist() for batch in undisturbed] for _ in range(3)]

    loader, resumed, epoch = make(), make(), chance.randrange(2)
    step = chance.choice([0, 1, chance.randrange(len(epochs[epoch])), len(epochs[epoch]), None])
    for _ in range(epoch):
        list(loader)
    list(itertools.islice(batches := iter(loader), step))
    if chance.random() < 0.5:  # the loop has been left
        del batches
    save = chance.choice([by_torch, by_json, by_distributed_checkpoint, by_signal_inside_iter])
    if state := save(loader, resumed, tmp_path):
        (resumed := make()).load_state_dict(state)

    names_next = step == len(epochs[epoch]) and "sampler" in KINDS[kind]() and kind != "large sampler"
    if names_next:
        chance.choice([resumed, resumed.sampler]).set_epoch(epoch + 1)
    elif step is not None:
        assert [batch.tolist() for batch in resumed] == epochs[epoch][step:]
    assert [batch.tolist() for batch in resumed] == epochs[epoch + 1]


def test_a_loop_that_never_saves_does_not_ask_for_a_large_state(monkeypatch):
    monkeypatch.setattr(stream, "TIME_SHARE", 1e-9)
    dataset, sampler = Buffered(600), Remembering()
    assert len(flat(DataLoader(dataset, 2))) == 600 and len(flat(DataLoader(range(40), sampler=sampler))) == 40
    assert dataset.asked == 1 and sampler.asked == 2


def test_with_no_workers_a_large_state_is_exact_whatever_the_loop_draws():
    loader, resumed = DataLoader(Buffered(), 4), DataLoader(Buffered(), 4)
    batches = iter(loader)
    seen = [row for _ in range(3) for row in (random.random(), next(batches))[1].tolist()]
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + flat(resumed)) == list(range(60))


def dying_at(number, marker):
    def sample(index):
        if index == number and first_time(marker):
            signal.raise_signal(signal.SIGKILL)
        return index

    return sample


@pytest.mark.parametrize("share", [1e-9, 1000])
@pytest.mark.parametrize("fault", [None, "buffer left out", "counts after its yield"])
def test_a_dead_workers_stream_goes_on_only_where_that_is_checked(tmp_path, monkeypatch, share, fault):
    class Forgetful(Buffered):
        def state_dict(self):
            return {"read": self.read, "buffer": []}

    class Late(Stateful):
        def __iter__(self):
            self.done, self.resumed_at = self.resumed_at, 0
            for index in own_share(self.length)[self.done :]:
                yield self.function(index)
                self.done += 1

    monkeypatch.setattr(stream, "TIME_SHARE", share)
    sample = dying_at(150, tmp_path / "died")
    dataset = (
        Late(sample, 200) if fault == "counts after its yield" else (Forgetful if fault else Buffered)(200, 1, sample)
    )
    with pytest.warns(LoaderWarning, match="replaced"):
        if fault and share > 1:
            with pytest.raises(WorkerDiedError, match="gives other samples"):
                list(DataLoader(dataset, 5, num_workers=2))
        else:
            assert sorted(flat(DataLoader(dataset, 5, num_workers=2))) == list(range(200))


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_file_that_a_dead_worker_was_writing_is_named(tmp_path, is_closed, context):
    die = dying_at(5, tmp_path / "died")

    def sample(index):
        with (tmp_path / f"{index}.npy").open("wb") as file:
            np.save(file, index if is_closed else die(index))
        return die(index)

    loader = DataLoader(Calling(sample), num_workers=2, multiprocessing_context=context)
    with pytest.warns(LoaderWarning) if is_closed else pytest.raises(WorkerDiedError, match=r"writing .*5\.npy"):
        assert flat(loader) == list(range(8))


def test_a_killed_template_is_one_death_and_no_fault_of_the_fork():

    for _ in range(5):
        loader, before = DataLoader(range(40), 4, num_workers=2, max_restarts=1), psutil.Process().children()
        batches = iter(loader)
        (set(psutil.Process().children()) - set(before)).pop().kill()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LoaderWarning)
            assert flat(batches) == list(range(40))
        assert loader.stats().start_method == "fork" and loader.stats().restarts <= 1


@pytest.mark.long
def test_distributed_checkpoint_on_several_ranks(tmp_path):
    assert run_apart(PROGRAMS / "distributed_checkpoint.py", tmp_path)[0] == "ok\n"


@pytest.mark.long
def test_scripts_that_skip_by_themselves_under_frameworks(tmp_path):
    assert run_apart(PROGRAMS / "skipping_scripts.py", cwd=tmp_path)[0].endswith("ok\n")
