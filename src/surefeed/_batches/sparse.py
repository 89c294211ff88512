"""Batches of sparse samples.

Compressed samples keep their layout if all have the same layout, block size and number of stored
values. Every other batch is COO.
"""

from collections.abc import Sequence

import torch

from surefeed._base import torch_internals
from surefeed._pickling.tensors import COMPRESSED_LAYOUTS, compressed_parts, sparse_from_parts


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
