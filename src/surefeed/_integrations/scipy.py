"""SciPy: sparse matrices, as samples and as arrays."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from surefeed._base.integrations import Integration
from surefeed._batches.sparse import stack_sparse
from surefeed._data.arrays.readers import Reader, as_tensor
from surefeed._pickling.tensors import sparse_from_parts


class Support(Integration):
    def collate_functions(self) -> dict[Any, Callable[..., Any]]:
        sparse = sys.modules.get("scipy.sparse")
        return {(sparse.spmatrix, getattr(sparse, "sparray", sparse.spmatrix)): _stack_scipy} if sparse else {}

    def array_reader(self, source: Any, name: str) -> Reader | None:
        sparse = sys.modules.get("scipy.sparse")
        return ScipyReader(name, source) if sparse and sparse.issparse(source) else None


def from_scipy(matrix: Any) -> torch.Tensor:
    """CSR and CSC matrices keep their layout; other formats become COO."""
    if matrix.format in ("csr", "csc") and matrix.ndim == 2:
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        stored = matrix.indptr[-1]
        layout = f"sparse_{matrix.format}"
        parts = [matrix.indptr.astype(np.int64), matrix.indices[:stored].astype(np.int64)]
        parts.append(matrix.data[:stored].copy())
    else:
        matrix, layout = matrix.tocoo(), "sparse_coo"
        coordinates = matrix.coords if hasattr(matrix, "coords") else (matrix.row, matrix.col)
        parts = [np.array(coordinates, np.int64), matrix.data.copy()]
    return sparse_from_parts(layout, matrix.shape, [torch.from_numpy(part) for part in parts])


def _stack_scipy(samples: Sequence[Any], *, collate_fn_map: Any = None) -> torch.Tensor:
    return stack_sparse([from_scipy(s) if hasattr(s, "tocoo") else torch.as_tensor(s) for s in samples])


class ScipyReader(Reader):
    is_sparse = True

    def __init__(self, name: str, matrix: Any) -> None:
        super().__init__(name, matrix.shape, matrix.dtype)
        if matrix.ndim != 2:
            raise ValueError(f"{name} must be a sparse matrix with two axes, not {matrix.ndim}")
        self._matrix = matrix.tocsr()

    def take(self, rows: np.ndarray) -> torch.Tensor:
        if not len(rows):
            parts = (
                torch.zeros(1, dtype=torch.long),
                torch.zeros(0, dtype=torch.long),
                as_tensor(np.empty(0, self.dtype)),
            )
            return sparse_from_parts("sparse_csr", (0, *self.sample_shape), parts)
        return from_scipy(self._matrix[rows])
