import collections
import dataclasses
import threading

import pytest
import torch
from support import Calling

from surefeed import DataLoader

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Boxed:
    values: torch.Tensor


def nested(samples):
    values = torch.tensor(samples)
    return {"pair": Pair(values, [values.to_sparse()]), "box": Boxed(values), "name": "text"}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", ["cpu", " Meta", pytest.param("cuda", marks=gpu)])
def test_nested_and_sparse_batches_arrive_on_the_device(device, workers):
    (batch,) = DataLoader(range(3), batch_size=3, collate_fn=nested, device=device, num_workers=workers)
    leaves = batch["pair"].left, batch["pair"].right[0], batch["box"].values
    assert {leaf.device.type for leaf in leaves} == {device.strip().lower()}
    assert batch["name"] == "text" and leaves[1].is_sparse
    assert leaves[0].is_meta or all(leaf.to_dense().tolist() == [0, 1, 2] for leaf in leaves)


def test_a_device_that_is_not_there():
    with pytest.raises(RuntimeError, match=r"cuda:99.* is not available"):
        DataLoader(range(3), device="cuda:99")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no accelerator")
def test_pin_memory_with_no_accelerator_warns_as_torch_does():
    with pytest.warns(UserWarning, match="no accelerator"):
        assert not next(iter(DataLoader(range(3), pin_memory=True, num_workers=1))).is_pinned()


def test_a_tensordict_moves_by_its_own_method():
    from tensordict import TensorDict

    rows = [TensorDict({"x": torch.ones(2), "more": {"y": torch.ones(2, 3)}}, [2], device="cpu")]
    (batch,) = DataLoader(rows, batch_size=None, collate_fn=lambda x: x, device="meta", num_workers=1)
    assert batch.device.type == "meta" and batch["more", "y"].is_meta and batch.batch_size == (2,)


def test_workers_seed_every_device_as_torchs_do(monkeypatch):
    seeded = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    loader = DataLoader(Calling(lambda _: seeded[-1:] == [torch.initial_seed()], 2), batch_size=None, num_workers=2)
    assert list(loader) == [True, True]


@gpu
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
def test_every_value_under_a_busy_stream(options):
    dataset = Calling(lambda i: torch.full((256, 1024), float(i)), 2400)
    wrong, busy = torch.zeros((), device="cuda"), torch.rand(4096, 4096, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for number, batch in enumerate(DataLoader(dataset, batch_size=8, num_workers=4, **options)):
            assert batch.is_cuda or batch.is_pinned()
            busy @ busy
            expected = torch.arange(8 * number, 8 * number + 8, device="cuda").view(8, 1, 1)
            wrong += (batch.cuda(non_blocking=True) != expected).sum()
        assert wrong.item() == 0


@gpu
def test_another_thread_uses_the_ranks_device():
    last, found = torch.cuda.device_count() - 1, []
    with torch.cuda.device(last):
        loader = DataLoader(range(2), device="cuda", num_workers=1)
    thread = threading.Thread(target=lambda: found.extend(batch.device.index for batch in loader))
    thread.start()
    thread.join()
    assert found == [last, last]


@gpu
def test_cuda_tensors_in_a_dataset_are_named():
    import surefeed

    loader = DataLoader(torch.utils.data.TensorDataset(torch.arange(2, device="cuda")), num_workers=1)
    with pytest.warns(surefeed.FallbackWarning, match=r"dataset.tensors\[0\] is on cuda"):
        assert [int(batch[0]) for batch in loader] == [0, 1]
    assert loader.stats().start_method == "none"
