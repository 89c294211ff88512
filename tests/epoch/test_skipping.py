import pytest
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
