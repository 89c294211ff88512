"""Each test runs against the model, and against CUDA itself where there is a GPU."""

import collections.abc
import contextlib
import ctypes
import itertools
import os
import threading
import time
import types

import cuda_model
import numpy as np
import psutil
import pytest
import torch
from support import Calling, assert_same

from surefeed import DataLoader
from surefeed._base import cuda
from surefeed._transport import slabs

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=[0, 1, pytest.param("real", marks=needs_gpu)])
def gpu(request, monkeypatch):
    if request.param == "real":
        yield cuda_model.Real()
        return
    monkeypatch.setattr(cuda, "runtime", model := cuda_model.Model(request.param))
    yield model
    assert not model.faults


def large(index):
    return torch.full((20_000 + 4000 * (index % 5),), float(index))


def loader_of(sample, **options):
    return DataLoader(Calling(sample, 60), batch_size=None, collate_fn=lambda x: x, **{"num_workers": 2} | options)


def count_wrong(reads):
    reads = list(reads)
    assert len(reads) == 60
    return sum(not read().eq(index).all() for index, read in enumerate(reads))


@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_batches_that_are_copied_late_to_any_device(gpu, workers):
    last = gpu.device_count() - 1

    def read(batch):
        assert gpu.is_pinned(batch)
        return gpu.read_later(gpu.send(batch, last))

    assert not count_wrong(map(read, loader_of(large, pin_memory=True, num_workers=workers)))


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_on_a_device_that_are_read_late(gpu, workers):
    last = gpu.device_count() - 1

    def read(batch):
        assert gpu.device_of(batch) == last
        return gpu.read_later(batch)

    assert not count_wrong(map(read, loader_of(large, device=f"cuda:{last}", num_workers=workers)))


@pytest.mark.parametrize("lapse", ["no wait", "no record"])
def test_the_model_notices_a_lapse(monkeypatch, lapse):
    class Careless(cuda_model.Model):
        def hand_over(self, copies, event, device):
            super().hand_over(copies if lapse == "no wait" else [], event if lapse == "no record" else None, device)

    monkeypatch.setattr(cuda, "runtime", model := Careless(0))
    assert count_wrong(map(model.read_later, loader_of(large, device="cuda")))


def test_the_model_notices_a_slab_that_is_handed_out_as_pinned(monkeypatch):
    """A copy from memory that was only registered keeps no one from using that memory again."""
    mapped = []

    class Registering(cuda_model.Model):
        def pin(self, tensor):
            mapped.extend(slabs._held.values())
            bare = torch.frombuffer((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), dtype=tensor.dtype)
            self._note_pinned(bare)
            return bare

    monkeypatch.setattr(cuda, "runtime", model := Registering(0))
    assert count_wrong(model.read_later(model.send(batch, 1)) for batch in loader_of(large, pin_memory=True))


def test_the_model_notices_a_call_during_another_threads_capture(monkeypatch):
    monkeypatch.setattr(cuda, "runtime", model := cuda_model.Model(0))
    monkeypatch.setattr(model, "using", lambda _: contextlib.nullcontext())
    with model.capture():
        list(loader_of(large, pin_memory=True))
    assert "pin during another thread's capture" in model.faults


@pytest.mark.parametrize("in_place", [False, True])
def test_a_batch_whose_own_to_does_not_block(gpu, in_place):
    class Own:
        def __init__(self, values):
            self.values = values

        def to(self, device):
            moved = gpu.send(self.values, getattr(device, "index", device))
            if not in_place:
                return Own(moved)
            self.values = moved

    batches = loader_of(lambda i: Own(large(i)), device="cuda")
    assert not count_wrong(gpu.read_later(batch.values) for batch in batches)


def test_a_numpy_leaf_that_the_loop_copies_itself(gpu):
    batches = loader_of(lambda i: (large(i), large(i).numpy()), device="cuda")
    assert not count_wrong(gpu.read_later(gpu.send(torch.from_numpy(leaf), 0)) for _, leaf in batches)


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
def test_another_threads_capture_is_left_alone_and_the_thread_is_joined(gpu, options):
    batches, reads = iter(loader_of(large, **options)), []

    def take(count):
        reads.extend(itertools.islice(batches, count))

    take(5)
    with gpu.capture():
        thread = threading.Thread(target=take, args=(30,))
        thread.start()
        thread.join()
    take(None)
    assert not count_wrong(gpu.read_later(gpu.send(batch, 0)) for batch in reads)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("surefeed-delivery")]


