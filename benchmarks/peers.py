"""Each loader, as a generator of collated batches that stops its workers when closed."""

import contextlib
import multiprocessing
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import default_collate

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


def spdl(dataset: Any) -> Iterator[Any]:
    from spdl.dataloader import get_pytorch_dataloader

    multiprocessing.set_forkserver_preload(["torch"])  # under "fork", its workers now and then hang
    options = {"num_workers": WORKERS, "multiprocessing_context": "forkserver", "in_order": True}
    yield from get_pytorch_dataloader(dataset, dataset.batch_size, **options)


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


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """For loaders that run samples in this process: torch's own threads would fight theirs."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
