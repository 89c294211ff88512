"""PyG's and MONAI's own loaders, and WebDataset, give what they give on torch's workers."""

import io
import tarfile

import monai
import numpy as np
import torch
import torch_geometric
import webdataset
from support import assert_same

import surefeed

torch.manual_seed(0)
graphs = [torch_geometric.data.Data(x=torch.rand(300, 30), edge_index=torch.randint(300, (2, 9))) for _ in range(8)]
scans = [{"image": np.full((1, 100, 100), i, "f4")} for i in range(8)]
for shard in range(4):
    with tarfile.open(f"shard{shard}.tar", "w") as archive:
        for number in range(3 * shard, 3 * shard + 3):
            info = tarfile.TarInfo(f"{number}.cls")
            info.size = len(text := b"%d" % number)
            archive.addfile(info, io.BytesIO(text))


def load():
    torch.manual_seed(1)
    steps = monai.transforms.Compose(
        [monai.transforms.EnsureTyped("image"), monai.transforms.RandGaussianNoised("image", 1)]
    )
    shards = webdataset.WebDataset("shard{0..3}.tar", shardshuffle=False).decode().to_tuple("cls")
    loaders = [
        torch_geometric.loader.DataLoader(graphs, batch_size=4, shuffle=True, num_workers=2),
        monai.data.DataLoader(monai.data.Dataset(scans, steps), batch_size=2, shuffle=True, num_workers=2),
        torch.utils.data.DataLoader(shards, batch_size=3, num_workers=2),
    ]
    iterators = [iter(loader) for loader in loaders]
    found = [[batch.to_dict() for batch in iterators[0]], [], list(iterators[2])]
    for batch in iterators[1]:
        assert type(batch["image"]) is monai.data.MetaTensor
        found[1].append([batch["image"].as_tensor(), batch["image"].affine, len(batch["image"].applied_operations)])
    return found, {type(iterator).__module__.partition(".")[0] for iterator in iterators}


expected, engines = load()
assert engines == {"torch"}
surefeed.install()
found, engines = load()
assert engines == {"surefeed"}
assert_same(found, expected)
print("ok")
