"""A model of CUDA behind `surefeed._base.cuda`'s interface, and the real thing behind the same few test calls.

In the model, a copy from pinned memory lands late, at a moment that a seeded generator picks. Until then its
target holds rubbish. Memory is recycled as torch's allocators do, and one thread may capture a graph.
"""

import collections
import contextlib
import random
import threading
import weakref

import torch

from surefeed._base import cuda

RUBBISH = -7


class Model:
    def __init__(self, seed):
        self._chance, self._lock, self._local = random.Random(seed), threading.RLock(), threading.local()
        self._queues = collections.defaultdict(collections.deque)  # work by stream
        self._pinned, self._devices, self._guarded = {}, {}, set()
        self._capturing = None
        self.faults, self.threads = [], set()
        self.pinned_by_copy = 0

    # The interface.

    def accelerator(self):
        return "cuda"

    def device_count(self):
        return 2

    def chosen_device(self):
        return getattr(self._local, "device", 0)

    @contextlib.contextmanager
    def using(self, device):
        before = vars(self._local).copy()
        self._local.device, self._local.relaxed = device, True
        try:
            yield
        finally:
            vars(self._local).clear()
            vars(self._local).update(before)

    def pin(self, tensor):
        self._call("pin")
        if self.is_pinned(tensor):
            return tensor
        if threading.current_thread() is not threading.main_thread() and torch.get_num_threads() > 1:
            self.faults.append("a thread pins with a whole team of cores")
        self.pinned_by_copy += tensor.nbytes
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
        self._note_pinned(pinned)
        return pinned

    def copy(self, pinned, device):
        self._call("copy")
        target = self._copy(pinned, device, ("side", device))
        # The side stream may reuse its memory as soon as it is dropped, unless the consumer's use is on record.
        weakref.finalize(target, self._free, target.data, id(target), device)
        return target

    def empty_pinned(self, shape, dtype, strides=()):
        self._call("pin")
        pinned = torch.empty_strided(shape, strides, dtype=dtype) if strides else torch.empty(shape, dtype=dtype)
        self._note_pinned(pinned)
        return pinned

    def look_up(self, pixels, table, strides, device):
        self._call("look up")
        target = torch.empty_strided(pixels.shape, strides, dtype=table.dtype).fill_(RUBBISH)
        self._note(self._devices, target, device)
        memories = pixels.data, table.data, target.data
        with self._lock:
            self._queues["side", device].append(lambda: cuda.look_up(*memories))
        weakref.finalize(target, self._free, target.data, id(target), device)
        return target

    def record(self, device):
        with self._lock:
            self._queues["side", device].append(event := lambda: None)
        return event

    def hand_over(self, copies, event, device):
        def wait():
            while event in self._queues["side", device]:
                self._queues["side", device].popleft()()

        with self._lock:
            self._queues["own", device].append(wait)
            self._guarded.update(map(id, copies))

    def move(self, thing, device):
        return self.send(thing, device) if isinstance(thing, torch.Tensor) else thing.to(device)

    # What a training loop does.

    def send(self, tensor, device):
        """`tensor.to(device, non_blocking=True)`."""
        if self.device_of(tensor) == device:
            return tensor
        if tensor.is_quantized or tensor.is_sparse:
            self._note(self._devices, tensor, device)
            return tensor
        return self._copy(tensor, device, ("own", device))

    def read_later(self, tensor):
        """Queue work that reads it on the consumer's stream. Returns a function that waits for the values."""
        stream, values, memory = ("own", self.device_of(tensor)), [], tensor.data
        with self._lock:
            self._queues[stream].append(lambda: values.append(memory.clone()))

        def wait():
            with self._lock:
                side = self._queues["side", stream[1]]
                while side and self._chance.random() < 0.5:
                    side.popleft()()
                while not values:
                    self._queues[stream].popleft()()
            return values[0]

        return wait

    def device_of(self, tensor):
        return self._devices.get(id(tensor))

    def is_pinned(self, tensor):
        return self._block_of(tensor) is not None

    def _block_of(self, tensor):
        if tensor.layout != torch.strided or tensor.is_quantized:
            return None
        return next((block for block in self._pinned.copy().values() if tensor.data_ptr() in block[0]), None)

    def _note_pinned(self, tensor):
        storage = tensor.untyped_storage()
        self._note(
            self._pinned, storage, (range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()), id(storage))
        )

    @contextlib.contextmanager
    def capture(self):
        self._capturing = threading.get_ident()
        yield
        self._capturing = None

    def _note(self, table, tensor, value):
        table[id(tensor)] = value
        weakref.finalize(tensor, table.pop, id(tensor), None)

    def _call(self, name):
        self.threads.add(threading.current_thread())
        if self._capturing not in (None, threading.get_ident()) and not getattr(self._local, "relaxed", False):
            self.faults.append(f"{name} during another thread's capture")
        with self._lock:
            for queue in list(self._queues.values()):
                if queue and self._chance.random() < 0.15:
                    queue.popleft()()

    def _copy(self, source, device, stream):
        target = torch.full_like(
            source, RUBBISH % 256 if source.dtype == torch.uint8 else RUBBISH, memory_format=torch.contiguous_format
        )
        self._note(self._devices, target, device)
        # Torch's allocator finds a pinned block by the storage that it gave out, or else by its exact first address.
        block = self._block_of(source)
        if block and block[1] != id(source.untyped_storage()) and source.data_ptr() != block[0].start:
            self.faults.append("a copy from pinned memory that the allocator does not track")
        source, memory = source if self.is_pinned(source) else source.clone(), target.data  # pageable memory is staged
        with self._lock:
            self._queues[stream].append(lambda: memory.copy_(source))
        return target

    def _free(self, memory, key, device):
        if key in self._guarded:
            self._guarded.remove(key)
        else:
            self._queues["side", device].append(
                lambda: memory.fill_(RUBBISH % 256 if memory.dtype == torch.uint8 else RUBBISH)
            )


class Real:
    faults = ()

    def __init__(self):
        self._ballast = [torch.rand(2048, 2048, device=index) for index in range(self.device_count())]

    def device_count(self):
        return min(2, torch.cuda.device_count())

    def send(self, tensor, device):
        self._ballast[device] @ self._ballast[device]  # so that the copy is late
        return tensor.to(torch.device("cuda", device), non_blocking=True)

    def read_later(self, tensor):
        self._ballast[tensor.device.index] @ self._ballast[tensor.device.index]
        return tensor.clone().cpu

    def device_of(self, tensor):
        return tensor.device.index

    def is_pinned(self, tensor):
        return tensor.is_pinned()

    def capture(self):
        return torch.cuda.graph(torch.cuda.CUDAGraph())
