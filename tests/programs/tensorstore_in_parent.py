"""A store is open before workers start. torch's forked workers crash on it."""

import numpy as np
import tensorstore
import torch
from torch.utils.data import DataLoader

spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": "store"}}
store = tensorstore.open(spec, create=True, dtype="int64", shape=(12, 2)).result()
store[:] = np.arange(24).reshape(12, 2)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return store[index].read().result()


assert torch.cat(list(DataLoader(Rows(), batch_size=4, num_workers=2))).flatten().tolist() == list(range(24))
print("ok")
