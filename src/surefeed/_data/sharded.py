"""Samplers that give each rank its own samples."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

from surefeed._base import integrations, torch_internals
from surefeed._base.arguments import whole_number


class Place:
    """A rank and the number of ranks. Each defaults to that of data parallelism at the time of use."""

    __surefeed_opaque__ = True

    def __init__(self, owner: str, rank: int | None, num_replicas: int | None) -> None:
        self._owner = owner
        self._rank = None if rank is None else whole_number("rank", rank)
        self._replicas = None if num_replicas is None else whole_number("num_replicas", num_replicas, 1)
        self._world: tuple[int, int] | None = None  # as it was in the process that this copy was sent from
        if rank is not None and num_replicas is not None:
            self.now()

    def _usual(self) -> tuple[int, int]:
        if not torch_internals.is_distributed():
            return self._world if self._world and get_worker_info() else (0, 1)
        told = (framework.data_parallel_place() for framework in integrations.loaded())
        return next(filter(None, told), None) or torch_internals.rank_and_world()

    def now(self) -> tuple[int, int]:
        rank, replicas = self._usual()
        if self._replicas == 1:
            rank = 0
        elif self._replicas and self._rank is None and replicas == 1 and not torch_internals.is_distributed():
            raise ValueError(f"{self._owner} needs rank with num_replicas, as torch.distributed is not initialized")
        rank, replicas = rank if self._rank is None else self._rank, self._replicas or replicas
        if rank >= replicas:
            raise ValueError(f"rank must be below num_replicas, but they are {rank} and {replicas}")
        return rank, replicas

    def leave_to_framework(self) -> None:
        """A framework shares out the whole among the ranks."""
        if (self._replicas or 1) > 1:
            raise RuntimeError(
                f"Accelerate would shard a {self._owner} that already gives each rank its own samples, so most would "
                "never be seen. Leave this loader out of prepare(), or leave out rank and num_replicas."
            )
        self._replicas = 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_world": self._usual()}


class ShardedSampler(DistributedSampler[int]):  # as one of these, Lightning leaves it alone
    """`rank` and `num_replicas` default to those of `torch.distributed` at the time of use."""

    def __init__(self, rank: int | None, num_replicas: int | None) -> None:
        self._ranks = Place(type(self).__name__, rank, num_replicas)
        self.epoch = 0

    def _refuse_second_sharding(self) -> None:
        for framework in integrations.loaded() if self.num_replicas > 1 else ():
            framework.refuse_second_sharding()

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._ranks.now()[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._ranks.now()[1]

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
        (rank, replicas), total = self._ranks.now(), self.total_size
        return range(-(-total * rank // replicas), -(-total * (rank + 1) // replicas))

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return len(self.dataset)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._own())

    def __iter__(self) -> Iterator[int]:
        self._refuse_second_sharding()
        yield from self._own()
