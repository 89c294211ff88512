"""Every CUDA call that surefeed makes.

Invariants:
- No memory is ever registered with CUDA. Pinned tensors come from torch's allocator, which knows of every
  copy that is made from them, on whichever device, and reuses none before that has ended.
- Each device has one side stream for the life of the process, and nothing waits for a whole device.
- Calls are made inside `using`, where they can't disturb another thread's capture of a graph.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from surefeed._base import torch_internals

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def look_up(pixels: torch.Tensor, table: torch.Tensor, out: torch.Tensor) -> None:
    """Write the table's entry for each byte. Arithmetic would not do, as a GPU rounds a division differently."""
    for channel, entries in enumerate(table):
        plane = out[:, channel]
        plane.copy_(entries.index_select(0, pixels[:, channel].int().reshape(-1)).view(plane.shape))


class Cuda:
    """The calls of the real CUDA runtime. The tests have a model with the same methods."""

    def __init__(self) -> None:
        self._streams: dict[int, torch.cuda.Stream] = {}

    def accelerator(self) -> str | None:
        """Return the kind of device that pinned memory would serve."""
        return torch_internals.accelerator()

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def chosen_device(self) -> int | None:
        """Return this thread's device if CUDA is in use, without starting CUDA."""
        return torch.cuda.current_device() if torch.cuda.is_initialized() else None

    @functools.cached_property
    def _exchange_capture_mode(self) -> Callable[[Any], int]:
        if torch.version.hip:
            return ctypes.CDLL("libamdhip64.so").hipThreadExchangeStreamCaptureMode
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuThreadExchangeStreamCaptureMode

    @contextlib.contextmanager
    def using(self, device: int) -> Iterator[None]:
        """Choose the device, and allow this thread's calls while another thread captures a graph.

        By default, CUDA forbids every thread to allocate, or to query an event, while one captures.
        """
        torch.cuda.init()
        mode = ctypes.c_int(_RELAXED)
        self._exchange_capture_mode(ctypes.byref(mode))
        try:
            with torch.cuda.device(device):
                yield
        finally:
            self._exchange_capture_mode(ctypes.byref(mode))

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory()

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def empty_pinned(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()) -> torch.Tensor:
        if strides:
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu", pin_memory=True)
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def _stream(self, device: int) -> torch.cuda.Stream:
        return self._streams.get(device) or self._streams.setdefault(device, torch.cuda.Stream(device))

    def copy(self, pinned: torch.Tensor, device: int) -> torch.Tensor:
        """Begin a copy on the side stream."""
        with torch.cuda.stream(self._stream(device)):
            return pinned.to(torch.device("cuda", device), non_blocking=True)

    def look_up(self, pixels: torch.Tensor, table: torch.Tensor, strides: Sequence[int], device: int) -> torch.Tensor:
        """Turn bytes into a table's entries on the side stream, after the copies of the bytes and the table."""
        with torch.cuda.stream(self._stream(device)):
            out = torch.empty_strided(pixels.shape, strides, dtype=table.dtype, device=pixels.device)
            look_up(pixels, table, out)
            return out

    def record(self, device: int) -> Any:
        """Return an event that follows the copies begun so far."""
        return self._stream(device).record_event()

    def hand_over(self, copies: list[torch.Tensor], event: Any, device: int) -> None:
        """Make this thread's stream wait for the copies, and keep their memory for as long as it needs them."""
        consumer = torch.cuda.current_stream(device)
        consumer.wait_event(event)
        for tensor in copies:
            tensor.record_stream(consumer)

    def move(self, thing: Any, device: int) -> Any:
        """Move an object by its own `to` method, on this thread's stream."""
        return thing.to(torch.device("cuda", device))


runtime = Cuda()
