"""Compare a loader's batches, and all generators afterwards, with those of torch's loader."""

import random
from collections.abc import Mapping

import numpy as np
import torch

import surefeed

SIZE = 520  # the training process makes no plan for a dataset that is much smaller


def described(batch):
    if isinstance(batch, torch.Tensor):
        bits = batch.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy().tobytes()
        return type(batch), batch.dtype, batch.shape, batch.stride(), bits
    if isinstance(batch, np.ndarray):
        return type(batch), batch.dtype, batch.shape, batch.strides, batch.tobytes()
    if isinstance(batch, Mapping):
        return type(batch), [(key, described(part)) for key, part in batch.items()]
    return (type(batch), [*map(described, batch)]) if isinstance(batch, (list, tuple)) else repr(batch)


def observed(kind, make, between=lambda dataset, step: None, **options):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    dataset = make()
    loader, seen = kind(dataset, **{"batch_size": 65, "shuffle": True} | options), []
    try:
        for step, batch in enumerate(loader):
            seen.append(described(batch))
            between(dataset, step)
    except Exception as error:
        seen.append(type(error))
    return loader, (seen, torch.get_rng_state().tolist(), np.random.rand(), random.random())


def plan_of(make, **options):
    """Assert that both loaders give the same, and return what the fast path says."""
    loader, ours = observed(surefeed.DataLoader, make, **options)
    _, theirs = observed(torch.utils.data.DataLoader, make, **options)
    is_same = ours == theirs  # pytest would take minutes to show the difference
    assert is_same, (loader.stats().plan, str(ours[0][-1])[:200], str(theirs[0][-1])[:200])
    assert "gives other values" not in loader.stats().plan  # that check is for new versions of libraries only
    return loader.stats().plan


def is_planned(make, **options):
    """Whether a plan that runs each call for each sample wins its race depends on the machine."""
    return plan_of(make, **options).startswith(("a plan", "the dataset's own code runs, because its plan was slower"))
