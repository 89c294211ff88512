"""A stream for a language model: JSONL shards and a real tokenizer."""

import functools
import itertools
import json
import multiprocessing
import os
import pickle
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import surefeed

from . import measure

SHARDS, DOCUMENTS, BATCH, LENGTH = 1000, 24, 32, 256


def _write(folder: Path) -> Any:
    """Write the shards, and return a byte-pair tokenizer that is trained on their words."""
    import tokenizers

    chance = random.Random(0)
    words = ["".join(chance.choices("etaoinshrdlucmfw", k=chance.randrange(2, 10))) for _ in range(20_000)]
    for shard in range(SHARDS):
        texts = (" ".join(chance.choices(words, k=200)) for _ in range(DOCUMENTS))
        (folder / f"{shard}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(words, vocab_size=4000, show_progress=False)
    return tokenizer


def _sample(tokenizer: Any, row: dict[str, str]) -> dict[str, torch.Tensor]:
    return {"tokens": torch.tensor(tokenizer.encode(row["text"]).ids[:LENGTH])}


def _read(tokenizer: Any, path: Any) -> Iterator[Any]:
    with open(path) as file:
        yield from (_sample(tokenizer, json.loads(line)) for line in file)


def _rate(make: Any) -> float:
    began = time.perf_counter()
    assert sum(len(batch["tokens"]) for batch in make()) == SHARDS * DOCUMENTS
    return SHARDS * DOCUMENTS / (time.perf_counter() - began)


def _bare_rate(read: Any, paths: list[str]) -> float:
    def work(own: list[str]) -> None:
        for _ in itertools.chain.from_iterable(map(read, own)):
            pass

    began = time.perf_counter()
    processes = [multiprocessing.get_context("fork").Process(target=work, args=(paths[at::2],)) for at in range(2)]
    for step in ("start", "join"):
        for process in processes:
            getattr(process, step)()
    return SHARDS * DOCUMENTS / (time.perf_counter() - began)


def _first_batch(make: Any, state: Any) -> float:
    began = time.perf_counter()
    with make() as loader:
        loader.load_state_dict(state)
        batches = iter(loader)
        next(batches)
        return time.perf_counter() - began


def _state_after(loader: Any, batches: int) -> Any:
    with loader:
        for _ in itertools.islice(loader, batches):
            pass
        return loader.state_dict()


def _growth(count: int) -> list[Any]:
    def make(workers: int = 2) -> Any:
        stream = surefeed.ShardStream(
            [f"data/{n}.jsonl" for n in range(count)], lambda _: range(50), shuffle_buffer=100
        )
        return surefeed.DataLoader(stream, BATCH, num_workers=workers)

    state = _state_after(make(), 100)
    seconds = [_first_batch(make, {}), _first_batch(make, state), _first_batch(lambda: make(3), state)]
    return [f"{count:,}", *map(measure.number, seconds), measure.number(len(pickle.dumps(state)) / 1000)]


_WEIGHTS, _MIXED, _CUTS = [0.6, 0.3, 0.1], 16_000, [0, 650, 900, SHARDS]


def _rows(path: str) -> Iterator[Any]:
    with open(path) as file:
        yield from map(json.loads, file)


def _mixed_rate(make: Any) -> float:
    began = time.perf_counter()
    assert sum(len(batch["tokens"]) for batch in itertools.islice(make(), _MIXED // BATCH)) == _MIXED
    return _MIXED / (time.perf_counter() - began)


def _mixed_state(make: Any) -> Any:
    loader = make()
    for step, _ in enumerate(loader, 1):
        if step == _MIXED * 9 // 10 // BATCH:
            return loader.state_dict()


def _mixed_resume(make: Any, state: Any) -> float:
    began, loader = time.perf_counter(), make()
    loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - began


def _mixtures(folder: str, paths: list[str], tokenize: Any) -> str:
    """Three sources of 650, 250 and 100 shards. Each loader has two workers, and tokenises after its shuffle."""
    import datasets
    import litdata
    from torchdata.stateful_dataloader import StatefulDataLoader

    parts = [paths[start:stop] for start, stop in itertools.pairwise(_CUTS)]
    for number, part in enumerate(parts):  # LitData reads only its own format, and this conversion is not timed
        cache = litdata.streaming.Cache(f"{folder}/lit{number}", chunk_size=10 * DOCUMENTS)
        for index, row in enumerate(itertools.chain.from_iterable(map(_rows, part))):
            cache[index] = row
        cache.done()
        cache.merge()

    def ours() -> Any:
        sources = [surefeed.ShardStream(part, _rows, transform=tokenize, shuffle_buffer=1000) for part in parts]
        return surefeed.DataLoader(surefeed.Mixture(sources, _WEIGHTS), BATCH, num_workers=2)

    streams = [
        datasets.load_dataset("json", data_files=part, split="train", streaming=True, cache_dir=folder)
        for part in parts
    ]

    def hugging_face() -> Any:
        shuffled = [stream.shuffle(0, buffer_size=1000) for stream in streams]
        mixed = datasets.interleave_datasets(shuffled, _WEIGHTS, seed=0, stopping_strategy="all_exhausted")
        return StatefulDataLoader(mixed.map(tokenize, remove_columns="text"), BATCH, num_workers=2)

    def lit() -> Any:
        sources = [litdata.StreamingDataset(f"{folder}/lit{n}", shuffle=True, transform=tokenize) for n in range(3)]
        mixed = litdata.CombinedStreamingDataset(sources, weights=_WEIGHTS, iterate_over_all=False)
        return litdata.StreamingDataLoader(mixed, batch_size=BATCH, num_workers=2)

    makers = {"Mixture": ours, "interleave_datasets, torchdata's loader": hugging_face, "LitData": lit}
    rates = measure.interleaved({name: functools.partial(_mixed_rate, make) for name, make in makers.items()})
    resumes = measure.interleaved(
        {name: functools.partial(_mixed_resume, make, _mixed_state(make)) for name, make in makers.items()}
    )
    rows = [[name, rates[name], resumes[name]] for name in makers]
    return measure.table("A mixture of three sources", ["reader", "documents/s", "resume at 90% (s)"], rows)


def run() -> Iterator[str]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    with tempfile.TemporaryDirectory() as folder:
        tokenizer = _write(Path(folder))
        read, paths = functools.partial(_read, tokenizer), sorted(map(str, Path(folder).glob("*.jsonl")))
        rows = datasets.load_dataset("json", data_files=paths, split="train", streaming=True, cache_dir=folder)
        rows = rows.shuffle(0, buffer_size=1000).map(functools.partial(_sample, tokenizer), remove_columns="text")

        def ours() -> Any:
            return surefeed.DataLoader(surefeed.ShardStream(paths, read, shuffle_buffer=1000), BATCH, num_workers=2)

        trials = {
            "ShardStream": lambda: _rate(ours),
            "two bare processes": lambda: _bare_rate(read, paths),
            "a Hugging Face stream, torchdata's loader": lambda: _rate(
                lambda: StatefulDataLoader(rows, BATCH, num_workers=2)
            ),
        }
        found = measure.interleaved(trials)
        table = [[name, rate, f"{found['ShardStream'].median / rate.median:.0%}"] for name, rate in found.items()]
        yield measure.table("Documents/s", ["reader", "documents/s", "ShardStream ÷ it"], table)
        states = {"a fresh start": {}, "a resume at 90%": _state_after(ours(), SHARDS * DOCUMENTS * 9 // 10 // BATCH)}
        found = measure.interleaved(
            {name: functools.partial(_first_batch, ours, each) for name, each in states.items()}
        )
        yield measure.table("Seconds to the first batch", ["after", "seconds"], found.items())
        yield _mixtures(folder, paths, functools.partial(_sample, tokenizer))
    header = ["shards", "start (s)", "resume (s)", "resume on other workers (s)", "state (KB)"]
    yield measure.table("With more shards", header, map(_growth, (1000, 10_000, 100_000)))
