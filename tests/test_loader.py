import copy
import inspect
import pickle
import threading
import time
import traceback
import warnings

import numpy as np
import pytest
import torch
from support import Calling, Sharded, flat, run
from torch.utils.data import IterableDataset, get_worker_info

import surefeed
from surefeed import DataLoader

Stock = torch.utils.data.DataLoader


def test_takes_torchs_arguments_in_order_with_their_defaults():
    theirs = [(p.name, p.default, p.kind) for p in inspect.signature(Stock).parameters.values()]
    ours = [(p.name, p.default, p.kind) for p in inspect.signature(DataLoader).parameters.values()]
    assert ours[: len(theirs)] == theirs
    loader = DataLoader(range(4))
    assert all(hasattr(loader, name) for name, _, _ in ours if name != "shuffle")


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"batch_size": 0},
        {"batch_size": 1.5},
        {"batch_size": None, "drop_last": True},
        {"prefetch_factor": 2},
        {"prefetch_factor": -1, "num_workers": 1},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"multiprocessing_context": "spawn"},
        {"multiprocessing_context": "bad", "num_workers": 1},
        {"multiprocessing_context": object(), "num_workers": 1},
        {"dataset": Sharded(), "shuffle": True},
        {"dataset": Sharded(), "sampler": [0]},
    ],
    ids=lambda options: "-".join(options),
)
def test_bad_arguments_get_torchs_errors(options):
    options = {"dataset": range(4)} | options
    with pytest.raises(Exception) as theirs:
        Stock(**options)
    with pytest.raises(theirs.type) as ours:
        DataLoader(**options)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 1.5},
        {"seed": 0, "generator": torch.Generator()},
        {"concurrency": 0},
        {"max_restarts": -1},
        {"max_skipped_samples": "3"},
        {"stall_warning_seconds": 0},
        {"device": "gpu0"},
        {"cluster": "auto"},
    ],
    ids=lambda options: "-".join(options),
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        DataLoader(range(4), **options)


def test_numpy_integers_serve_as_arguments():
    plain = {"batch_size": 2, "num_workers": 1, "prefetch_factor": 1, "seed": 3, "concurrency": 2, "max_restarts": 1}
    typed = {name: np.int64(value) for name, value in plain.items()}
    assert flat(DataLoader(range(9), shuffle=True, **typed)) == flat(DataLoader(range(9), shuffle=True, **plain))


def test_attributes_are_read_when_an_epoch_starts():
    loader = DataLoader(Calling(lambda _: (torch.initial_seed(), get_worker_info().num_workers), 1))
    loader.num_workers, loader.worker_init_fn = 3, lambda _: torch.manual_seed(77)
    assert flat(next(iter(loader))) == [77, 3]
    with pytest.raises(ValueError, match="should not be set after"):
        loader.batch_size = 2
    loader.seed = 5
    assert loader.state_dict()["seed"] == 5
    loader.concurrency = True
    with pytest.raises(TypeError, match="concurrency must be an integer"):
        iter(loader)


def test_worker_info(Loader):
    def describe(_):
        info = get_worker_info()
        return info.id, info.num_workers, info.seed - info.id, torch.initial_seed() == info.seed, len(info.dataset)

    rows = list(Loader(Calling(describe, 4), batch_size=None, num_workers=2))
    assert rows == [[i % 2, 2, rows[0][2], True, 4] for i in range(4)]


def test_getitems_is_used():
    class Whole(Calling):
        def __getitems__(self, indices):
            return [100 * len(indices) + index for index in indices]

    assert flat(DataLoader(Whole(None, 3), batch_size=2, num_workers=1)) == [200, 201, 102]


def test_in_order_false_gives_what_is_ready(Loader, tmp_path):
    def sample(index):
        while index == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    batches = iter(Loader(Calling(sample, 12), num_workers=2, in_order=False))
    early = [int(next(batches)) for _ in range(8)]
    (tmp_path / "go").touch()
    assert 0 not in early and sorted(early + flat(batches)) == list(range(12))


