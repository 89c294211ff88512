"""What the manual's examples take for granted: the imports, a dataset, a model, one rank, and some files."""

import json
import os
import signal  # noqa: F401
import time  # noqa: F401
import warnings  # noqa: F401

import numpy as np
import torch
import torch.distributed as dist
import xarray
import zarr
from PIL import Image

import surefeed  # noqa: F401

dataset = torch.utils.data.TensorDataset(torch.randn(600, 4), torch.randint(2, (600,)))
model = torch.nn.Linear(4, 2)
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=0, world_size=1)
os.mkdir("data")
Image.new("RGB", (8, 8)).save("data/cat.jpg")
for day in range(3):
    with open(f"data/{day}.jsonl", "w") as file:
        file.writelines(json.dumps({"text": f"line {number}"}) + "\n" for number in range(99))
    hours = np.datetime64("2020-01-01T00", "ns") + np.arange(24 * day, 24 * day + 24) * np.timedelta64(1, "h")
    weather = xarray.Dataset(dict.fromkeys(("t2m", "msl"), (("time", "y"), np.ones((24, 3)))), {"time": hours})
    weather.to_netcdf(f"data/day{day}.nc")
np.save("data/clips.npy", np.zeros((64, 2, 4, 4), "u1"))
np.save("data/labels.npy", np.arange(64))
zarr.create_array("data/frames.zarr", data=np.zeros((1000, 8, 8), "u1"), chunks=(50, 8, 8))
