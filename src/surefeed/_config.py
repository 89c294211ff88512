"""A loader's arguments, checked, as they stand when an epoch starts."""

import dataclasses
import multiprocessing.context
import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch.utils.data import IterableDataset

from surefeed._base import cuda, torch_internals
from surefeed._base.arguments import byte_count, is_word, whole_number
from surefeed._batches import states
from surefeed._batches.spec import DatasetSpec
from surefeed._batches.status import MAX_CONCURRENCY
from surefeed._executors.ray.cluster import RayCluster
from surefeed._executors.start_method import WorkerOptions
from surefeed._executors.worker_count import WorkerCount, draw_seed


@dataclass
class Options:
    """The arguments that torch's loader does not have."""

    seed: int | None = None
    concurrency: int = 1
    device: Any = None
    max_skipped_samples: int = 0
    max_restarts: int = 3
    stall_warning_seconds: float | None = 60.0
    cluster: RayCluster | None = None
    max_worker_bytes: int | None = None
    refill_skipped: bool = False
    max_retries: int = 0
    sample_timeout_seconds: float | None = None
    uneven_ranks: str | None = None

    def __post_init__(self) -> None:
        self.seed = None if self.seed is None else whole_number("seed", self.seed, None)
        self.concurrency = whole_number("concurrency", self.concurrency, 1)
        if self.concurrency > MAX_CONCURRENCY:
            raise ValueError(f"concurrency can be at most {MAX_CONCURRENCY} for each worker, not {self.concurrency}")
        self.max_skipped_samples = whole_number("max_skipped_samples", self.max_skipped_samples)
        self.max_restarts = whole_number("max_restarts", self.max_restarts)
        if self.max_worker_bytes is not None:
            self.max_worker_bytes = byte_count("max_worker_bytes", self.max_worker_bytes, 1)
        self.stall_warning_seconds = _seconds("stall_warning_seconds", self.stall_warning_seconds)
        self.sample_timeout_seconds = _seconds("sample_timeout_seconds", self.sample_timeout_seconds)
        self.max_retries = whole_number("max_retries", self.max_retries)
        if self.refill_skipped not in (True, False):
            raise TypeError(f"refill_skipped must be True or False, not {self.refill_skipped!r}")
        self.refill_skipped = bool(self.refill_skipped)
        if self.uneven_ranks is not None:
            if not is_word(self.uneven_ranks, "stop"):
                raise ValueError(f'uneven_ranks must be "stop" or None, not {self.uneven_ranks!r}')
            self.uneven_ranks = "stop"
        self.device = None if self.device is None else _device(self.device)
        if not isinstance(self.cluster, (RayCluster, type(None))):
            raise TypeError(f"cluster must be a surefeed.RayCluster or None, not {self.cluster!r}")

    @classmethod
    def of(cls, loader: Any) -> "Options":
        """They are checked again only when one has been set anew, as `state_dict` asks at every step."""
        given = _options_on(loader)
        before, options = vars(loader).get("_checked_options", ((), None))
        if options is None or not all(map(operator.is_, given, before)):
            options = cls(**{field.name: value for field, value in zip(fields(cls), given)})
            loader._checked_options = given, options
        return options


_options_on = operator.attrgetter(*(field.name for field in fields(Options)))


