"""Tensors of one batch that overlap in memory travel as one buffer, and so arrive as views of each other."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from surefeed._pickling import tensors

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
    memory = _Memory(tensors.storage_bytes(storage)[start:stop])
    return {
        id(tensor): (
            _view,
            (memory, tensor.dtype, at - storage.data_ptr() - start, tuple(tensor.shape), tensor.stride()),
        )
        for at, _, tensor in group
    }


class _Memory:
    """Unpickles as a storage. One pickle holds it once, however many views name it."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __reduce__(self) -> Any:
        return tensors.storage_over, (tensors.PickleBuffer(self._data),)


def _view(storage: torch.UntypedStorage, dtype: torch.dtype, start: int, shape: Any, strides: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, start // dtype.itemsize, shape, strides)
