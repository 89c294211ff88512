"""Copy a tensor into pinned memory. A large one is copied by several threads, as one is slower than the bus."""

import ctypes
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from surefeed._base import cuda, system
from surefeed._batches import collate
from surefeed._fastpath.tables import Deferred

_BYTES_FOR_A_THREAD = 4 << 20
_MOST_THREADS = 8


class Pinner:
    """Its threads start with the first large tensor, and `close` joins them. Call it inside `cuda.runtime.using`."""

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
