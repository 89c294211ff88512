"""Lightning and Accelerate have no hook for some things, so their frames are read. These fail when that code moves."""

import inspect
import re

import pytest


@pytest.mark.parametrize(
    ("module", "name", "pattern"),
    [
        ("loops.training_epoch_loop", "_TrainingEpochLoop.advance", r"self, data_fetcher\b.*next\(data_fetcher\)"),
        ("loops.fetchers", "_DataFetcher.__next__", r"self\.fetched \+= 1"),
        ("loops.fetchers", "_PrefetchDataFetcher.__next__", r"self\.batches\.append\("),
        ("trainer.trainer", "Trainer._run_sanity_check", r"val_loop\.run\(\)"),
        ("utilities.combined_loader", "_MaxSizeCycle.__next__", r"iter\(self\.iterables\[i\]\)"),
        ("utilities.combined_loader", "CombinedLoader._state_dicts", r"loader\.state_dict\(\)"),
        ("utilities.combined_loader", "CombinedLoader._load_state_dicts", r"loader\.load_state_dict\("),
        ("strategies.model_parallel", "ModelParallelStrategy", r"self\._device_mesh.*def distributed_sampler_kwargs"),
    ],
)
def test_lightning(module, name, pattern):
    check(f"lightning.pytorch.{module}", name, pattern)


@pytest.mark.parametrize(
    ("module", "name", "pattern"),
    [
        ("data_loader", "BatchSamplerShard", r"self\.num_processes.*enumerate\(self\.batch_sampler\)"),
        ("data_loader", "DataLoaderDispatcher._fetch_batches", r"if self\.submesh_tp:.*self\._update_state_dict\(\)"),
        ("data_loader", "DataLoaderAdapter.__init__", r"self\.base_dataloader = "),
        ("data_loader", "DataLoaderAdapter.load_state_dict", r"self\.base_dataloader\.load_state_dict\("),
        ("data_loader", "DataLoaderShard.__iter__", r"self\.base_dataloader\.__iter__\(\)"),
        ("state", "PartialState", r"_shared_state = "),
        ("checkpointing", "save_accelerator_state", r'"use_stateful_dataloader".*dataloader\.state_dict\(\)'),
        ("checkpointing", "load_accelerator_state", r"dataloader\.load_state_dict\("),
    ],
)
def test_accelerate(module, name, pattern):
    check(f"accelerate.{module}", name, pattern)


def check(module, name, pattern):
    thing = pytest.importorskip(module)
    for part in name.split("."):
        thing = getattr(thing, part)
    assert thing.__module__ == module and re.search(pattern, inspect.getsource(thing), re.DOTALL)
