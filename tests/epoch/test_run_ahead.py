import contextlib
import itertools
import os
import sqlite3
import time

import pytest
import torch
from support import Calling, flat, noise

from surefeed import DataLoader


def make(dataset, **options):
    return DataLoader(dataset, 2, **{"seed": 0, "num_workers": 2, "persistent_workers": True} | options)


def loads_after_one_epoch(tmp_path, kind=Calling, held=None, **options):
    def sample(index):
        with open(tmp_path / "loads", "a") as file:
            file.write("x")
        return index

    dataset = kind(sample, 12)
    dataset.held = held
    with make(dataset, **options) as loader:
        assert len(flat(loader)) == 12
        time.sleep(0.3)
        return len((tmp_path / "loads").read_text())


class Told(Calling):
    def set_epoch(self, epoch):
        pass


@pytest.mark.parametrize(
    ("options", "loads"),
    [
        ({"shuffle": True}, 20),
        ({"seed": None}, 12),
        ({"kind": Told}, 12),
        ({"held": torch.zeros(1).share_memory_()}, 12),
    ],
)
def test_it_runs_ahead_only_where_the_result_cannot_differ(tmp_path, options, loads):
    assert loads_after_one_epoch(tmp_path, **options) == loads


@pytest.mark.parametrize("distributed", [False, True])
def test_wrong_guesses_are_thrown_away(Loader, distributed):
    def story(**options):
        order = {"sampler": torch.utils.data.DistributedSampler(range(12), 2, 1)} if distributed else {"shuffle": True}
        loader, found = Loader(Calling(noise, 12), 2, seed=0, **order, **options), []
        found += [flat(loader), flat(loader)]
        state = loader.state_dict()
        for epoch in (2, 3, 7):
            loader.set_epoch(epoch)
            found.append(flat(loader))
        found += [flat(itertools.islice(loader, len(loader) - 1)), flat(loader)]
        loader.seed = 1
        found.append(flat(loader))
        loader.seed, loader.collate_fn = 0, lambda samples: -torch.stack(samples)
        found.append(flat(loader))
        loader.load_state_dict(state)
        loader.set_epoch(2)
        return [*found, flat(loader)]

    assert story(num_workers=2, persistent_workers=True) == story()


def test_a_file_that_the_loop_rewrites_between_epochs(tmp_path):
    with make(Calling(lambda _: int((tmp_path / "label").read_text()))) as loader:
        for epoch in range(3):
            (tmp_path / "label").write_text(str(epoch))
            assert flat(loader) == [epoch] * 8
            time.sleep(0.1)


class Labels:
    """SQLite's own code opens the file, so Python does not see it."""

    def __init__(self, path, how):
        self.open = lambda: sqlite3.connect(str(path))
        self.held = self.open() if how == "held open" else None
        self.path = path if how == "named" else None
        self.files = [str(path)] * 8 if how == "one for each sample" else None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        with contextlib.nullcontext(self.held) if self.held else contextlib.closing(self.open()) as database:
            return database.execute("pragma user_version").fetchone()[0]


@pytest.mark.parametrize("how", ["held open", "named", "one for each sample"])
def test_a_file_that_compiled_code_reads(tmp_path, how):
    dataset = Labels(tmp_path / "labels.db", how)
    with make(dataset) as loader:
        for epoch in range(3):
            with contextlib.closing(dataset.open()) as database:
                database.execute(f"pragma user_version = {epoch}")
            time.sleep(0.05)
            assert flat(loader) == [epoch] * 8
            time.sleep(0.2)
    if dataset.held:
        dataset.held.close()


@pytest.mark.parametrize("context", [None, "spawn"])
def test_batches_from_files_that_have_not_changed_are_kept(tmp_path, context):
    (tmp_path / "data").write_text("?")
    time.sleep(0.05)
    with open(tmp_path / "data"), make(Calling(lambda _: time.time_ns()), multiprocessing_context=context) as loader:
        loader.dataset.path = tmp_path / "data"
        flat(loader)
        time.sleep(1)
        asked = time.time_ns()
        assert flat(loader)[0] < asked


def test_a_death_in_a_batch_that_no_one_asked_for_is_silent():
    seen = []
    dataset = Calling(lambda i: (i == 0 and i in seen and os._exit(1)) or seen.append(i) or i, 12)
    with make(dataset, num_workers=1, max_restarts=0) as loader:
        assert [time.sleep(0.05) or batch.tolist() for batch in loader][-1] == [10, 11]


def test_with_a_seed_a_slow_batch_holds_up_no_other_worker():
    dataset = Calling(lambda i: time.sleep(0.3 if i % 20 == 8 else 0.002) or (i, os.getpid()), 80)
    rows = list(DataLoader(dataset, None, num_workers=2, seed=0))
    assert [index for index, _ in rows] == list(range(80))
    assert sum(pid != rows[48][1] for _, pid in rows[49:61]) >= 10
