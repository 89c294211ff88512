import itertools
import re
import warnings

import numpy as np
import pytest
import torch
from support import Calling, Sharded, flat, noise, segfault
from torch.utils.data import IterableDataset

from surefeed import DataLoader, LoaderWarning


def failing_at(*bad, function=int):
    def sample(index):
        if index in bad:
            raise OSError(f"file {index} is cut off")
        return function(index)

    return sample


class Whole(Calling):
    def __getitems__(self, indices):
        return [self.function(index) for index in indices]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Calling, Whole])
def test_the_rest_of_the_batch_arrives_and_the_allowance_is_per_epoch(Loader, kind, workers):
    loader = Loader(kind(failing_at(1, 4, 5)), batch_size=2, num_workers=workers, max_skipped_samples=3)
    for _ in range(2):
        with pytest.warns(LoaderWarning) as said:
            assert [batch.tolist() for batch in loader] == [[0], [2, 3], [6, 7]]
        assert len(said) == 3 and "sample 4" in str(said[1].message) and "file 4 is cut off" in str(said[1].message)
    assert loader.stats().skipped_samples == 6


def test_one_more_raises(Loader):
    with pytest.warns(LoaderWarning), pytest.raises(OSError, match="file 6") as caught:
        list(Loader(Calling(failing_at(1, 6)), batch_size=2, num_workers=2, max_skipped_samples=1))
    assert "max_skipped_samples=1" in " ".join(caught.value.__notes__)


def test_samples_that_kill_are_skipped_at_no_cost_in_restarts(Loader):
    dataset = Calling(lambda i: segfault() if i in (2, 3, 9) else i, 12)
    with pytest.warns(LoaderWarning) as said:
        values = flat(Loader(dataset, batch_size=4, num_workers=2, max_skipped_samples=3, max_restarts=1))
    assert values == [0, 1, 4, 5, 6, 7, 8, 10, 11]
    assert sum("Skipped" in str(each.message) and "SIGSEGV" in str(each.message) for each in said) == 3


@pytest.mark.filterwarnings("ignore::surefeed.LoaderWarning")
def test_skipping_with_a_seed_is_the_same_for_any_workers():
    dataset, options = Calling(failing_at(3, function=noise)), {"batch_size": 4, "seed": 0, "max_skipped_samples": 1}
    assert flat(DataLoader(dataset, **options)) == flat(DataLoader(dataset, num_workers=2, **options))


def test_a_stream_is_skipped_in_only_if_its_iterator_survives():
    class Sturdy(IterableDataset):
        def __iter__(self):
            return map(failing_at(2), range(5))

    with pytest.warns(LoaderWarning, match="sample 2 of stream 0"):
        assert flat(DataLoader(Sturdy(), 2, num_workers=1, max_skipped_samples=1)) == [0, 1, 3, 4]
    with pytest.raises(OSError, match="file 2"):
        list(DataLoader(Sharded(failing_at(2)), 2, num_workers=1, max_skipped_samples=1))


def quietly(loader):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped sample")
        return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"concurrency": 3}])
@pytest.mark.parametrize("kind", [Calling, Whole])
def test_a_gap_is_refilled_from_its_own_batch(kind, options):
    loader = DataLoader(kind(failing_at(1, 4, 7), 10), 4, max_skipped_samples=3, refill_skipped=True, **options)
    assert quietly(loader) == [[0, 0, 2, 3], [5, 5, 6, 6], [8, 9]]


def test_a_refill_has_draws_of_its_own_and_repeats_through_a_resume():
    def make(workers):
        options = {"seed": 0, "shuffle": True, "max_skipped_samples": 2, "refill_skipped": True}
        return DataLoader(Calling(failing_at(1, 6, function=noise), 12), 4, num_workers=workers, **options)

    whole, loader, resumed = quietly(make(2)), make(0), make(1)
    assert len({row[1] for batch in whole for row in batch}) == 12
    head = quietly(itertools.islice(loader, 1))
    resumed.load_state_dict(loader.state_dict())
    assert head + quietly(resumed) == whole


class Mapped(IterableDataset):
    def __init__(self, function, length):
        self.function, self.length = function, length

    def __iter__(self):
        return map(self.function, range(self.length))


