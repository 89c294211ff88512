"""The seeds that an epoch opens with."""

from typing import Any

import torch

from .. import _torch
from .._batches import seeds
from .order import Order
from .setup import Setup


def draw_seeds(
    setup: Setup, order: Order | None, epoch: int, within: dict[str, Any] | None, kept_seed: int | None
) -> tuple[int | None, int]:
    """A DataPipe's seed and the workers'. `within` is a state to go on from; `kept_seed` is persistent workers'."""
    dataset, seed = setup.recipe.dataset, setup.options.seed
    eager = order if order and not order.is_lazy and not within else None
    if seed is not None:
        if eager:
            eager.open()
        pipe_seed = seeds.derive(b"pipe", seed, epoch) if _torch.is_pipe(dataset) else None
        return pipe_seed, seeds.derive(b"workers", seed, epoch, setup.rank)
    if within:  # a stream is replayed from its first seed; other workers must not repeat their draws
        fresh = seeds.derive(b"resume", within["base_seed"], within["batches"], setup.rank)
        return within["pipe_seed"], within["base_seed"] if setup.recipe.is_stream else fresh
    # torch's draws, in torch's order.
    pipe_seed, base_seed = None, kept_seed
    if base_seed is None:
        pipe_seed = _torch.draw_pipe_seed(dataset, setup.generator)
        if eager:
            eager.open()
        base_seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=setup.generator))
    if setup.num_workers:  # torch starts the sampler a second time
        if eager:
            eager.origin = None
            eager.open()
        second = _torch.draw_pipe_seed(dataset, setup.generator)
        pipe_seed = pipe_seed if kept_seed is None else second  # new workers never hear of the second
    return pipe_seed, base_seed
