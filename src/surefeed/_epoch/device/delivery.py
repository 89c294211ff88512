"""The last step of a batch: pinning it, or copying it to a device."""

import collections
import copy
import dataclasses
import os
import threading
import types
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from surefeed._base import torch_internals
from surefeed._config import LoaderConfig
from surefeed._epoch.device.pinning import pin_slabs


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """The batch with `change` applied to each tensor, and to each object that has its own `to`."""
    kind = type(batch)
    if kind is list or kind is tuple:
        return kind([map_leaves(part, change) for part in batch])
    if kind is dict:
        return {name: map_leaves(part, change) for name, part in batch.items()}
    if isinstance(batch, (torch.Tensor, torch.nn.utils.rnn.PackedSequence)):
        return change(batch)
    if isinstance(batch, Mapping):
        parts = {name: map_leaves(part, change) for name, part in batch.items()}
        if not isinstance(batch, MutableMapping):
            return parts
        clone: Any = copy.copy(batch)
        for name, part in parts.items():
            clone[name] = part
        return clone
    if callable(getattr(kind, "to", None)):
        return change(batch)
    if isinstance(batch, (tuple, list, collections.deque)):
        return getattr(kind, "_make", kind)([map_leaves(part, change) for part in batch])
    if dataclasses.is_dataclass(kind) or kind is types.SimpleNamespace:
        clone = copy.copy(batch)
        for name in vars(batch) if hasattr(batch, "__dict__") else [f.name for f in dataclasses.fields(batch)]:
            object.__setattr__(clone, name, map_leaves(getattr(batch, name), change))
        return clone
    return batch


class Delivery:
    """`start` may run a batch ahead of `finish`, if `runs_ahead`. `buffers` are the batch's slabs."""

    runs_ahead = False

    def __init__(self, change: Callable[[Any], Any]) -> None:
        self._change = change

    def start(self, batch: Any, buffers: Any) -> Any:
        return batch

    def finish(self, started: Any) -> Any:
        return self._change(started)

    def close(self) -> None:
        pass


class _Pinning(Delivery):
    def __init__(self, device: int | None) -> None:
        super().__init__(torch_internals.pin_memory)
        self._device = device

    def start(self, batch: Any, buffers: Any) -> Any:
        if self._device is not None:
            pin_slabs(buffers, self._device, watch_copies=True)  # so torch finds large tensors pinned already
        return batch

    def finish(self, started: Any) -> Any:
        if self._device is None:
            return self._change(started)
        with torch.cuda.device(self._device):
            return self._change(started)


class _CudaCopy(Delivery):
    runs_ahead = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._sources: collections.deque[tuple[Any, Any]] = collections.deque()

    def start(self, batch: Any, buffers: Any) -> Any:
        while self._sources and (self._sources[0][0].query() or len(self._sources) > 2):
            self._sources.popleft()[0].synchronize()
        pin_slabs(buffers, self._device.index, watch_copies=False)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            copied = map_leaves(batch, self._copy)
            event = self._stream.record_event()
        self._sources.append((event, batch))  # its slabs stay leased until the copy has ended
        return copied, event

    def _copy(self, leaf: Any) -> Any:
        if type(leaf) is not torch.Tensor or leaf.layout != torch.strided or leaf.requires_grad or not leaf.is_cpu:
            return leaf
        return (leaf if leaf.is_pinned() else leaf.pin_memory()).to(self._device, non_blocking=True)

    def finish(self, started: Any) -> Any:
        copied, event = started
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(event)

        def hand_over(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and leaf.device == self._device and leaf.layout == torch.strided:
                leaf.record_stream(consumer)  # its memory is not reused while the consumer's stream needs it
                return leaf
            return leaf.to(self._device)  # its parts can't be marked, so it is copied on the consumer's stream

        with torch.cuda.device(self._device):
            return map_leaves(copied, hand_over)

    def close(self) -> None:
        while self._sources:
            self._sources.popleft()[0].synchronize()


def delivery_for(config: LoaderConfig, home: int | None) -> Delivery | None:
    """`home` is the CUDA device that was current when the loader was built, if one had been chosen."""
    device = config.options.device
    if device is not None and device.type == "cuda":
        return _CudaCopy(device if device.index is not None else torch.device("cuda", _own_gpu(home)))
    if device is not None and device.type != "cpu":
        return Delivery(lambda batch: map_leaves(batch, lambda leaf: leaf.to(device)))
    if not config.pin_memory:
        return None
    if config.pin_memory_device:
        warnings.warn(
            f"pin_memory_device is deprecated: the current accelerator is used, not {config.pin_memory_device!r}.",
            stacklevel=2,
        )
    kind = torch_internals.accelerator()
    if kind is None or kind == "mps":
        reason = "not supported on MPS now" if kind else "no accelerator is found"
        warnings.warn(f"'pin_memory' argument is set as true but {reason}, so batches are not pinned.", stacklevel=2)
        return None
    return _Pinning(_own_gpu(home) if kind == "cuda" else None)


def chosen_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def _own_gpu(home: int | None) -> int:
    """The current device is per thread, and a thread that never chose one would give GPU 0."""
    if threading.current_thread() is threading.main_thread():
        return torch.cuda.current_device()
    local_rank = os.environ.get("LOCAL_RANK", "")
    if home is None and local_rank.isdigit() and int(local_rank) < torch.cuda.device_count():
        home = int(local_rank)
    return torch.cuda.current_device() or home or 0
