"""Each loader, as a generator of collated batches that stops its workers when closed."""

import contextlib
import multiprocessing
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import default_collate

from . import measure

WORKERS = 2


def ours(dataset: Any, **options: Any) -> Iterator[Any]:
    import surefeed

    with surefeed.DataLoader(dataset, dataset.batch_size, **{"num_workers": WORKERS} | options) as loader:
        yield from loader


def torch_loader(dataset: Any, **options: Any) -> Iterator[Any]:
    yield from torch.utils.data.DataLoader(dataset, dataset.batch_size, **{"num_workers": WORKERS} | options)


def torchdata(dataset: Any) -> Iterator[Any]:
    from torchdata.stateful_dataloader import StatefulDataLoader

    yield from StatefulDataLoader(dataset, dataset.batch_size, num_workers=WORKERS)


def _as_arrays(samples: Any) -> Any:
    """Grain passes NumPy arrays through shared memory."""
    return torch.utils._pytree.tree_map(torch.Tensor.numpy, default_collate(samples))


def _one_thread(*_: Any) -> None:
    torch.set_num_threads(1)


def grain(dataset: Any, processes: int = WORKERS, threads: int = 0, by_sample: bool = False) -> Iterator[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    source = grain.MapDataset.source(dataset)
    batching = {"batch_size": dataset.batch_size, "batch_fn": _as_arrays if processes else default_collate}
    if by_sample:
        stream = source.to_iter_dataset(grain.ReadOptions(threads, 2 * threads)).batch(**batching)
    else:
        stream = source.batch(**batching).to_iter_dataset(grain.ReadOptions(threads, 2 * threads))
    if processes:
        stream = stream.mp_prefetch(grain.MultiprocessingOptions(processes, 2), _one_thread)
    with contextlib.closing(iter(stream)) as batches:
        for batch in batches:
            yield torch.utils._pytree.tree_map(lambda a: torch.from_numpy(a.view()), batch) if processes else batch


def spdl_pipeline(dataset: Any, concurrency: int = WORKERS, order: str = "input") -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(range(len(dataset)))
    builder.pipe(dataset.__getitem__, concurrency=concurrency, output_order=order)
    pipeline = (
        builder.aggregate(dataset.batch_size)
        .pipe(default_collate)
        .add_sink(4)
        .build(num_threads=min(concurrency, 256) + 1)
    )
    with pipeline.auto_stop():
        yield from pipeline.get_iterator(timeout=60)


class _Batches:
    """From a batch's number to the batch."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.numbers = dataset, range(len(dataset) // dataset.batch_size)

    def __call__(self, number: int) -> Any:
        size = self.dataset.batch_size
        return default_collate([self.dataset[index] for index in range(number * size, (number + 1) * size)])


def nodes(dataset: Any, method: str) -> Iterator[Any]:
    from torchdata import nodes

    batches = _Batches(dataset)
    source = nodes.IterableWrapper(batches.numbers)
    yield from nodes.Loader(
        nodes.ParallelMapper(source, batches, WORKERS, method=method, multiprocessing_context="fork")
    )


def _spdl_builder(batches: _Batches, numbers: range, concurrency: int) -> Any:
    from spdl.pipeline import PipelineBuilder

    return (
        PipelineBuilder().add_source(numbers).pipe(batches, concurrency=concurrency, output_order="input").add_sink(4)
    )


def spdl_by_batch(dataset: Any) -> Iterator[Any]:
    batches = _Batches(dataset)
    pipeline = _spdl_builder(batches, batches.numbers, WORKERS).build(num_threads=WORKERS)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator(timeout=60)


def spdl_arena(dataset: Any) -> Iterator[Any]:
    """A pipeline in each of two processes, which write their batches to pools of shared memory."""
    from spdl.pipeline import SharedMemorySegmentPool, run_pipeline_in_subprocess

    multiprocessing.set_forkserver_preload(["torch"])
    batches = _Batches(dataset)
    size = sum(leaf.nbytes for leaf in torch.utils._pytree.tree_leaves(batches(0))) + (1 << 16)
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("forkserver", force=True)  # for the pools' locks; under "fork", SPDL may hang
    halves = [
        run_pipeline_in_subprocess(
            _spdl_builder(batches, batches.numbers[first::WORKERS], 1).get_config(),
            num_threads=1,
            mp_context="forkserver",
            arena=SharedMemorySegmentPool(size, 5),
        )
        for first in range(WORKERS)
    ]
    multiprocessing.set_start_method(before, force=True)
    for each in zip(*halves):
        yield from each


def bare_rate(dataset: Any, seconds: float) -> float:
    """Samples/s of two processes that only call the dataset, and keep freed memory as surefeed's workers do."""

    def count(results: Any) -> None:
        measure.keep_freed_memory()
        for duration in (seconds / 4, seconds):
            began, index = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < duration:
                dataset[index := index + 1]
        results.put(index / elapsed)

    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    processes = [context.Process(target=count, args=(results,)) for _ in range(WORKERS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return sum(results.get() for _ in processes)


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """For loaders that run samples in this process: torch's own threads would fight theirs."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
