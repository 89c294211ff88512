"""Dask's and Zarr's threads are running before workers start, and samples are sparse."""

import dask.array
import numpy as np
import torch
import zarr
from torch.utils.data import DataLoader

zarr.create_array("store", data=np.eye(8), chunks=(2, 8))
lazy = dask.array.from_zarr("store") * 2


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.from_numpy(lazy[index].compute()).to_sparse()


Rows()[0]
for workers in (0, 2):
    batches = list(DataLoader(Rows(), batch_size=4, num_workers=workers))
    assert batches[0].is_sparse and torch.cat(batches).to_dense().equal(2 * torch.eye(8).double())
print("ok")
