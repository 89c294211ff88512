"""What has been released. Entries may be added here, and none may change or go."""

import dataclasses
import inspect
import typing

import pytest
from support import run

import surefeed

TORCHS = (
    "dataset, batch_size=1, shuffle=None, sampler=None, batch_sampler=None, num_workers=0, collate_fn=None, "
    "pin_memory=False, drop_last=False, timeout=0, worker_init_fn=None, multiprocessing_context=None, generator=None, "
    "*, prefetch_factor=None, persistent_workers=False, pin_memory_device='', in_order=True"
)
SHARED = "concurrency=1, max_skipped_samples=0, max_restarts=3, stall_warning_seconds=60.0"
SHARED += ", max_worker_bytes=None, refill_skipped=False, max_retries=0, sample_timeout_seconds=None, seed=None"
SHARED += ", optimize=True"
SIGNATURES = {
    "DataLoader": f"{TORCHS}, {SHARED}, device=None, cluster=None, uneven_ranks=None",
    "DataLoader.set_epoch": "self, epoch",
    "DataLoader.state_dict": "self",
    "DataLoader.load_state_dict": "self, state_dict",
    "DataLoader.stats": "self",
    "DataLoader.close": "self",
    "DataLoader.__enter__": "self",
    "install": f"*, {SHARED}, num_workers=None",
    "PerWorker": "open, /, *args, **kwargs",
    "PerWorker.get": "self, *args, **kwargs",
    "SharedList": "items",
    "cached": "function, *, max_bytes=inspect.Parameter.empty",
    "EvaluationSampler": "dataset, *, rank=None, num_replicas=None",
    "default_collate": "batch",
    "RayCluster": "address=None, **actor_options",
    "ArrayDataset": "source, *, transform=None, batch_transform=None, cache_bytes=1073741824, "
    "window=None, stride=1, storage_options=None, dtype=None, axis=None",
    "ArrayDataset.concatenate": "sources, *, variables=None, along=None, step=None, transform=None, "
    "batch_transform=None, cache_bytes=1073741824, window=None, stride=1, storage_options=None, dtype=None",
    "ShardStream": "shards, read, *, sizes=None, transform=None, shuffle=True, shuffle_buffer=0, seed=0, "
    "rank=None, num_replicas=None",
    "ShardStream.set_epoch": "self, epoch",
    "Mixture": "sources, weights=None, *, length=None, seed=0",
    "Mixture.set_epoch": "self, epoch",
    "Stats.as_dict": "self",
    "ChunkSampler": "dataset, *, seed=0, rank=None, num_replicas=None, drop_last=False",
    "ChunkSampler.set_epoch": "self, epoch",
    "ChunkSampler.state_dict": "self",
    "ChunkSampler.load_state_dict": "self, state_dict",
}
BASES = {
    "WorkerDiedError": RuntimeError,
    "LoaderWarning": UserWarning,
    "FallbackWarning": surefeed.LoaderWarning,
    "Stats": object,
}
STATS = (
    "samples batches seconds samples_per_second wait_fraction fetch_seconds collate_seconds send_seconds "
    "slowest_samples shared_memory_bytes restarts skipped_samples start_method start_reason skipped retries "
    "sample_timeouts batches_left num_workers num_workers_reason cache_hits cache_misses cache_bytes plan verdict "
    "wait_seconds sampler_seconds start_seconds blocked_seconds copy_seconds last_epoch pool_seconds"
)
FLAGS = {
    "run": "-m --concurrency --max-skipped-samples --max_skipped_samples --max-restarts --stall-warning-seconds "
    "--quiet "
    "--seed --num-workers --max-retries --sample-timeout-seconds --max-worker-bytes --refill-skipped --no-optimize",
    "doctor": "-m --trace --loader --scan --json",
    "": "--version",
}


def parameters(function):
    """Positional ones in their order; the others have none."""
    found = [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
    return [p for p in found if p[1] < inspect.Parameter.KEYWORD_ONLY], {p[0]: p for p in found}


def test_names():
    assert set(surefeed.__all__) == {name.partition(".")[0] for name in (*SIGNATURES, *BASES)}
    assert all(issubclass(getattr(surefeed, name), base) for name, base in BASES.items())


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    assert parameters(eval(f"surefeed.{name}")) == parameters(eval(f"lambda {SIGNATURES[name]}: None"))


def test_fields_of_stats():
    stats = surefeed.DataLoader(range(1)).stats()
    assert type(stats) is surefeed.Stats and [field.name for field in dataclasses.fields(stats)] == STATS.split()


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    words = run("-m", "surefeed", *command.split(), "--help")[0].replace(",", " ").split()
    assert set(FLAGS[command].split()) <= set(words)


def test_the_loaders_annotations_can_be_resolved():
    assert typing.get_type_hints(surefeed.DataLoader.__init__)["cluster"] == surefeed.RayCluster | None
