"""Default collation: torch's results, sooner, and for sparse samples too."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from surefeed._base import integrations, processes, torch_internals
from surefeed._objects import tensors
from surefeed._objects.samples import form_difference
from surefeed._objects.tensors import COMPRESSED_LAYOUTS, compressed_parts, sparse_from_parts

# Batches of sparse samples.
#
# Compressed samples keep their layout if all have the same layout, block size and number of stored values. Every
# other batch is COO.


def stack_sparse(samples: Sequence[torch.Tensor]) -> torch.Tensor:
    first = samples[0]
    if any(sample.shape != first.shape for sample in samples):
        raise RuntimeError("stack expects each tensor to be equal size")
    if any(sample.requires_grad for sample in samples):
        return stack_sparse([sample.detach() for sample in samples]).requires_grad_()
    shape = (len(samples), *first.shape)
    if first.layout in COMPRESSED_LAYOUTS and all(sample.layout == first.layout for sample in samples):
        compressed, plain, values = zip(*map(compressed_parts, samples))
        if len({part.shape for part in values}) == 1:
            return sparse_from_parts(first.layout, shape, [torch.stack(p) for p in (compressed, plain, values)])
    coos = [_as_coo(sample) for sample in samples]
    if len({coo.sparse_dim() for coo in coos}) > 1:
        coos = [coo.to_dense().to_sparse() for coo in coos]
    indices, values = zip(*map(torch_internals.coo_parts, coos))
    owners = torch.repeat_interleave(torch.tensor([len(part) for part in values], device=first.device))
    parts = torch.cat([owners[None], torch.cat(indices, dim=1)]), torch.cat(values)
    return sparse_from_parts(torch.sparse_coo, shape, parts, all(coo.is_coalesced() for coo in coos))


def _as_coo(sample: torch.Tensor) -> torch.Tensor:
    if sample.layout == torch.sparse_coo:
        return sample
    if sample.layout == torch.strided:
        return sample.to_sparse()
    if sample.dim() - sample.dense_dim() == 2:
        return sample.to_sparse(layout=torch.sparse_coo)
    return sample.to_dense().to_sparse(sample.dim() - sample.dense_dim())  # torch can't convert batched ones


# Batches of all other samples.

LARGE_BYTES = 32 * 1024
_WORTH_A_LOOK_BYTES = 8 * 1024  # to check a smaller sample takes longer than to copy it once more


_NUMPY_SCALARS = frozenset((np.int64, np.int32, np.uint8, np.float32, np.float64, np.bool_))
_STOCK_ROWS = 7  # in torch's collate table


class Collated(Sequence[Any]):
    """Samples that already stand in a batch, which default collation hands on as it is."""

    def __init__(self, batch: Any, count: int) -> None:
        self.batch, self._count = batch, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, place: Any) -> Any:
        places = range(self._count)[place]
        return _row(self.batch, places) if isinstance(places, int) else [self[p] for p in places]


def _row(batch: Any, place: int) -> Any:
    if isinstance(batch, Mapping):
        return {name: _row(part, place) for name, part in batch.items()}
    if isinstance(batch, tuple) or (isinstance(batch, list) and batch and not isinstance(batch[0], str)):
        parts = [_row(part, place) for part in batch]
        return getattr(type(batch), "_make", type(batch))(parts)
    return batch[place]


class Placed:
    """Stands in a sample for a tensor that was already copied to its row of the batch."""

    __slots__ = ("batch", "place")

    def __init__(self, batch: torch.Tensor, place: int) -> None:
        self.batch, self.place = batch, place

    @property
    def shape(self) -> torch.Size:
        return self.batch.shape[1:]

    def __reduce__(self) -> Any:
        return _as_tensor, (self.batch[self.place],)


def empty_batch(count: int, like: torch.Tensor | np.ndarray) -> torch.Tensor:
    shape = (count, *like.shape)
    dtype = tensors.TORCH_TYPES[like.dtype] if isinstance(like, np.ndarray) else like.dtype
    allocate = processes.batch_allocator()
    memory = allocate(count * like.nbytes) if allocate else None
    if memory is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return tensors.from_bytes(memory, dtype, shape)


def is_ordinary(tensor: Any) -> bool:
    """Say whether this is a dense CPU tensor, so that stacking it is no more than copying its values."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and tensor.is_cpu
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
    )


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Say whether an ordinary tensor's bytes are its values, in order."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()) and tensor.data_ptr() != 0


