"""Train a tiny language model on a mixture of three sources. Kill it on two ranks, and go on with three.

It makes its own shards of sums, differences and products, such as "12+7=19", in three formats and unequal sizes.
"""

import collections
import gzip
import json
import os
import random
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch
import torch.distributed as dist

import surefeed

LENGTH, SEQUENCES, KILLED_AT = 32, 1600, 25
WEIGHTS = {"sums": 0.6, "differences": 0.3, "products": 0.1}


def write_shards(folder: Path) -> None:
    chance = random.Random(0)

    def documents(sign: str, most: int) -> list[dict[str, str]]:
        pairs = [(chance.randrange(50), chance.randrange(50)) for _ in range(chance.randrange(most // 10, most))]
        results = {"+": lambda a, b: a + b, "-": lambda a, b: a - b, "*": lambda a, b: a * b}[sign]
        return [{"text": f"{a}{sign}{b}={results(a, b)}"} for a, b in pairs]

    for shard in range(16):
        (folder / f"sums{shard}.jsonl").write_text("\n".join(map(json.dumps, documents("+", 1500))))
    for shard in range(5):
        lines = "\n".join(map(json.dumps, documents("-", 1500)))
        (folder / f"differences{shard}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(documents("*", 200)), folder / "products0.parquet")


def texts(path: str) -> Iterator[str]:
    if path.endswith(".parquet"):
        yield from pyarrow.parquet.ParquetFile(path).read(use_threads=False)["text"].to_pylist()
        return
    with (gzip.open if path.endswith(".gz") else open)(path, "rt") as file:
        yield from (json.loads(line)["text"] for line in file)


def read(path: str) -> Iterator[tuple[torch.Tensor, str]]:
    """Tokenise one shard by bytes, and pack its documents into sequences of one length."""
    tokens: list[int] = []
    for number, text in enumerate(texts(path)):
        tokens += [*text.encode(), 0]
        if len(tokens) > LENGTH:
            yield torch.tensor(tokens[: LENGTH + 1]), f"{Path(path).name}:{number}"
            del tokens[:LENGTH]


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.recur, self.guess = torch.nn.Embedding(64, 32), torch.nn.GRU(32, 64), torch.nn.Linear(64, 64)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.guess(self.recur(self.embed(tokens.T))[0]).permute(1, 2, 0)


def train(rank: int, ranks: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
    sources = [surefeed.ShardStream(folder / f"{name}*", read, shuffle_buffer=64) for name in WEIGHTS]
    loader = surefeed.DataLoader(surefeed.Mixture(sources, WEIGHTS.values(), length=SEQUENCES), 16, num_workers=2)
    model = torch.nn.parallel.DistributedDataParallel(Model())
    optimizer, seen = torch.optim.Adam(model.parameters(), 0.01), []
    if (folder / "step.pt").exists():
        saved = torch.load(folder / "step.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loaders"])  # the list of every rank's state
        seen = saved["seen"] if rank == 0 else []
    for step, (tokens, names) in enumerate(loader, 1):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
        loss.backward()
        optimizer.step()
        seen += names
        if step % 10 == 0:
            dist.all_gather_object(gathered := [None] * ranks, (loader.state_dict(), seen))
            if rank == 0:
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                saved |= {"loaders": [state for state, _ in gathered], "seen": [n for _, own in gathered for n in own]}
                torch.save(saved, folder / "step.pt")
                print(f"{ranks} ranks, step {step}: loss {loss.item():.2f}", flush=True)
        if ranks == 2 and step == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)
    dist.all_gather_object(gathered := [None] * ranks, seen)
    if rank == 0:
        check([name for own in gathered for name in own])
    dist.destroy_process_group()


def check(seen: list[str]) -> None:
    """The large source must have given no sequence twice. The small one has been repeated."""
    for source, weight in WEIGHTS.items():
        counts = collections.Counter(name for name in seen if name.startswith(source))
        print(f"{source}: {counts.total() / len(seen):.0%} of {len(seen)} sequences, {len(counts)} different ones")
        if abs(counts.total() / len(seen) - weight) > 0.01 or (source == "sums" and counts.total() > len(counts)):
            sys.exit("The mixture is not as it should be.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(Path(scratch))
        try:
            torch.multiprocessing.spawn(train, (2, Path(scratch)), nprocs=2)
        except torch.multiprocessing.ProcessExitedException as killed:
            print(f"killed by {killed.signal_name}; going on from the checkpoint with three ranks", flush=True)
        torch.multiprocessing.spawn(train, (3, Path(scratch)), nprocs=3)
