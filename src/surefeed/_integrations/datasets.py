"""Hugging Face's streams: their state, and their epoch on other machines."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from surefeed._base import torch_internals
from surefeed._base.integrations import Handle, Integration
from surefeed._integrations import datasets_tables
from surefeed._shipping.packer import Packer


class Support(Integration):
    def handles(self) -> Iterable[Handle]:
        return [("datasets.iterable_dataset", "IterableDataset", _sync_epoch)]

    def symbol_for(self, trace: Any, thing: Any) -> Any:
        is_table = type(thing) is getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", None)
        return datasets_tables.Table(trace, thing) if is_table else None

    def streams_in(self, dataset: Any) -> bool:
        return any(True for _ in _streams(dataset))

    def follow_epoch(self, dataset: Any, epoch: int) -> None:
        """`set_epoch` writes to a tensor, whose count of writes shows whether the program has called it."""
        for stream in _streams(dataset):
            is_tensor = isinstance(stream._epoch, torch.Tensor)
            if not is_tensor or not _has_buffer(stream._ex_iterable):
                continue
            writes = torch_internals.writes_to(stream._epoch) or 0
            if (writes, stream.epoch) == vars(stream).get("_followed", (0, 0)):
                with torch.inference_mode(stream._epoch.is_inference()):
                    stream.set_epoch(epoch)
                stream._followed = torch_internals.writes_to(stream._epoch) or 0, epoch

    def state_loses_rows(self, dataset: Any) -> bool:
        """Its state leaves out the rows that wait in a shuffle buffer."""
        return any(_has_buffer(getattr(stream, "_ex_iterable", None)) for stream in _streams(dataset))

    def forget_loaded_state(self, dataset: Any) -> None:
        """It would start every later pass from the state that it was once given."""
        for stream in _streams(dataset):
            stream._starting_state_dict = None


def _streams(dataset: Any, depth: int = 3) -> Iterator[Any]:
    """The Hugging Face streams that a dataset is or wraps."""
    library = sys.modules.get("datasets.iterable_dataset")
    if library is None:
        return
    if isinstance(dataset, library.IterableDataset):
        yield dataset
    elif depth:
        parts = dataset if isinstance(dataset, (list, tuple)) else getattr(dataset, "__dict__", {}).values()
        for part in list(itertools.islice(parts, 100)):
            yield from _streams(part, depth - 1)


def _has_buffer(step: Any) -> bool:
    if isinstance(step, (list, tuple)):
        return any(map(_has_buffer, step))
    inner = (getattr(step, name, None) for name in ("ex_iterable", "ex_iterables"))
    return "BufferShuffled" in type(step).__name__ or any(_has_buffer(s) for s in inner if s is not None)


def _sync_epoch(stream: Any, packer: Packer) -> Any:
    if packer.sent.remote and isinstance(stream._epoch, torch.Tensor):
        packer.buffers.sync_each_epoch(stream._epoch)
    return NotImplemented
