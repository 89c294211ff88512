import errno
import os

import pytest
import torch
from support import Calling, run_apart, write

from surefeed import DataLoader
from surefeed._base import system


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "4", "SLURM_TASKS_PER_NODE": "1(x2)", "WORLD_SIZE": "8"}, 4),
        ({"WORLD_SIZE": "8", "LOCAL_RANK": "3", "MASTER_ADDR": "127.0.0.1"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "1", "WORLD_SIZE": "20"}, 8),
        ({"SLURM_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": "2", "SLURM_STEP_ID": "0"}, 4),
        ({"SLURM_TASKS_PER_NODE": "16", "SLURM_NTASKS": "16"}, 1),
        ({"SLURM_TASKS_PER_NODE": "1(x2)", "WORLD_SIZE": "8", "MASTER_ADDR": "node1"}, 4),
    ],
)
def test_ranks_on_this_machine(monkeypatch, variables, ranks):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert system.ranks_on_machine() == ranks
    assert system.core_share() == pytest.approx(min(system.allowed_cores(), system.quota_cores() or 1e9) / ranks)


@pytest.mark.long
def test_ranks_that_a_script_spawns_are_counted(tmp_path):
    script = """
    import torch
    from surefeed._base import system
    def main(rank):
        torch.distributed.init_process_group("gloo", init_method="file:///PATH", rank=rank, world_size=2)
        print(system.ranks_on_machine(), end="", flush=True)
        torch.distributed.barrier()
    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2)
    """
    assert run_apart(write(tmp_path / "a.py", script.replace("/PATH", f"{tmp_path}/store")))[0] == "22"


def test_with_no_memfd_batches_travel_in_temporary_files(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "memfd_create", refuse, raising=False)
    loader = DataLoader(Calling(lambda i: torch.full((50_000,), i)), num_workers=1)
    found = [(int(batch.max()), loader.stats().shared_memory_bytes > 0) for batch in loader]
    assert found == [(i, True) for i in range(8)]
