"""Have a batch transform's arithmetic write straight into shared memory, which saves copying its result."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from surefeed._base import worker_context
from surefeed._batches import collate
from surefeed._pickling import tensors

WORTH_BYTES = 1 << 18
_ARITHMETIC: dict[Any, Any] = {
    getattr(owner, name): getattr(torch, name)
    for owner in (torch, torch.Tensor)
    for name in ("add", "sub", "mul", "div")
}
_CASTS: dict[Any, Any] = {torch.Tensor.float: torch.float32, torch.Tensor.half: torch.float16}


def _is_dense(operand: Any) -> bool:
    return collate.is_ordinary(operand) and operand.is_contiguous()


def _shared(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    allocate = worker_context.allocator()
    memory = allocate(like.numel() * dtype.itemsize) if allocate else None
    return None if memory is None else tensors.from_bytes(memory, dtype, tuple(like.shape))


class InSlabs(TorchFunctionMode):
    """Each call that it takes over gives the same values, shape, dtype and strides as it would have."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        known = function in _ARITHMETIC or function in _CASTS
        if known and not keywords and _is_dense(first := arguments[0]) and first.nbytes >= WORTH_BYTES:
            if function in _CASTS:
                wanted = len(arguments) == 1 and first.dtype != _CASTS[function]
                if wanted and (out := _shared(first, _CASTS[function])) is not None:
                    return out.copy_(first)
            elif len(arguments) == 2 and _keeps_form(*arguments) and (out := _shared(first, first.dtype)) is not None:
                return _ARITHMETIC[function](*arguments, out=out)
        return function(*arguments, **keywords or {})


def _keeps_form(first: torch.Tensor, second: Any) -> bool:
    if type(second) in (int, float):
        return first.is_floating_point()
    if not (first.is_floating_point() and _is_dense(second) and second.dtype == first.dtype):
        return False
    sizes = zip(reversed(first.shape), reversed(second.shape))
    return second.dim() <= first.dim() and all(other in (1, size) for size, other in sizes)
