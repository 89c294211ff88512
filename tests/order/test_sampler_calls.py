"""A sampler is started, read and closed when torch's loader would do so, because its order may depend on that."""

import gc
import itertools

import pytest
import torch
from torch.utils import data

import surefeed

SIZE = 24
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def order_of(epoch):
    return torch.randperm(SIZE, generator=torch.Generator().manual_seed(epoch)).tolist()


class CountsInFinally:
    epoch = 0

    def __iter__(self):
        try:
            yield from order_of(self.epoch)
        finally:
            self.epoch += 1


class OwnIterator:
    def __iter__(self):
        self.left = torch.randperm(SIZE).tolist()
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


class OwnIteratorOfBatches(OwnIterator):
    def __next__(self):
        return [super().__next__(), super().__next__()]


class LargeState:
    """Its state is too large to be taken after each batch, and its `finally` forgets its place."""

    def __init__(self):
        self.place, self.padding = 0, list(range(50_000))

    def __iter__(self):
        try:
            while self.place < SIZE:
                self.place += 1
                yield self.place - 1
        finally:
            self.place = 0

    def state_dict(self):
        return {"place": self.place, "padding": self.padding}

    def load_state_dict(self, state):
        self.place = state["place"]


def epochs_of(loader, batches):
    return [[batch.tolist() for batch in itertools.islice(loader, batches)] for _ in range(3)]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_pass_that_is_left_ends_before_the_next_begins(workers):
    loader = surefeed.DataLoader(range(SIZE), 4, sampler=CountsInFinally(), **workers)
    assert epochs_of(loader, 1) == [[order_of(epoch)[:4]] for epoch in range(3)]


def test_a_pass_that_an_error_has_left_ends_at_once():
    class Failing:
        def __getitem__(self, index):
            raise KeyError(index)

    def train(loader):
        batches = iter(loader)
        try:
            next(batches)
        except KeyError:
            return

    sampler = CountsInFinally()
    gc.disable()
    try:
        train(surefeed.DataLoader(Failing(), 4, sampler=sampler))
        assert sampler.epoch == 1
    finally:
        gc.enable()


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_sampler_that_is_its_own_iterator_gives_each_sample_once(workers):
    def run(kind):
        torch.manual_seed(0)
        return epochs_of(kind(range(SIZE), 4, sampler=OwnIterator(), drop_last=True, **workers), SIZE)

    epochs = run(surefeed.DataLoader)
    assert all(sorted(itertools.chain(*epoch)) == list(range(SIZE)) for epoch in epochs)
    assert epochs == run(data.DataLoader)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_sampler_that_is_its_own_iterator_shuffles_as_under_torch_with_no_workers(workers):
    def run(kind, workers):
        torch.manual_seed(0)
        return epochs_of(kind(range(SIZE), batch_sampler=OwnIteratorOfBatches(), num_workers=workers), SIZE)

    assert run(surefeed.DataLoader, workers) == run(data.DataLoader, 0)


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_state_after_a_break_has_the_samplers_place(workers):
    loader = surefeed.DataLoader(range(SIZE), 2, sampler=LargeState(), **workers)
    seen = [batch.tolist() for batch in itertools.islice(loader, 3)]
    resumed = surefeed.DataLoader(range(SIZE), 2, sampler=LargeState(), **workers)
    resumed.load_state_dict(loader.state_dict())
    assert list(itertools.chain(*seen, *(batch.tolist() for batch in resumed))) == list(range(SIZE))


class SavesItsEpoch:
    epoch = 0

    def __iter__(self):
        yield from order_of(self.epoch)
        self.epoch += 1

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class SavesItsNextEpoch(SavesItsEpoch):
    def __iter__(self):
        self.epoch += 1
        yield from order_of(self.epoch - 1)


@pytest.mark.parametrize("kind", [SavesItsEpoch, SavesItsNextEpoch])
@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_sampler_whose_state_has_no_place_goes_on_within_the_epoch(kind, workers):
    loader, resumed = (surefeed.DataLoader(range(SIZE), 2, sampler=kind(), **workers) for _ in range(2))
    list(loader)
    list(itertools.islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    assert torch.cat(list(resumed)).tolist() == order_of(1)[6:]
    assert torch.cat(list(resumed)).tolist() == order_of(2)


def test_a_batch_sampler_that_shuffles_after_its_start_resumes():
    class Wrapper:
        def __iter__(self):
            return iter(data.BatchSampler(data.RandomSampler(range(SIZE)), 2, False))

    loader, resumed = (surefeed.DataLoader(range(SIZE), batch_sampler=Wrapper()) for _ in range(2))
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    resumed.load_state_dict(loader.state_dict())
    assert torch.equal(torch.cat(list(resumed)), torch.cat(list(batches)))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_batch_size_that_grows_within_an_epoch(workers, drop_last):
    def run(kind):
        loader, batches = kind(range(100), 2, drop_last=drop_last, **workers), []
        for batch in loader:
            batches.append(batch.tolist())
            loader.batch_sampler.batch_size += 1
        return batches

    assert run(surefeed.DataLoader) == run(data.DataLoader)
