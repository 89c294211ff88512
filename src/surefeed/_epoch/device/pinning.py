"""Slabs as CUDA pinned memory: each is registered once, and reused only when copies from it have ended."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch

from surefeed._transport.leases import mapping_of

_PORTABLE = 1  # cudaHostRegisterPortable


class Pin:
    """Owned by a mapping. `watch_copies` is for slabs that the user may copy from on any stream."""

    def __init__(self, address: int, size: int, device: int) -> None:
        self.watch_copies = False
        self._device, self._address, self._pid = device, 0, os.getpid()
        with torch.cuda.device(device):
            if int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)) == 0:
                self._address = address
            else:  # over the limit of locked memory: copies from it are slower, and still right
                with contextlib.suppress(RuntimeError):
                    torch.zeros(1, device=device)  # takes the error off CUDA's record

    def after_copies(self, release: Callable[[], None], mapping: Any) -> None:
        if self.watch_copies and self._address and self._pid == os.getpid():
            _waiting.put((self._device, release, mapping))
        else:
            release()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            if self._address and self._pid == os.getpid():
                with torch.cuda.device(self._device):
                    torch.cuda.cudart().cudaHostUnregister(self._address)


_waiting: "queue.SimpleQueue[Any]" = queue.SimpleQueue()
_watcher: threading.Thread | None = None


def _watch() -> None:
    """A `non_blocking` copy may be under way when the user drops the batch, on a stream that can't be known."""
    while True:
        ended = [_waiting.get()]
        while not _waiting.empty():
            ended.append(_waiting.get())
        try:
            for device in {device for device, _, _ in ended}:
                torch.cuda.synchronize(device)
        except RuntimeError:
            continue  # never released is safe: the worker makes other slabs
        while ended:
            ended.pop()[1]()


def pin_slabs(buffers: Any, device: int, *, watch_copies: bool) -> None:
    global _watcher
    for mapping in filter(None, map(mapping_of, buffers)):
        mapping.pin = mapping.pin or Pin(mapping.address, mapping.size, device)
        mapping.pin.watch_copies = watch_copies
    if watch_copies and not (_watcher and _watcher.is_alive()):
        _watcher = threading.Thread(target=_watch, name="surefeed-pins", daemon=True)
        _watcher.start()