def _seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or None, not {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0, not {value}. None turns it off.")
    return float(value)


def _device(given: Any) -> torch.device:
    if isinstance(given, numbers.Integral):
        given = f"{torch_internals.accelerator() or 'cuda'}:{whole_number('device', given)}"
    try:
        device = torch.device(given.strip().lower() if isinstance(given, str) else given)
    except RuntimeError as error:
        raise ValueError(f"device={given!r} is not a device: {error}") from None
    if device.type not in ("cpu", "meta"):
        backend = cuda.runtime if device.type == "cuda" else getattr(torch, device.type, None)
        count = getattr(backend, "device_count", lambda: None)()
        if count is not None and (device.index or 0) >= count:
            raise RuntimeError(
                f"device={given!r} is not available: torch {torch.__version__} sees {count} {device.type} "
                'devices here. Check the driver and the devices that are visible, or pass device="cpu".'
            )
    return device


class LoaderConfig:
    """It does not refer to the loader, so that a loader that is dropped takes its workers with it."""

    def __init__(self, loader: Any, options: Options, shuffled: bool = False, *, is_own: bool = False) -> None:
        """`is_own`: the options are the loader's arguments, and not those of `install`."""
        self.options, self.is_own = options, is_own
        self.spec = DatasetSpec(
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            kind=torch_internals.kind_of(loader),
            batched=torch_internals.is_batched(loader),
            batch_size=getattr(loader, "batch_size", None),
            drop_last=loader.drop_last,
        )
        self.index_sampler = torch_internals.index_sampler(loader)

        self.num_workers = 0 if is_word(loader.num_workers, "auto") else whole_number("num_workers", loader.num_workers)
        self.prefetch_factor: int = 2 if loader.prefetch_factor is None else loader.prefetch_factor
        self.chose_prefetch = self.prefetch_factor != 2 or getattr(loader, "_chose_prefetch", False)
        self.wants_persistent = bool(loader.persistent_workers)
        self.in_order = bool(getattr(loader, "in_order", True))
        self.timeout: float = loader.timeout
        self.generator = loader.generator
        self.pin_memory, self.pin_memory_device = loader.pin_memory, loader.pin_memory_device
        self.reported_length = torch_internals.reported_length(loader)
        context = loader.multiprocessing_context  # some libraries pass the module itself, which asks for nothing
        is_chosen = isinstance(context, multiprocessing.context.BaseContext)
        self.context: str | None = context.get_start_method() if is_chosen else None
        self.auto: WorkerCount | None = None
        self.rank, self.world_size = torch_internals.rank_and_world()
        self.keyed = shuffled and options.seed is not None

    def set_workers(self, wanted: int | str, choice: Callable[[], WorkerCount]) -> None:
        """A number, or "auto". With that, the data must not depend on the choice, so there is always a seed."""
        if isinstance(wanted, int):
            self.num_workers = wanted
            return
        self.auto = auto = choice()
        if isinstance(self.spec.dataset, IterableDataset) or states.is_stateful(self.spec.dataset):
            auto.fix()
        if self.options.seed is None:
            auto.seed = draw_seed() if auto.seed is None else auto.seed
            self.options = dataclasses.replace(self.options, seed=auto.seed)
        self.num_workers = auto.count

    @property
    def persistent(self) -> bool:
        return self.wants_persistent and self.num_workers > 0

    @property
    def workers(self) -> WorkerOptions:
        return WorkerOptions(self.num_workers, self.context, self.options.cluster)

    @property
    def batch_size(self) -> int | None:
        """Also that of a `batch_sampler`, if it says."""
        size: Any = getattr(self.index_sampler, "batch_size", None)
        return int(size) if self.spec.batched and hasattr(type(size), "__index__") else None

    def check(self) -> None:
        if options_clash := clash(
            self.options, self.generator if self.is_own and not self.auto else None, self.num_workers
        ):
            raise ValueError(options_clash)
        if self.num_workers and self.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")  # torch's kind of error for these two
        if self.is_own and not self.num_workers and self.timeout and self.options.concurrency == 1:
            raise AssertionError("timeout needs num_workers > 0 or concurrency > 1")

    def can_share_workers(self, other: "LoaderConfig") -> bool:
        return (
            (self.workers == other.workers or bool(self.auto and self.auto is other.auto and self.num_workers))
            and self.spec.collate_fn == other.spec.collate_fn
            and self.spec.worker_init_fn == other.spec.worker_init_fn
        )


def clash(options: Options, generator: Any, num_workers: int) -> str | None:
    if options.seed is not None and generator is not None:
        return "seed and generator are mutually exclusive: each would decide the order. Drop generator."
    if options.cluster is not None and not num_workers:
        return "cluster needs num_workers > 0: it is the number of workers on the cluster"
    return None