def _as_from_torchs_worker(batch: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast a batch to its first sample's dtype, as torch's workers do, unless that fails or wraps a number."""
    if batch.dtype == dtype or not torch.can_cast(batch.dtype, dtype):
        return batch
    narrow = batch.to(dtype)
    return (
        narrow if dtype.is_floating_point or dtype.is_complex or torch.equal(narrow.to(batch.dtype), batch) else batch
    )


def stack_tensors(samples: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
    first = samples[0]
    if first.is_nested:
        return torch_internals.stock_collate_of("tensor")(samples)  # for torch's own refusal
    if first.layout is not torch.strided:
        return stack_sparse(samples) if first.layout in tensors.SPARSE_LAYOUTS else torch.stack(list(samples))
    try:
        if processes.current_worker() is None:
            return torch.stack(samples)  # type: ignore[arg-type]
        is_large = first.nbytes >= _WORTH_A_LOOK_BYTES and first.nbytes * len(samples) >= LARGE_BYTES
        if is_large and all(
            is_ordinary(sample) and sample.dtype == first.dtype and sample.shape == first.shape for sample in samples
        ):
            return torch.stack(samples, out=empty_batch(len(samples), first))  # type: ignore[arg-type]
        batch = torch.stack(samples).contiguous()  # type: ignore[arg-type]
        batch = batch if tensors.has_usual_strides(batch) else batch.clone(memory_format=torch.contiguous_format)
        return _as_from_torchs_worker(batch, first.dtype)
    except (RuntimeError, TypeError):
        if any(type(sample) is Placed for sample in samples):
            return _join_placed(samples)
        if any(getattr(sample, "layout", None) in tensors.SPARSE_LAYOUTS for sample in samples):
            return stack_sparse(samples)
        if isinstance(samples, (list, tuple)):
            raise
        return stack_tensors(list(samples))


def _resizable(array: np.ndarray) -> torch.Tensor:
    """Return a tensor that can grow in place, which one in NumPy's memory can't. A worker's is copied later."""
    return torch.from_numpy(array) if processes.current_worker() else torch.from_numpy(array).clone()


def _stack_arrays(samples: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
    first = samples[0]
    dtype, shape = first.dtype, first.shape
    if dtype.kind in "SUO":
        return torch_internals.stock_collate_of("numpy_array")(samples)  # for torch's own refusal
    is_small = 0 < first.nbytes * len(samples) < LARGE_BYTES
    is_for_slab = (
        processes.current_worker()
        and first.ndim
        and first.size
        and dtype in tensors.TORCH_TYPES
        and first.nbytes < LARGE_BYTES
    )
    if (is_small or is_for_slab) and all(
        type(sample) is np.ndarray and sample.dtype is dtype and sample.shape == shape for sample in samples
    ):
        if is_small:
            return _resizable(np.array(samples, dtype, order="C"))
        batch = empty_batch(len(samples), first)
        np.concatenate(samples, out=batch.numpy().reshape(-1, *shape[1:]))
        return batch
    return stack_tensors([_as_tensor(sample) for sample in samples])


def _as_tensor(sample: Any) -> Any:
    if type(sample) is Placed:
        return sample.batch[sample.place]
    if isinstance(sample, np.ndarray) and (not sample.flags.writeable or min(sample.strides, default=0) < 0):
        sample = np.array(sample)  # torch warns of the first kind and refuses the second
    return torch.as_tensor(sample)


def _join_placed(samples: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
    batch = getattr(samples[0], "batch", None)
    if all(type(s) is Placed and s.batch is batch and s.place == i for i, s in enumerate(samples)):
        return batch if len(batch) == len(samples) else batch[: len(samples)]  # type: ignore[arg-type,index,return-value]
    return stack_tensors([_as_tensor(sample) for sample in samples])


@functools.cache
def _stock_entries() -> dict[type, tuple[object, ...]]:
    """Return what torch's table may hold for each type that has a short cut here."""
    stock = torch_internals.stock_collate_of
    return {
        torch.Tensor: (stock("tensor"), stack_tensors),
        np.ndarray: (stock("numpy_array"),),
        int: (stock("int"),),
        float: (stock("float"),),
        **dict.fromkeys((dict, tuple, list), (None,)),
    }


_seen_table: dict[Any, Any] = {}
_seen_as_stock = False


def replace_torchs_stacking() -> None:
    """Let torch's own `default_collate` stack sparse tensors, and in a worker those that require grad."""
    if torch_internals.collate_table().get(torch.Tensor) is torch_internals.stock_collate_of("tensor"):
        torch_internals.collate_table()[torch.Tensor] = stack_tensors


def table_is_stock() -> bool:
    """Say whether the user has left torch's collate table alone for the types that have short cuts here."""
    global _seen_table, _seen_as_stock
    if _seen_table != torch_internals.collate_table():
        table = dict(torch_internals.collate_table())
        _seen_as_stock = all(table.get(kind) in stock for kind, stock in _stock_entries().items()) and not any(
            issubclass(container, kinds) for container in (dict, tuple, list) for kinds in table
        )
        _seen_table = table
    return _seen_as_stock and not torch_internals.has_modes()  # under a default device, torch's own calls must run


def _collate_by_table(samples: Sequence[Any]) -> Any:
    stock = torch_internals.stock_collate_of
    faster: dict[Any, Any] = {stock("tensor"): stack_tensors}
    if not torch_internals.has_modes():
        faster[stock("numpy_array")] = _stack_arrays
    table: dict[Any, Any] = {kind: faster.get(fn, fn) for kind, fn in torch_internals.collate_table().items()}
    table[Placed] = _join_placed
    for library in integrations.loaded():
        for kinds, function in library.collate_functions().items():
            table.setdefault(kinds, function)
    return torch_internals.collate_with(samples, collate_fn_map=table)


def _has_stock_scalars() -> bool:
    table = torch_internals.collate_table()
    return len(table) <= _STOCK_ROWS and torch_internals.stock_collate_of("numpy_scalar") in table.values()


def _collate(samples: Sequence[Any]) -> Any:
    first = samples[0]
    kind = type(first)
    if kind is torch.Tensor:
        return stack_tensors(samples)
    if kind is tuple or kind is list:
        try:
            columns = list(zip(*samples, strict=True))
        except ValueError:
            raise RuntimeError("each element in list of batch should be of equal size") from None
        return [_collate(column) for column in columns]
    if kind is dict:
        return {name: _collate([sample[name] for sample in samples]) for name in first}
    if kind is np.ndarray:
        return _stack_arrays(samples)
    if (kind is int or kind is float) and len(set(map(type, samples))) == 1:
        try:
            return _resizable(np.fromiter(samples, np.int64 if kind is int else np.float64, len(samples)))
        except OverflowError:
            pass
    if kind in _NUMPY_SCALARS and len(set(map(type, samples))) == 1 and _has_stock_scalars():
        return _resizable(np.fromiter(samples, kind, len(samples)))
    if kind is str and torch_internals.collate_table().get(str) is torch_internals.stock_collate_of("str"):
        return samples
    return _join_placed(samples) if kind is Placed else _collate_by_table(samples)


def collate_samples(samples: Sequence[Any], indices: Sequence[Any] | None = None) -> Any:
    """`default_collate`, naming samples by their `indices` if they don't stack."""
    if type(samples) is Collated:
        return samples.batch
    try:
        return _collate(samples) if table_is_stock() else _collate_by_table(samples)
    except (RuntimeError, KeyError) as error:
        names = indices if indices is not None and len(indices) == len(samples) else range(len(samples))
        for place in range(1, len(samples)):
            if found := form_difference(samples[0], samples[place]):
                field, one, other = found
                raise type(error)(
                    f"Samples don't stack: {field} has {one} at index {names[0]} but {other} at index "
                    f"{names[place]}. Pad or resize them in the dataset, or pass a collate_fn that "
                    f"does. ({error})"
                ) from None
        raise


def default_collate(batch: Sequence[Any]) -> Any:
    """Collate samples as `torch.utils.data.default_collate` does, and sparse ones as well.

    Sparse tensors and SciPy sparse matrices give a sparse tensor whose dense form is the stack of
    the samples. It is CSR, CSC, BSR or BSC if every sample has that layout and the same number of
    stored values, and COO otherwise.
    """
    return collate_samples(batch)


def is_default(collate_fn: Any) -> bool:
    """Say whether this is surefeed's default collation, or torch's."""
    return collate_fn in (default_collate, torch_internals.stock_collate())
