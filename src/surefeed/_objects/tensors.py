"""Tensors as plain buffers, for pickle protocol 5."""

import math
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from surefeed._base import torch_internals
from surefeed._base.errors import ignoring

PickleBuffer: Any = pickle.PickleBuffer  # NumPy's types don't declare an array to be a buffer

NUMPY_CODES = {
    torch.bool: "?",
    torch.uint8: "u1",
    torch.int8: "i1",
    torch.int16: "i2",
    torch.int32: "i4",
    torch.int64: "i8",
    torch.float16: "f2",
    torch.float32: "f4",
    torch.float64: "f8",
    torch.complex64: "c8",
    torch.complex128: "c16",
}
TORCH_TYPES = {np.dtype(code): dtype for dtype, code in NUMPY_CODES.items()}
ROW_LAYOUTS = (torch.sparse_csr, torch.sparse_bsr)
COMPRESSED_LAYOUTS = (*ROW_LAYOUTS, torch.sparse_csc, torch.sparse_bsc)
SPARSE_LAYOUTS = (torch.sparse_coo, *COMPRESSED_LAYOUTS)


def from_code(buffer: Any, code: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, code, buffer))


def from_bytes(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Return a contiguous tensor over `buffer`, which it keeps alive."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if dtype in NUMPY_CODES:
        return from_code(buffer, NUMPY_CODES[dtype], shape)
    return torch.frombuffer(buffer, dtype=dtype).view(shape).detach()


class Borrowed:
    """The base of an array in another object's memory."""

    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def array_at(owner: Any, address: int, shape: Any, code: str = "u1", strides: Any = None) -> np.ndarray:
    """Return an array over the memory at this address. It keeps the memory's owner alive."""
    interface = {"data": (address, False), "shape": shape, "strides": strides, "typestr": code, "version": 3}
    return np.asarray(Borrowed(owner, interface))


def storage_bytes(storage: torch.UntypedStorage) -> np.ndarray:
    """Return a view that leaves the storage as it was: `Tensor.numpy` would forbid resizing it."""
    return array_at(storage, storage.data_ptr(), (storage.nbytes(),)) if storage.nbytes() else np.empty(0, np.uint8)


def storage_over(buffer: Any) -> torch.UntypedStorage:
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage() if len(buffer) else torch.UntypedStorage()


def compressed_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if tensor.layout in ROW_LAYOUTS:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def sparse_from_parts(layout: Any, shape: Any, parts: Any, coalesced: bool | None = None) -> torch.Tensor:
    """`layout` is a torch layout or its name."""
    layout = getattr(torch, layout) if isinstance(layout, str) else layout
    options: dict[str, Any] = {"size": shape, "check_invariants": False, "device": parts[0].device}
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
    with ignoring("Sparse .* beta state"):
        return torch.sparse_compressed_tensor(*parts, layout=layout, **options)


def reduce_sparse(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.requires_grad:
        return dress, (tensor.detach(), torch.Tensor, True, None)
    layout, shape = str(tensor.layout).removeprefix("torch."), tuple(tensor.shape)
    if tensor.layout == torch.sparse_coo:
        return sparse_from_parts, (layout, shape, torch_internals.coo_parts(tensor), tensor.is_coalesced())
    return sparse_from_parts, (layout, shape, compressed_parts(tensor))


def dress(plain: torch.Tensor, kind: type, requires_grad: bool, attributes: Any) -> torch.Tensor:
    """Give a plain tensor back its class, its flag and its attributes."""
    tensor = plain if kind is torch.Tensor else plain.as_subclass(kind)
    if requires_grad:
        tensor.requires_grad = True
    vars(tensor).update(attributes or ())
    return tensor


def _permute(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    return tensor.permute(order)


def _restride(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return tensor.as_strided(shape, strides)


def has_usual_strides(tensor: torch.Tensor) -> bool:
    """Say whether a contiguous tensor has the usual strides. A dimension of size one may have any stride."""
    shape = tensor.shape
    return 1 not in shape or all(step == math.prod(shape[axis + 1 :]) for axis, step in enumerate(tensor.stride()))


def _move(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return tensor.to(device)


def _is_wrapper(kind: Any) -> bool:
    """Say whether a subclass is more than its values and its attributes."""
    return kind is not torch.nn.Parameter and any(
        name in vars(base)
        for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)]
        for name in ("__torch_dispatch__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__")
    )


def reduce_values(tensor: torch.Tensor) -> Any:
    """Reduce a tensor to its own elements, whatever storage it is a view of."""
    kind = type(tensor)
    if kind is torch.Tensor and not tensor.__dict__ and tensor.dtype in NUMPY_CODES:
        try:
            array = tensor.numpy()
        except (TypeError, RuntimeError):
            pass
        else:
            if array.size and array.flags.c_contiguous and has_usual_strides(tensor):
                return from_code, (PickleBuffer(array), NUMPY_CODES[tensor.dtype], array.shape)
    if tensor.is_quantized:  # the reducer that torch gives multiprocessing drops the scale
        return tensor.__reduce_ex__(5)
    if tensor.is_nested or tensor.is_meta or _is_wrapper(kind):
        return NotImplemented
    if tensor.layout in SPARSE_LAYOUTS:
        return reduce_sparse(tensor)
    if tensor.layout != torch.strided:
        return NotImplemented
    if kind is not torch.Tensor or tensor.requires_grad or tensor.__dict__:
        plain = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
        return dress, (plain, kind, tensor.requires_grad, vars(tensor))
    if not tensor.is_cpu:
        return _move, (tensor.cpu(), str(tensor.device))
    tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        if tensor.permute(order).is_contiguous():  # channels-last and transposes keep their strides
            return _permute, (tensor.permute(order), [order.index(d) for d in range(tensor.dim())])
        tensor = tensor.contiguous()
    if tensor.numel() and not has_usual_strides(tensor):
        return _restride, (tensor.as_strided((tensor.numel(),), (1,)), tuple(tensor.shape), tensor.stride())
    start = int(tensor.storage_offset()) * tensor.element_size()
    data = storage_bytes(tensor.untyped_storage())[start : start + tensor.nbytes]
    return from_bytes, (PickleBuffer(data), tensor.dtype, tuple(tensor.shape))


def array_in(tensor: torch.Tensor) -> np.ndarray:
    """Do as `tensor.numpy()` does, but leave the tensor free to be resized in place."""
    if not tensor.numel():
        return tensor.numpy()
    strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
    return array_at(tensor, tensor.data_ptr(), tuple(tensor.shape), NUMPY_CODES[tensor.dtype], strides)


# Tensors of one batch that overlap in memory travel as one buffer, and so arrive as views of each other.

# Columns of a huge table interleave without sharing anything. A span that is so much larger than they is not sent.
_MOST_WASTE, _SMALL_BYTES = 16, 1 << 20


class _Span(NamedTuple):
    start: int  # an address
    stop: int
    tensor: torch.Tensor


def _span(tensor: torch.Tensor) -> _Span:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return _Span(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size(), tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested or not tensor.is_cpu:
        return False
    is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    return not is_special and tensor.numel() > 0


def overlapping(found: Iterable[torch.Tensor]) -> dict[int, Any]:
    """Return a reduction, by the tensor's id, for each of these that overlaps another."""
    by_storage: dict[int, list[torch.Tensor]] = {}
    for tensor in filter(_is_plain, found):
        by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    reductions: dict[int, Any] = {}
    for sharing in by_storage.values():
        if len(sharing) > 1:
            for group in _groups(sorted(map(_span, sharing), key=lambda span: span.start)):
                reductions |= _as_views(group)
    return reductions


def _groups(spans: list[_Span]) -> list[list[_Span]]:
    groups: list[list[_Span]] = []
    end = 0
    for span in spans:
        if span.start >= end:
            groups.append([])
        groups[-1].append(span)
        end = max(end, span.stop)
    return [group for group in groups if len(group) > 1]


def _as_views(group: list[_Span]) -> dict[int, Any]:
    storage = group[0].tensor.untyped_storage()
    widest = max(span.tensor.element_size() for span in group)
    start = (group[0].start - storage.data_ptr()) // widest * widest
    stop = max(span.stop for span in group) - storage.data_ptr()
    if stop - start > max(_SMALL_BYTES, _MOST_WASTE * sum(span.tensor.nbytes for span in group)):
        return {}
    memory = _Memory(storage_bytes(storage)[start:stop])
    reductions = {}
    for address, _, tensor in group:
        offset = (address - storage.data_ptr() - start) // tensor.element_size()
        reductions[id(tensor)] = tensor_in, (memory, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())
    return reductions


class _Memory:
    """Unpickles as a storage. One pickle holds it once, however many views name it."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __reduce__(self) -> Any:
        return storage_over, (PickleBuffer(self._data),)


def tensor_in(storage: Any, dtype: torch.dtype, offset: int, shape: Any, strides: Any, grad: bool = False) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides).requires_grad_(grad)
