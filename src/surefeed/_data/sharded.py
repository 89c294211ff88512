"""Samplers that give each rank its own samples."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from surefeed._base import integrations, torch_internals
from surefeed._base.arguments import whole_number


class ShardedSampler(DistributedSampler[int]):  # as one of these, Lightning leaves it alone
    """`rank` and `num_replicas` default to those of `torch.distributed` at the time of use."""

    def __init__(self, rank: int | None, num_replicas: int | None) -> None:
        self._rank = None if rank is None else whole_number("rank", rank)
        self._replicas = None if num_replicas is None else whole_number("num_replicas", num_replicas, 1)
        self.epoch = 0
        if rank is not None and num_replicas is not None:
            self._place()

    def _refuse_second_sharding(self) -> None:
        for framework in integrations.loaded() if self.num_replicas > 1 else ():
            framework.refuse_second_sharding()

    def _place(self) -> tuple[int, int]:
        rank, replicas = torch_internals.rank_and_world()
        if self._replicas == 1:
            rank = 0
        elif self._replicas and self._rank is None and not torch_internals.is_distributed():
            raise ValueError(
                f"{type(self).__name__} needs rank with num_replicas, as torch.distributed is not initialized"
            )
        rank, replicas = rank if self._rank is None else self._rank, self._replicas or replicas
        if rank >= replicas:
            raise ValueError(f"rank must be below num_replicas, but they are {rank} and {replicas}")
        return rank, replicas

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._place()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._place()[1]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)


class EvaluationSampler(ShardedSampler):
    """Gives each sample to exactly one rank, in order. Unlike `DistributedSampler`, it does not pad.

    Each rank gets a run of consecutive indices, so the ranks' results laid end to end are in the
    dataset's order. Lengths differ by one at most, so the loop must hold no collective.

    Args:
        dataset: Anything with a length.
        rank: By default that of `torch.distributed`, at the time of use.
        num_replicas: Likewise.
    """

    def __init__(self, dataset: Any, *, rank: int | None = None, num_replicas: int | None = None) -> None:
        if not hasattr(type(dataset), "__len__") or isinstance(dataset, IterableDataset):
            raise TypeError(f"EvaluationSampler needs a map-style dataset with a length, not {type(dataset).__name__}")
        super().__init__(rank, num_replicas)
        self.dataset, self.seed, self.shuffle, self.drop_last = dataset, 0, False, False

    def _own(self) -> range:
        (rank, replicas), total = self._place(), self.total_size
        return range(-(-total * rank // replicas), -(-total * (rank + 1) // replicas))

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self.dataset)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._own())

    def __iter__(self) -> Iterator[int]:
        self._refuse_second_sharding()
        yield from self._own()
