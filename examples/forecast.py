"""Train a small forecaster on windows across daily NetCDF files: from eight hours of a field, the next hour.

With no argument it makes its own files, of waves that drift.
"""

import argparse
import tempfile

import numpy as np
import torch
import xarray

import surefeed

PAST = 8


def write_days(folder: str) -> str:
    random = np.random.default_rng(0)
    for day in range(48):
        hour, y, x = np.ogrid[24 * day : 24 * day + 24, :16, :16]
        field = np.sin(0.4 * x + 0.2 * y - 0.5 * hour) + random.normal(0, 0.05, (24, 16, 16))
        times = np.datetime64("2020-01-01T00", "ns") + hour.ravel() * np.timedelta64(1, "h")
        data = xarray.Dataset({"temperature": (("time", "y", "x"), field)}, {"time": times})
        packing = {"dtype": "i2", "scale_factor": 0.001, "_FillValue": -32768, "zlib": True}
        data.to_netcdf(f"{folder}/part{day}.nc", encoding={"temperature": packing})
    return f"{folder}/part*.nc"


def past_and_next(windows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return windows[:, :PAST], windows[:, PAST:]


def train(pattern: str, variable: str) -> None:
    windows = surefeed.ArrayDataset.concatenate(
        pattern, variables=variable, along="time", dtype=torch.float32, window=PAST + 1, batch_transform=past_and_next
    )
    split = len(windows) * 4 // 5
    training, held_out = windows[:split], windows[split + PAST :]  # the gap keeps their rows apart
    loader = surefeed.DataLoader(training, 32, sampler=surefeed.ChunkSampler(training), num_workers=2)
    torch.manual_seed(0)
    model = torch.nn.Conv2d(PAST, 1, 3, padding=1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        for past, following in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(past), following).backward()
            optimizer.step()
    errors = torch.zeros(2)
    with torch.no_grad():
        for past, following in surefeed.DataLoader(held_out, 64):
            errors += torch.stack(
                [(guess - following).square().mean() * len(past) for guess in (model(past), past[:, -1:])]
            )
    ours, last_hour = (errors / len(held_out)).tolist()
    print(f"held-out error {ours:.4f}, against {last_hour:.4f} for repeating the last hour")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", help="NetCDF or Zarr files, such as 'data/*.nc'")
    parser.add_argument("--variable", default="temperature", help="with the axes (time, y, x)")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train(given.pattern or write_days(scratch), given.variable)
