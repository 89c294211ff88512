import pytest
import torch
from support import Calling, Stateful, flat, noise, run, write
from torch.utils.data import get_worker_info

from surefeed import DataLoader
from surefeed._epoch import tuner
from surefeed._epoch.tuner import Measured, WorkerCount


def settled(cores, seconds, cpu, *, step=0.0, passing=0.0, server=1e9, room=1000):
    """Against a model: a batch takes `seconds`, `cpu` of them on a core, and a server gives so many a second."""
    choice = WorkerCount(cores)
    for _ in range(10):
        if not choice.is_settled:
            rate = min(choice.count / seconds, cores / cpu, server, 1 / max(step + passing, 1e-9))
            choice.judge(Measured(rate, 1 - rate * step, rate * cpu, room - choice.count))
    return choice.count


def test_the_choice():
    assert settled(2, 0.1, 0.1) == 2 and settled(48, 0.1, 0.1) == 48
    assert settled(48, 0.1, 0.1, step=0.05) == 4
    assert settled(2, 0.3, 0.001) == 64 and settled(2, 0.3, 0.001, room=20) == 20
    assert settled(2, 0.3, 0.001, server=25) == 8
    assert settled(2, 0.001, 0.001, passing=0.005) == 2


def test_it_changes_within_an_epoch_and_the_data_does_not_depend_on_it(monkeypatch):
    """The choices are scripted, as measured ones would follow the machine's load."""
    counts = iter([5, 1, 3])

    def judge(choice, _):
        choice.count = next(counts, choice.count)

    monkeypatch.setattr(WorkerCount, "judge", judge)
    monkeypatch.setattr(tuner, "_INTERVAL_SECONDS", 0)
    dataset = Calling(lambda index: (noise(index), get_worker_info().id), 400)
    loader = DataLoader(dataset, 2, shuffle=True, seed=0, num_workers="Auto", persistent_workers=True)
    assert isinstance(loader.num_workers, int) and loader.num_workers > 0
    plain = DataLoader(Calling(noise, 400), 2, shuffle=True, seed=0)
    with loader:
        values, workers = zip(*loader, *loader)
    assert flat(values) == flat(plain) + flat(plain) and set(flat(workers)) == set(range(5))
    stats = loader.stats()
    assert loader.num_workers == stats.num_workers == 3 and stats.num_workers_reason in str(stats)


def test_without_a_seed_torchs_fixes_the_run_and_a_state_brings_its_own():
    def make(seed):
        torch.manual_seed(seed)
        return DataLoader(Calling(noise), 2, shuffle=True, num_workers="auto")

    assert flat(make(0)) == flat(make(0)) != flat(make(1))
    batches, resumed = iter(loader := make(0)), make(1)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(batches)


def test_a_stream_gets_the_number_of_its_checkpoint():
    batches = iter(loader := DataLoader(Stateful(), 2, num_workers=3, seed=0))
    next(batches)
    resumed = DataLoader(Stateful(), 2, num_workers="auto", seed=0)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(batches) and resumed.num_workers == 3


def test_bad_words():
    with pytest.raises(ValueError, match='an integer or "auto"'):
        DataLoader(range(3), num_workers="many")


def test_an_unchanged_script(tmp_path):
    script = """
    import os, torch
    from support import Calling, flat
    loader = torch.utils.data.DataLoader(Calling(lambda _: os.getpid()))
    print(os.getpid() in flat(loader), loader.num_workers)
    """
    assert run("-m", "surefeed", "run", "--quiet", "--num-workers", "auto", write(tmp_path / "a.py", script)) == (
        "False 0\n",
        "",
    )
