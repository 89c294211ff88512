"""The one comparison of batches, which the checks of plans and of fresh workers use, and the doctor."""

import collections

import numpy as np
import pytest
import torch

from surefeed._objects.samples import differences, fields_of, name_of

Pair = collections.namedtuple("Pair", "x y")
SPARSE = torch.sparse_coo_tensor([[0], [10**8]], [1.0], (10**9, 10**9))


def differing(one, other, **options):
    return [name_of(path) for path in differences(fields_of(one), fields_of(other), **options)]


def test_a_batch_equals_itself_with_nan_and_with_tensors_of_any_kind():
    def batch():
        odd = [torch.ones(2, dtype=torch.bfloat16), torch.ones(1, requires_grad=True), torch.ones(1) * 1j, SPARSE * 1]
        return {"nan": [float("nan"), 1.0], "pair": Pair(np.full(2, np.nan), "a"), "odd": odd, "object": object()}

    assert differing(batch(), batch(), with_strides=True) == []


@pytest.mark.parametrize(
    ("one", "other", "where"),
    [
        (torch.zeros(2), -torch.zeros(2), "sample"),
        (torch.zeros(2), torch.zeros(2).double(), "sample"),
        (torch.zeros(2), np.zeros(2, "f4"), "sample"),
        (torch.ones(1).bfloat16(), torch.ones(1).bfloat16() * 1.01, "sample"),
        (SPARSE, SPARSE * 2, "sample"),
        ([1, 0], [True, False], "sample"),
        ([1, 2], (1, 2), "sample"),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, "sample"),
        ({"a": Pair(1, ["x", "y"])}, {"a": Pair(1, ["x", "z"])}, "sample['a'].y"),
    ],
)
def test_each_difference_is_named(one, other, where):
    assert differing(one, other) == [where]


def test_strides_and_small_errors_count_only_if_asked():
    rows = torch.rand(3, 3)
    columns = rows.T.contiguous().T
    assert differing(rows, columns) == [] and differing(rows, columns, with_strides=True) == ["sample"]
    assert differing([rows, 1000], [rows * 1.0001, 1001], tolerance=1e-3) == ["sample[1]"]
