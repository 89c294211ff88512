"""Train a tiny language model on two ranks, kill it in mid-epoch, and go on with one rank.

It makes its own shards of sums, such as "12+7=19". At the end it checks that each sequence was trained on once.
"""

import json
import os
import random
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import surefeed

LENGTH, KILLED_AT = 32, 25


def write_shards(folder: Path) -> None:
    chance = random.Random(0)
    for shard in range(24):
        pairs = [(chance.randrange(50), chance.randrange(50)) for _ in range(chance.randrange(200, 400))]
        (folder / f"{shard}.jsonl").write_text(
            "".join(json.dumps({"text": f"{a}+{b}={a + b}"}) + "\n" for a, b in pairs)
        )


def read(path: str) -> Iterator[tuple[torch.Tensor, str]]:
    """Tokenise one shard by bytes, and pack its documents into sequences of one length."""
    tokens: list[int] = []
    with open(path) as file:
        for number, line in enumerate(file):
            tokens += [*json.loads(line)["text"].encode(), 0]
            if len(tokens) > LENGTH:
                yield torch.tensor(tokens[: LENGTH + 1]), f"{path}:{number}"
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
    stream = surefeed.ShardStream(folder / "*.jsonl", read, shuffle_buffer=128)
    loader = surefeed.DataLoader(stream, 16, num_workers=2, uneven_ranks="stop")
    model = torch.nn.parallel.DistributedDataParallel(Model())
    optimizer, seen = torch.optim.Adam(model.parameters(), 0.01), []
    if (folder / "step.pt").exists():
        saved = torch.load(folder / "step.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loaders"])  # the list of every rank's state
        seen = saved["seen"]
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
                print(f"{ranks} rank(s), step {step}: loss {loss.item():.2f}", flush=True)
        if ranks > 1 and step == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)
    everything = [name for path in folder.glob("*.jsonl") for _, name in read(str(path))]
    if sorted(seen) != sorted(everything):
        sys.exit("Some sequences were lost or repeated.")
    print(f"each of the {len(seen)} sequences was trained on once")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(Path(scratch))
        try:
            torch.multiprocessing.spawn(train, (2, Path(scratch)), nprocs=2)
        except torch.multiprocessing.ProcessExitedException as killed:
            print(f"killed by {killed.signal_name}; going on from the checkpoint with one rank", flush=True)
        train(0, 1, Path(scratch))
