"""Drives a real Jupyter kernel: redefined classes, Ctrl-C, and the failures of torch's workers beside a second loader.

An argument names a folder with another release of ipykernel.
"""

import os
import sys
import tempfile
import time

from jupyter_client.manager import KernelManager

folder = tempfile.TemporaryDirectory()
manager = KernelManager(transport="ipc", ip=f"{folder.name}/kernel", connection_file=f"{folder.name}/kernel.json")
path = os.pathsep.join([*sys.argv[1:], *map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep))])
manager.start_kernel(env=os.environ | {"PYTHONPATH": path, "IPYTHONDIR": folder.name}, cwd=folder.name)
client = manager.client()
client.start_channels()
client.wait_for_ready(120)


def cell(source, interrupt_at=None):
    printed = []

    def note(message):
        content = message["content"]
        printed.append(content.get("text") or content.get("ename") or content.get("data", {}).get("text/html") or "")
        printed.append(content.get("evalue", ""))
        if interrupt_at and interrupt_at in printed[-2]:
            time.sleep(0.3)
            manager.interrupt_kernel()

    client.execute_interactive(source, output_hook=note, timeout=120)
    return "".join(printed).strip()


CLASS = """
class Numbers:
    def __len__(self): return 4
    def __getitem__(self, i): return {}
"""
LOAD = """
loader = surefeed.DataLoader(Numbers(), 4, num_workers=2)
print(*next(iter(loader)).tolist(), loader.stats().start_method)
"""
# Each leaves a loader whose batches add up to 28.
FAILURES = {
    "TensorStore": """
import tensorstore
array = tensorstore.open({"driver": "zarr", "kvstore": "file://" + os.path.abspath("stored")}, create=True,
                         delete_existing=True, dtype="int64", shape=[8]).result()
array.write(np.arange(8)).result()
loader = surefeed.DataLoader(Rows(lambda i: int(array[i].read().result())), 4, num_workers=2)
""",
    "Dask over Zarr": """
import dask.array, zarr
zarr.create_array("chunks", data=np.arange(8), chunks=(2,), overwrite=True)
lazy = dask.array.from_zarr("chunks")
assert lazy.sum().compute() == 28
loader = surefeed.DataLoader(Rows(lambda i: int(lazy[i].compute())), 4, num_workers=2)
""",
    "graphs": """
from torch_geometric.data import Batch, Data
torch.set_num_threads(2), torch.rand(900, 900) @ torch.rand(900, 900)
graphs = Rows(lambda i: Data(x=(torch.ones(900, 900) * i).mean().view(1, 1)))
loader = surefeed.DataLoader(graphs, 4, num_workers=2, collate_fn=lambda rows: Batch.from_data_list(rows).x)
""",
    "sparse": """
loader = surefeed.DataLoader(Rows(lambda i: torch.tensor([[i]]).to_sparse()), 4, num_workers=2)
""",
    "closures": """
import datasets
def stream(scale):
    return datasets.Dataset.from_dict({"n": range(8)}).to_iterable_dataset(2).map(lambda row: {"n": row["n"] * scale})
numbers = lambda rows: torch.tensor([row["n"] for row in rows])
loader = surefeed.DataLoader(stream(1), 4, num_workers=2, multiprocessing_context="spawn", collate_fn=numbers)
""",
}
BESIDE = """
import os, warnings, numpy as np, torch
warnings.simplefilter("ignore"), warnings.simplefilter("error", surefeed.LoaderWarning)
class Rows:
    def __init__(self, read): self.read = read
    def __len__(self): return 8
    def __getitem__(self, i): return self.read(i)
other = surefeed.DataLoader(range(8), 4, num_workers=1, persistent_workers=True)
"""
TOTALS = "print(*(round(sum(batch.to_dense().sum().item() for batch in each)) for each in (loader, other)))"

try:
    assert cell("import time, psutil, surefeed; SCALE = 2" + CLASS.format("i * SCALE")) == ""
    assert (found := cell(LOAD)) == "0 2 4 6 fork", found
    cell("SCALE = 3" + CLASS.format("i + SCALE"))
    assert (found := cell(LOAD)) == "3 4 5 6 fork", found
    cell(CLASS.format("time.sleep(600 * i) or i"))
    loop = "for _ in surefeed.DataLoader(Numbers(), num_workers=2): print('running', flush=True)"
    assert (found := cell(loop, "running")).endswith("KeyboardInterrupt"), found
    assert (found := cell("print(len(psutil.Process().children(recursive=True)))")) == "0", found
    cell(CLASS.format("-i"))
    assert (found := cell(LOAD)) == "0 -1 -2 -3 fork", found
    assert cell(BESIDE) == ""
    for name, source in FAILURES.items():
        for _ in range(2):
            assert (found := cell(source + TOTALS)).endswith("28 28"), (name, found)
        assert cell("loader.stats()").startswith("<table><tr><th")
    cell("slow = Rows(lambda i: time.sleep(600 * i) or int(array[i].read().result()))")
    slow = "loader = surefeed.DataLoader(slow, num_workers=1)"
    assert (found := cell(slow + "\nfor _ in loader: print('running', flush=True)", "running")).endswith("Interrupt"), (
        found
    )
    assert (found := cell(FAILURES["TensorStore"] + TOTALS)) == "28 28", found
finally:
    client.stop_channels()
    manager.shutdown_kernel()
print("ok")
