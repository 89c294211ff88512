import numpy as np
import pytest
import scipy.sparse
import torch
from support import Calling, assert_same

import surefeed
from surefeed import DataLoader, default_collate

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32),
    *(torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]
LAYOUTS = {
    torch.sparse_coo: {},
    torch.sparse_csr: {},
    torch.sparse_csc: {},
    torch.sparse_bsr: {"blocksize": (2, 2)},
    torch.sparse_bsc: {"blocksize": (2, 2)},
}


def both_ways(samples):
    return default_collate(samples), next(iter(DataLoader(samples, len(samples), num_workers=1)))


@pytest.mark.parametrize("size", [3, 40_000])
def test_every_dtype(size):
    samples = [[(torch.arange(size) % 7 + i).to(dtype) for dtype in DTYPES] for i in range(3)]
    for batch in both_ways(samples):
        for ours, theirs in zip(batch, torch.utils.data.default_collate(samples), strict=True):
            assert ours.dtype == theirs.dtype and torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


@pytest.mark.parametrize(
    "samples",
    [
        [1, 2.5],
        [2.5, 1],
        [True, 2],
        [torch.ones(2, dtype=torch.int32), torch.full((2,), 0.5)],
        [torch.ones(20_000, dtype=torch.int32), torch.full((20_000,), 0.5)],
        [np.ones(2, "i4"), np.full(2, 0.5)],
        [np.ones(20_000, "i4"), np.full(20_000, 0.5)],
        [np.array(1), np.array(2)],
        [np.int8(1), np.int64(300)],
        [torch.full((20_000,), 1j).conj(), torch.full((20_000,), 2j)],
        [torch.ones(20_000, requires_grad=True), torch.zeros(20_000)],
        [{"a": 1, "b": 2}, {"b": 3, "a": 4, "c": 5}],
        [range(2), range(1, 3)],
        [{}, {}],
    ],
)
def test_mixed_samples_as_torch_without_workers(samples):
    for batch in both_ways(samples):
        assert_same(batch, torch.utils.data.default_collate(samples))


@pytest.mark.parametrize("even", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sparse_layouts(Loader, layout, even):
    dense = [torch.eye(4) * (i + 1) if even else torch.ones(4, 4).tril(i - 3) for i in range(4)]
    samples = [x.to_sparse(layout=layout, **LAYOUTS[layout]) for x in dense]
    for workers in (0, 1):
        (batch,) = Loader(samples, batch_size=4, num_workers=workers)
        assert batch.layout == (layout if even else torch.sparse_coo)
        assert torch.equal(batch.to_dense(), torch.stack(dense))
    assert_same(list(Loader(samples, batch_size=None, num_workers=1)), samples)


def test_hybrid_and_uncoalesced():
    samples = [torch.sparse_coo_tensor([[0, 0, i]], torch.rand(3, 2), (3, 2)) for i in range(3)]
    for batch in both_ways(samples):
        assert batch.dense_dim() == 1 and not batch.is_coalesced()
        torch.testing.assert_close(batch.to_dense(), torch.stack([sample.to_dense() for sample in samples]))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dia"])
def test_scipy(form):
    samples = [scipy.sparse.random(3, 5, 0.2 * i, form, random_state=i) for i in range(3)]
    for batch in both_ways(samples):
        assert batch.layout != torch.strided
        np.testing.assert_array_equal(batch.to_dense(), np.stack([sample.toarray() for sample in samples]))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("size", [2, 20_000])
def test_samples_that_do_not_stack_are_named(workers, size):
    dataset = Calling(lambda i: (0, {"image": torch.zeros(size + (i == 6))}))
    text = rf"sample\[1\]\['image'\] has shape \({size},\) at index 4 but shape \({size + 1},\) at index 6"
    with pytest.raises(RuntimeError, match=text):
        list(DataLoader(dataset, batch_size=4, num_workers=workers))


def test_the_users_entries_in_torchs_table_hold(monkeypatch):
    table = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(table, int, lambda batch, collate_fn_map: sum(batch))
    assert list(surefeed.DataLoader(range(4), batch_size=2, num_workers=1)) == [1, 5]


def test_torchs_collation_in_a_worker_stacks_tensors_that_require_grad():
    samples = list(torch.arange(8.0, requires_grad=True) * 2)
    loader = DataLoader(samples, 4, num_workers=1, collate_fn=lambda batch: torch.utils.data.default_collate(batch) + 1)
    assert [batch.tolist() for batch in loader] == [[1, 3, 5, 7], [9, 11, 13, 15]]