class BadRecord(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")
        self.line, self.lock = line, threading.Lock()


def test_an_exception_arrives_whole_and_the_epoch_goes_on(Loader):
    def sample(index):
        if index == 5:
            raise BadRecord("a.csv", 7)
        return index

    batches = iter(Loader(Calling(sample), batch_size=2, num_workers=2))
    assert flat([next(batches), next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(BadRecord, match=r"a\.csv:7") as caught:
        next(batches)
    assert caught.value.line == 7 and "sample 5" in " ".join(caught.value.__notes__)
    assert "in sample" in "".join(traceback.format_exception(caught.value))
    assert flat(batches) == [6, 7]


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_a_sample_does_not_end_the_epoch_in_silence(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(Calling(lambda _: next(iter(()))), num_workers=workers))


@pytest.mark.parametrize("persistent", [False, True])
def test_two_iterators_side_by_side(persistent):
    loader = DataLoader(range(20), batch_size=2, num_workers=2, persistent_workers=persistent)
    one = iter(loader)
    head = next(one)
    other = iter(loader)
    assert flat([head, *one]) == flat(other) == list(range(20))


def test_built_iterated_and_closed_on_threads_that_end():
    found = {}

    def on_thread(action):
        thread = threading.Thread(target=action)
        thread.start()
        thread.join()

    on_thread(lambda: found.update(loader=DataLoader(range(40), num_workers=2, persistent_workers=True)))
    on_thread(lambda: found.update(batches=iter(found["loader"])))
    on_thread(lambda: found.update(values=flat(found["batches"])))
    on_thread(found["loader"].close)
    assert found["values"] == list(range(40))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_can_be_copied_even_in_use(clone):
    with DataLoader(range(8), 2, shuffle=True, seed=1, num_workers=1, persistent_workers=True) as loader:
        first = flat(loader)
        with clone(loader) as other:
            assert flat(other) == flat(loader) != first


def test_a_stream_longer_than_its_length_warns():
    class Short(Sharded):
        def __len__(self):
            return 2

    loader = DataLoader(Short(length=3), batch_size=None, num_workers=1)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="was reported to be 2"):
        assert list(loader) == [0, 1, 2]


def test_data_pipes_are_sharded_and_shuffled_as_by_torch():
    def epochs(kind):
        torch.manual_seed(0)
        pipe = torch.utils.data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        loader = kind(pipe, batch_size=2, shuffle=True, num_workers=2, persistent_workers=True)
        return [flat(loader) for _ in range(2)]

    assert epochs(DataLoader) == epochs(Stock)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_sampler_that_skips_once_does_so_with_workers(lazy):
    class Resumed:
        done = 4

        def __iter__(self):
            rest, self.done = [[index] for index in range(self.done, 6)], 0
            return (batch for batch in rest) if lazy else iter(rest)

    loader = DataLoader(range(6), batch_sampler=Resumed(), num_workers=2)
    assert [flat(loader), flat(loader)] == [[4, 5], list(range(6))]


def test_a_batch_sampler_that_draws_and_counts_keeps_torchs_order():
    class Buckets:
        def __iter__(self):
            batches = torch.randperm(12).view(4, 3).tolist()
            self.count = len(batches)
            return iter(batches)

    def order(kind):
        torch.manual_seed(0)
        return flat(kind(range(12), batch_sampler=Buckets(), num_workers=1))

    assert order(DataLoader) == order(Stock)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [1, 100, 20_000])
def test_a_buffer_that_is_reused_is_right_at_any_size(size, workers):
    frame, sample = np.zeros(size, np.float32), {}

    def read(index):
        frame[:] = index // 100 * index  # the first frames are black
        sample.update(frame=torch.from_numpy(frame), index=index)
        return sample

    for batch in DataLoader(Calling(read, 400), 8, num_workers=workers):
        assert batch["frame"][:, -1].tolist() == (batch["index"] // 100 * batch["index"]).tolist()
        assert len(batch["index"].unique()) == 8


def test_a_forgotten_set_epoch_keeps_its_order_and_gets_one_warning():
    loader = DataLoader(range(12), sampler=torch.utils.data.DistributedSampler(range(12), 1, 0))
    with pytest.warns(surefeed.LoaderWarning, match="set_epoch") as warned:
        assert flat(loader) == flat(loader) == flat(loader)
    assert len(warned) == 1


def test_a_seed_works_under_a_batch_sampler_that_never_ends():
    class Forever:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    def rows(workers):
        loader = DataLoader(range(12), 4, shuffle=True, seed=0, num_workers=workers)
        vars(loader)["batch_sampler"] = Forever(loader.batch_sampler)
        return flat(batch for batch, _ in zip(loader, range(6)))

    found = rows(0)
    assert found == rows(2) and found[:12] != found[12:] and sorted(found) == sorted([*range(12)] * 2)


def test_a_loader_inside_a_dataset():
    inner = Calling(lambda index: sum(flat(DataLoader(range(index + 2), num_workers=1))), 2)
    assert flat(DataLoader(inner, num_workers=1)) == [1, 3]


def test_own_generator_is_seeded_apart_unless_worker_init_fn_does_that():
    class Own(Calling):
        def __init__(self):
            self.length, self.random = 8, np.random.default_rng(0)

        def __getitem__(self, index):
            return self.random.random()

    def reseed(_):
        get_worker_info().dataset.random = np.random.default_rng(get_worker_info().seed)

    loader = DataLoader(Own(), num_workers=2)
    assert len(set(flat(loader) + flat(loader))) == 16 - 3  # each new worker's first sample is left as it is
    draws = []
    for kind in (DataLoader, torch.utils.data.DataLoader):
        torch.manual_seed(0)
        draws.append(flat(kind(Own(), num_workers=2, worker_init_fn=reseed)))
    assert draws[0] == draws[1]


def test_a_stream_that_does_not_shard_gives_each_sample_once(Loader):
    class Whole(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    with warnings.catch_warnings():
        warnings.simplefilter("error", surefeed.LoaderWarning)
        assert flat(Loader(Whole(), num_workers=2)) == [0, 1, 2, 3]
        assert flat(Loader(Sharded(), num_workers=2)) == list(range(20))


def test_import_brings_no_optional_library():
    program = "import sys, surefeed; [getattr(surefeed, n) for n in surefeed.__all__]; print(*sys.modules)"
    loaded = set(run("-c", program)[0].split())
    assert "torch" in loaded
    assert not loaded & {"ray", "zarr", "tensorstore", "scipy", "h5py", "dask", "xarray", "datasets", "fsspec", "PIL"}


def test_a_fork_imports_nothing_of_fresh_workers_arrays_or_ray():
    program = """
import sys, fsspec, h5py, scipy.sparse, surefeed
assert len(list(surefeed.DataLoader(range(8), 2, num_workers=2))) == 4
print(*(name for name in sys.modules if name.startswith(("surefeed._fresh", "surefeed._arrays")) or ".ray_" in name))
"""
    pytest.importorskip("h5py")
    assert run("-c", program)[0] == "\n"
