"""Pin batches, or copy them to a device, ahead of the loop."""

import contextlib
import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, cast

import torch

from surefeed._base import cuda, system
from surefeed._base.errors import warn
from surefeed._base.integrations import is_instance
from surefeed._batches import collate
from surefeed._batches.spec import BatchResult
from surefeed._config import LoaderConfig
from surefeed._executors.protocol import open_batch
from surefeed._objects import samples
from surefeed._plans.floats import Deferred

# Copy a tensor into pinned memory. A large one is copied by several threads, as one is slower than the bus.

_BYTES_FOR_A_THREAD = 4 << 20
_MOST_THREADS = 8


class Pinner:
    """Copies tensors into pinned memory. Call it inside `cuda.runtime.using`.

    Its threads start with the first large tensor, and `close` joins them.
    """

    def __init__(self) -> None:
        self._threads: ThreadPoolExecutor | None = None
        self._most = max(1, min(_MOST_THREADS, int(system.core_share())))

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_quantized or not tensor.is_cpu:  # torch can pin neither
            return tensor
        is_large = collate.is_ordinary(tensor) and tensor.nbytes >= 2 * _BYTES_FOR_A_THREAD and self._most > 1
        if is_large and collate.is_plain_memory(tensor) and not cuda.runtime.is_pinned(tensor):
            out = cuda.runtime.empty_pinned(tensor.shape, tensor.dtype, tensor.stride())
            source, target = tensor.data_ptr(), out.data_ptr()
            self._spread(lambda a, b: ctypes.memmove(target + a, source + a, b - a), tensor.nbytes, tensor.nbytes)
            return out
        is_expanded = tensor.layout == torch.strided and not tensor.is_nested and 0 in tensor.stride()
        return cuda.runtime.pin(tensor.contiguous() if is_expanded else tensor)

    def looked_up(self, pictures: Deferred) -> torch.Tensor:
        """Return the pictures as floats, which are written only this once."""
        out = cuda.runtime.empty_pinned(pictures.shape, pictures.dtype, pictures.strides)
        self._spread(pictures.filler(out), len(out), out.nbytes)
        return out

    def _spread(self, work: Callable[[int, int], object], count: int, size: int) -> None:
        """Call `work(start, stop)` for ranges that cover `count` items of `size` bytes in all."""
        parts = max(1, min(self._most, count, size // _BYTES_FOR_A_THREAD))
        first, *others = itertools.pairwise(count * part // parts for part in range(parts + 1))
        if others:
            self._threads = self._threads or ThreadPoolExecutor(self._most - 1, "surefeed-delivery-copy")
        futures = [self._threads.submit(work, *each) for each in others if self._threads]
        try:
            work(*first)
        finally:  # the memory must outlive the threads that write to it
            for future in futures:
                future.result()

    def close(self, *, wait: bool) -> None:
        threads, self._threads = self._threads, None
        if threads:
            threads.shutdown(wait)


# Delivery ahead of the loop.

_DELIVERED_AHEAD = 2
_PLAIN_CONTAINERS = (
    ("transformers.tokenization_utils_base", "BatchEncoding"),
    ("transformers.feature_extraction_utils", "BatchFeature"),
)


class Step(Protocol):
    def prepare(self, batch: Any) -> Any:
        """Do the part of the work that may run on the delivery's thread, some batches ahead."""

    def finish(self, prepared: Any) -> Any:
        """Do the rest on the loop's thread, when the batch is handed out."""


def _pins_itself(thing: Any) -> bool:
    return callable(getattr(thing, "pin_memory", None))  # torch asks the object, and not its class


def _moves_itself(thing: Any) -> bool:
    """Say whether an object must be moved by its own `to` method.

    The `to` of Transformers' containers only moves each tensor, which is better done ahead.
    """
    is_plain = any(is_instance(thing, module, name) for module, name in _PLAIN_CONTAINERS)
    return callable(getattr(type(thing), "to", None)) and not is_plain


def _map_movable(batch: Any, is_movable: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """Return the batch with `change` applied to each tensor, and to each object that has a method of its own for it."""

    def visit(_: samples.Path, leaf: Any) -> Any:
        changed = change(leaf) if type(leaf) is Deferred or is_movable(leaf) else None
        return leaf if changed is None else changed  # a method that works in place may return nothing

    return samples.map_leaves(batch, visit, is_movable)


class _Pin:
    def __init__(self, device: int | None, pinner: Pinner) -> None:
        self._device, self._pinner = device, pinner

    def prepare(self, batch: Any) -> Any:
        def pin(leaf: Any) -> Any:
            if type(leaf) is Deferred:
                return self._pinner.looked_up(leaf)
            if not isinstance(leaf, torch.Tensor):
                return leaf.pin_memory()
            return self._pinner.pinned(leaf)

        with contextlib.nullcontext() if self._device is None else cuda.runtime.using(self._device):
            return _map_movable(batch, _pins_itself, pin)

    def finish(self, prepared: Any) -> Any:
        return prepared


class _Copy:
    """Ordinary tensors go ahead on the side stream. Anything else moves itself, on the loop's own stream."""

    def __init__(self, device: int, pinner: Pinner) -> None:
        self._device, self._pinner = device, pinner

    def _send(self, tensor: torch.Tensor) -> torch.Tensor:
        return cuda.runtime.copy(self._pinner.pinned(tensor), self._device)

    def prepare(self, batch: Any) -> Any:
        copies: dict[int, torch.Tensor] = {}
        leaves = []  # a mapping may make its values on demand, and the id of one that is freed is used again

        def copy(leaf: Any) -> Any:
            leaves.append(leaf)
            if type(leaf) is Deferred:
                pixels, table = self._send(leaf.pixels), self._send(leaf.table.values)
                copies[id(leaf)] = cuda.runtime.look_up(pixels, table, leaf.strides, self._device)
            elif not collate.is_ordinary(leaf):
                return leaf
            elif id(leaf) not in copies:
                copies[id(leaf)] = self._send(leaf)
            return copies[id(leaf)]

        with cuda.runtime.using(self._device):
            return _map_movable(batch, _moves_itself, copy), [*copies.values()], cuda.runtime.record(self._device)

    def finish(self, prepared: Any) -> Any:
        batch, copies, event = prepared
        there = set(map(id, copies))
        with cuda.runtime.using(self._device):
            cuda.runtime.hand_over(copies, event, self._device)
            return _map_movable(
                batch, _moves_itself, lambda leaf: leaf if id(leaf) in there else cuda.runtime.move(leaf, self._device)
            )


class _OnLoop:
    """A step that does all its work on the loop's thread, for devices other than CUDA's."""

    def __init__(self, change: Callable[[Any], Any]) -> None:
        self.finish = change

    def prepare(self, batch: Any) -> Any:
        return batch


class Delivery:
    """Prepares batches ahead of the loop. Its thread starts with the first such batch, and `close` joins it."""

    def __init__(self, step: Step, pinner: Pinner | None = None, gpu: int | None = None) -> None:
        """`gpu` is the CUDA device for which batches are pinned. Pictures may then come as bytes and a table."""
        self._step, self._pinner, self.gpu = step, pinner, gpu
        self._thread: ThreadPoolExecutor | None = None
        # A result that is never handed out takes its batch with it.
        self._begun: weakref.WeakKeyDictionary[BatchResult, Future[Any]] = weakref.WeakKeyDictionary()

    def _begin(self, result: BatchResult) -> None:
        if result not in self._begun:
            # As torch's pinning thread, it takes one core. That setting is the thread's own.
            self._thread = self._thread or ThreadPoolExecutor(1, "surefeed-delivery", torch.set_num_threads, (1,))
            self._begun[result] = self._thread.submit(self._prepare, result)

    def _prepare(self, result: BatchResult) -> Any:
        return self._step.prepare(open_batch(result))

    def deliver(self, result: BatchResult, upcoming: Iterable[BatchResult | None]) -> Any:
        """Return this result's batch, and begin on the first of those that follow it."""
        self._begin(result)
        for later in itertools.islice(upcoming, _DELIVERED_AHEAD):
            if later and later.count and later.error is None:
                self._begin(later)
        return self._step.finish(self._begun.pop(result).result())

    def deliver_now(self, result: BatchResult) -> Any:
        """Return this result's batch, prepared on the loop's own thread."""
        return self._step.finish(self._prepare(result))

    def close(self) -> None:
        thread, self._thread = self._thread, None
        # The collector may drop an iterator on one of these very threads.
        may_wait = not threading.current_thread().name.startswith("surefeed-delivery")
        if thread:
            thread.shutdown(may_wait, cancel_futures=True)
        if self._pinner:
            self._pinner.close(wait=may_wait)


def delivery_for(config: LoaderConfig, home: int | None) -> Delivery | None:
    """`home` is the CUDA device that was current when the loader was built, if one had been chosen."""
    device = config.options.device
    if device is not None and device.type == "cuda":
        gpu, pinner = device.index if device.index is not None else _own_gpu(home), Pinner()
        return Delivery(_Copy(gpu, pinner), pinner, gpu)
    if device is not None and device.type != "cpu":
        return Delivery(
            cast(Step, _OnLoop(lambda batch: _map_movable(batch, _moves_itself, lambda leaf: leaf.to(device))))
        )
    if not config.pin_memory:
        return None
    if config.pin_memory_device:
        text = f"pin_memory_device is deprecated: the current accelerator is used, not {config.pin_memory_device!r}."
        warn(text, UserWarning)
    kind = cuda.runtime.accelerator()
    if kind is None or kind == "mps":
        reason = "not supported on MPS now" if kind else "no accelerator is found"
        warn(f"'pin_memory' argument is set as true but {reason}, so batches are not pinned.", UserWarning)
        return None
    pinner = Pinner()
    if kind != "cuda":
        return Delivery(cast(Step, _OnLoop(_Pin(None, pinner).prepare)), pinner)
    gpu = _own_gpu(home)
    return Delivery(_Pin(gpu, pinner), pinner, gpu)


def _own_gpu(home: int | None) -> int:
    """Return the GPU that this loader's batches are for.

    The current device is per thread, and a thread that never chose one would give GPU 0.
    """
    current = cuda.runtime.chosen_device()
    if threading.current_thread() is threading.main_thread():
        return current or 0
    local_rank = os.environ.get("LOCAL_RANK", "")
    if home is None and local_rank.isdigit() and int(local_rank) < cuda.runtime.device_count():
        home = int(local_rank)
    return current or home or 0