@pytest.mark.filterwarnings("ignore:This stream has no exact state")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"concurrency": 2}])
def test_a_stream_is_refilled_with_its_next_sample(options):
    options |= {"batch_size": 3, "drop_last": True, "max_skipped_samples": 3, "refill_skipped": True}
    loader, resumed = (DataLoader(Mapped(failing_at(1, 2, 12), 14), **options) for _ in range(2))
    head = quietly(itertools.islice(loader, 1))
    resumed.load_state_dict(loader.state_dict())
    assert head + quietly(resumed) == quietly(loader) == [[0, 3, 4], [5, 6, 7], [8, 9, 10]]


@pytest.mark.parametrize("size", range(1, 7))
def test_a_streams_last_sample_is_skipped_and_a_generators_end_is_not_at_any_batch_size(size):
    assert flat(quietly(DataLoader(Mapped(failing_at(5), 6), size, max_skipped_samples=9))) == [0, 1, 2, 3, 4]

    class Wrapping(IterableDataset):
        def __iter__(self):
            return map(int, Sharded(failing_at(2), 6))

    with pytest.raises(OSError, match="file 2"):
        list(DataLoader(Wrapping(), size, max_skipped_samples=9))


def test_a_sample_that_is_drawn_again_and_again_counts_once_also_after_a_resume():
    def make():
        return DataLoader(Calling(failing_at(3)), 2, sampler=[3, 0, 3, 3, 1, 3], max_skipped_samples=1)

    loader, resumed = make(), make()
    with pytest.warns(LoaderWarning) as said:
        assert flat(loader) == [0, 1]
    assert len(said) == loader.stats().skipped_samples == 1
    quietly(itertools.islice(loader, 1))
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == [1]


def padded(samples):
    return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("collate", [None, padded])
def test_the_odd_one_out_is_named_and_skipped(collate, size):
    dataset = Calling(lambda i: torch.full((5 + i % 3 * bool(collate), 2 if i == 4 else 3), i))
    with pytest.raises(RuntimeError) as caught:
        list(DataLoader(dataset, size, collate_fn=collate))
    assert re.search(
        r"sample 4: sample has shape \(., 2\), and the others have shape \(., 3\)", caught.value.__notes__[0]
    )
    loader = DataLoader(dataset, size, collate_fn=collate, num_workers=1, max_skipped_samples=1, refill_skipped=True)
    assert [row[0][0] for batch in quietly(loader) for row in batch] == [0, 1, 2, 3, 5, 5, 6, 7]


def test_an_error_of_collate_fn_itself_blames_no_sample():
    dataset = Calling(lambda i: torch.zeros(1 + (i == 2)))
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(dataset, 4, collate_fn=lambda _: 1 // 0, max_skipped_samples=5))


def test_a_sample_is_named_through_wrappers_with_its_file(tmp_path):
    (tmp_path / "b.jpg").touch()

    class Pictures(Calling):
        def __getitem__(self, index):
            index = int(index)
            return self.function(index) + self.samples[index][1]

    pictures = Pictures(failing_at(1), 3)
    pictures.masks = [f"{name}.png" for name in "abc"]  # a table that the sample does not read
    pictures.root, pictures.classes, pictures.samples = tmp_path, list("abc"), [(f"{name}.jpg", 0) for name in "abc"]
    dataset = torch.utils.data.Subset(torch.utils.data.ConcatDataset([range(5), pictures]), np.array([0, 6, 6]))
    name = f"1 of datasets[1] ({tmp_path}/b.jpg; index 1 of the Subset)"
    with pytest.raises(OSError) as caught:
        list(DataLoader(dataset))
    assert name in caught.value.__notes__[0]
    loader = DataLoader(dataset, 3, num_workers=1, max_skipped_samples=1)
    assert quietly(loader) == [[0]] and loader.stats().skipped == ((name, "OSError: file 1 is cut off"),)
    assert name in str(loader.stats())


def test_a_clear_odd_one_out_is_found_without_loading_other_samples():
    loaded = []
    dataset = Calling(lambda i: loaded.append(i) or torch.zeros(2 + (i == 3)), 160)
    with pytest.warns(LoaderWarning, match="Skipped sample 3"):
        assert len(next(iter(DataLoader(dataset, 16, max_skipped_samples=1)))) == 15
    assert loaded == list(range(16))