def test_pinning_runs_ahead_off_the_loops_thread_and_honours_the_batchs_method(gpu):
    pinned = []

    class Own:
        def __init__(self, index):
            self.index = index

        def pin_memory(self):
            pinned.append((self.index, threading.current_thread()))
            return self

    batches = iter(loader_of(Own, pin_memory=True))
    while len(pinned) <= next(batches).index + 1:
        time.sleep(0.05)
    assert [index for index, _ in pinned] == list(range(len(pinned)))
    assert threading.current_thread() not in {thread for _, thread in pinned}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
def test_expanded_and_quantized_tensors(gpu, options, workers):
    things = torch.arange(3.0).expand(4, 3), torch.quantize_per_tensor(torch.tensor([0.5, 1.0]), 0.25, 3, torch.quint8)
    expanded, quantized = next(iter(loader_of(lambda _: things, num_workers=workers, **options)))
    assert gpu.read_later(gpu.send(expanded, 0))().tolist() == [[0, 1, 2]] * 4
    assert (quantized.q_scale(), quantized.q_zero_point(), quantized.dequantize().tolist()) == (0.25, 3, [0.5, 1.0])


def test_an_error_keeps_its_turn_and_the_checkpoint_counts_only_what_was_handed_out(gpu):
    loader = DataLoader(Calling(lambda i: large(1 // (i - 5) * 0 + i)), batch_size=None, num_workers=2, device="cuda")
    batches = iter(loader)
    for index in range(8):
        if index == 5:
            with pytest.raises(ZeroDivisionError):
                next(batches)
        else:
            assert gpu.read_later(next(batches))().eq(index).all() and loader.state_dict()["batches"] == index + 1


@needs_gpu
def test_epochs_share_one_stream_and_strand_no_memory():
    loader, reserved = loader_of(large, device="cuda"), []
    for _ in range(40):
        assert sum(1 for _ in loader) == 60
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= 2 * reserved[2]


@pytest.mark.parametrize("persistent", [False, True])
def test_planned_rows_need_no_workers_and_no_second_copy(gpu, persistent):
    rows = torch.utils.data.TensorDataset(torch.randn(600, 8), torch.arange(600))
    options = {"batch_size": 50, "shuffle": True, "num_workers": 2, "persistent_workers": persistent}

    def epochs(loader):
        torch.manual_seed(0)
        return [(batch, torch.rand(())) for _ in range(2) for batch in loader]

    loader = DataLoader(rows, pin_memory=True, **options)
    ours = epochs(loader)
    assert_same(ours, epochs(torch.utils.data.DataLoader(rows, **options)))
    assert all(gpu.is_pinned(part) for batch, _ in ours for part in batch)
    assert loader.stats().start_method == "none" and not getattr(gpu, "pinned_by_copy", 0)


def test_a_large_batch_is_pinned_by_several_threads(gpu):
    loader = DataLoader(Calling(lambda i: torch.arange(3_000_001.0) + i, 4), 2, num_workers=1, pin_memory=True)
    for step, batch in enumerate(loader):
        assert gpu.is_pinned(batch)
        assert torch.equal(batch, torch.arange(3_000_001.0) + torch.tensor([[2 * step], [2 * step + 1]]))


@needs_gpu
@pytest.mark.filterwarnings("error::surefeed.LoaderWarning")
def test_rows_on_the_gpu_are_gathered_there():
    rows = torch.utils.data.TensorDataset(torch.arange(600, device="cuda"))
    loader = DataLoader(rows, 50, num_workers=2)
    assert torch.equal(torch.cat([batch for (batch,) in loader]), rows.tensors[0])
    assert loader.stats().plan.startswith("a plan")


def after_cuda_has_started(message):
    """Return a function that fails as CUDA does in a fork of this process, and works here and in a fresh one."""
    pid, line = os.getpid(), psutil.Process().cmdline()

    def compute(value):
        if os.getpid() != pid and psutil.Process().cmdline() == line:
            raise RuntimeError(message)
        return torch.as_tensor(value) * 2

    return compute


@pytest.mark.filterwarnings("ignore::surefeed.FallbackWarning")
@pytest.mark.parametrize("use", ["sample", "collate_fn", "model"])
@pytest.mark.parametrize("message", ["Cannot re-initialize CUDA in forked subprocess", "cudaErrorInitializationError"])
def test_cuda_in_the_dataset_takes_the_ladder(monkeypatch, use, message):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(cuda, "runtime", cuda_model.Model(0))
    compute = after_cuda_has_started(message)
    dataset = Calling(int if use == "collate_fn" else compute, 12)
    if use == "model":
        dataset.weights = (_ for _ in ())  # like a CUDA tensor, it can't be shipped
    loader = DataLoader(dataset, 2, num_workers=2, collate_fn=compute if use == "collate_fn" else None)
    assert torch.cat(list(loader)).tolist() == list(range(0, 24, 2))
    assert loader.stats().start_method == ("none" if use == "model" else "fresh")


@pytest.mark.filterwarnings("ignore::surefeed.FallbackWarning")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_a_default_device_is_obeyed(options):
    loader = DataLoader(Calling(lambda i: (torch.ones(2), i, np.ones(2)), 600), 200, **options)
    with torch.device("meta"):
        assert {part.device.type for batch in loader for part in batch} == {"meta"}


def test_planned_rows_draw_a_new_seed_after_close_as_new_workers_do(gpu):
    rows = torch.utils.data.TensorDataset(torch.arange(600))

    def second_epoch(**options):
        torch.manual_seed(0)
        with DataLoader(rows, 50, shuffle=True, num_workers=2, persistent_workers=True, **options) as loader:
            list(loader)
            loader.close()
            return list(loader), torch.rand(())

    assert_same(second_epoch(pin_memory=True), second_epoch())


def test_a_slice_of_planned_numpy_rows_is_tracked_by_the_allocator(gpu):
    class Rows:
        rows = np.arange(6000, dtype="f4").reshape(600, 10)

        def __len__(self):
            return 600

        def __getitem__(self, index):
            return self.rows[index]

    loader = DataLoader(Rows(), 50, pin_memory=True)
    reads = [gpu.read_later(gpu.send(batch[1:], 0)) for batch in loader]
    assert [int(read()[0, 0]) for read in reads] == list(range(10, 6000, 500)) and "a plan" in loader.stats().plan


def test_the_model_notices_pinned_memory_under_another_storage():
    model = cuda_model.Model(0)
    model.send(torch.from_numpy(model.empty_pinned((4,), torch.float32).numpy())[1:], 0)
    assert model.faults


def test_a_mapping_that_makes_its_values_on_demand(gpu):
    class Columns(collections.abc.Mapping):
        def __init__(self, table):
            self.table = table if isinstance(table, torch.Tensor) else dict(table)

        def __getitem__(self, key):
            return self.table[key]

        def __iter__(self):
            return iter(range(6))

        def __len__(self):
            return 6

    (batch,) = DataLoader(range(1), collate_fn=lambda _: Columns(torch.arange(6)), device="cuda:0")
    assert [int(gpu.read_later(batch[key])()) for key in range(6)] == list(range(6))


def test_a_batch_encoding_is_pinned_and_copied_ahead(gpu):
    encoding = pytest.importorskip("transformers").BatchEncoding
    options = {"collate_fn": lambda rows: encoding({"ids": torch.tensor(rows)})}
    (pinned,), (moved,) = (
        DataLoader(range(4), 4, pin_memory=True, **options),
        DataLoader(range(4), 4, device="cuda:0", **options),
    )
    assert type(pinned) is type(moved) is encoding and gpu.is_pinned(pinned["ids"])
    assert gpu.read_later(moved["ids"])().tolist() == [0, 1, 2, 3]


def test_pin_memory_is_looked_for_on_the_object(gpu):
    batch = types.SimpleNamespace(pin_memory=lambda: "pinned")
    assert list(DataLoader(range(1), collate_fn=lambda _: batch, pin_memory=True)) == ["pinned"]


def test_the_pinning_thread_takes_one_core(gpu):
    torch.set_num_threads(2)
    try:
        assert all(map(gpu.is_pinned, loader_of(large, pin_memory=True))) and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_a_default_tensor_type_on_the_gpu_leaves_batches_to_torchs_own_calls(monkeypatch):
    """`set_default_tensor_type` with a CUDA type shows only in this answer."""
    monkeypatch.setattr(torch._C, "_get_default_device", lambda: "cuda")
    loader = DataLoader(torch.utils.data.TensorDataset(torch.arange(600)), 50)
    assert len(list(loader)) == 12 and not loader.stats().plan.startswith("a plan")
