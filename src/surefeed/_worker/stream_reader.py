"""A worker's part in sharing a stream: it watches what the stream does, and keeps its draws right.

Worker 0 opens the stream first. If the stream asks which worker it is in, takes from a queue that workers share,
or can't end and makes its samples from random draws, the others follow. Else worker 0 is the only reader.
"""

import contextlib
import hashlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from surefeed._base import torch_internals
from surefeed._batches import generators, seeds
from surefeed._batches.carried import Carried
from surefeed._batches.spec import DatasetSpec, EpochConfig, Sharing
from surefeed._introspection import flow, habits, sketch
from surefeed._transport.messages import Extras, Initialized, Observed, Opened, StreamNews
from surefeed._worker.common_order import CommonOrder

_IDENTITY = frozenset(("id", "num_workers", "seed"))


class StreamReader:
    """Lives as long as its worker. It is the stream fetcher's `Observer`."""

    def __init__(self, spec: DatasetSpec, send: Callable[[StreamNews], None]) -> None:
        self._spec, self._send = spec, send
        self._read: set[str] = set()  # the attributes of `get_worker_info()` that this epoch's stream has read
        self._initialized = Initialized(b"", False)
        self._order: CommonOrder | None = None
        self._carried: Carried | None = None
        self._last_carried: dict[str, Any] = {}
        self._is_observing = False

    @property
    def is_before_first_sample(self) -> bool:
        return bool(self._order and self._order.is_before_first_sample)

    @contextlib.contextmanager
    def initializing(self, config: EpochConfig) -> Iterator[None]:
        """Note what `worker_init_fn` does to the dataset in this block."""
        init = self._spec.worker_init_fn
        if config.num_workers == 1 or (init is None and not torch_internals.is_pipe(self._spec.dataset)):
            yield
            return
        before = sketch.take(self._spec.roots())
        yield
        changes = sketch.changes(before, sketch.take(self._spec.roots()))
        texts = {path: text.partition(sketch.OPAQUE)[0] for path, text in changes.items()}
        if init is not None and habits.uses_id_beyond_seeding(init):  # it may have chosen a share that no sketch shows
            texts["worker"] = str(config.worker_id)
        digest = hashlib.blake2b(ascii(sorted(texts.items())).encode(), digest_size=16).digest()
        self._initialized = Initialized(digest, "num_workers" in self._read)

    def before_epoch(self, config: EpochConfig) -> None:
        """Each worker does this at each `Begin`, whether or not it is to open the stream."""
        self.close()
        self._read.clear()
        if config.num_workers > 1 and config.sharing is None:
            self._send(self._initialized)
        is_alone = config.sharing is not None and config.sharing.kind == "one"
        torch_internals.set_number_of_workers(1 if is_alone else config.num_workers)

    def open(self, config: EpochConfig) -> None:
        """The fetcher is about to open the stream, and the global generators are as at the epoch's start."""
        self._config, self._samples = config, 0
        sharing, is_first = config.sharing, config.worker_id == 0
        self._is_observing = is_first and config.num_workers > 1 and sharing is None
        self._draws_first = self._draws_for_each_sample = self._is_endless = False
        self._held = generators.of_stream(self._spec.reached)
        self._mixed = {path: seeds.state_check(generator) for path, generator in self._held.mixed.items()}
        self._carried, self._last_carried = Carried(self._spec) if is_first else None, {}
        common = config.common_generators or seeds.dump_global_state()
        if is_first and config.num_workers > 1:
            self._send(Opened(common))
        self._seed_own_apart()
        self._draws_before = self._draw_checks() if self._is_observing else None
        if self._is_observing and "current_process" in self._spec.reached.loading_names:
            self._read.add("id")
        if self._is_observing or (sharing and sharing.kind == "shares") or (config.num_workers == 1 and config.cursor):
            namespaces = {id(each.__globals__): each.__globals__ for each in self._spec.reached.functions}
            draws_first = bool(sharing and sharing.draws_first)
            self._order = CommonOrder(namespaces.values(), self._is_counted, draws_first=draws_first)
            self._order.start(seeds.load_global_state(common))

    def _is_counted(self) -> bool:
        """Worker 0 may not know yet. A shuffle that it takes for common in vain does no harm."""
        return self._config.sharing.is_counted if self._config.sharing else True

    def _seed_own_apart(self) -> None:
        """Worker 0 draws from the stream's own generators as the training process would."""
        sharing = self._config.sharing
        if sharing and sharing.kind == "apart":
            self._seed_apart(self._held.own)
        elif not sharing or sharing.kind != "as saved":
            self._seed_apart(self._held.per_sample)

    def _seed_apart(self, own: dict[str, Any]) -> None:
        config = self._config
        goes_on = config.cursor is not None and config.cursor.state is not None and config.cursor.batches > 0
        if config.worker_id or goes_on:
            position = config.cursor.batches if config.cursor and goes_on else 0
            names = generators.named(own, with_states=True)
            seeds.seed_held(names, config.base_seed + config.worker_id, config.epoch, position, b"stream")

    def change_own_generators(self, change: Callable[[], None]) -> None:
        if self._order:
            self._order.change_own(change)
        else:
            change()

    def shuffle_by(self, common: Any) -> None:
        assert self._order
        self._order.start(common)
        self._draws_before = self._draw_checks() if self._is_observing else None

    def note_read(self, name: str) -> None:
        """The dataset reads this attribute of `get_worker_info()`."""
        if name not in _IDENTITY or name in self._read:
            return
        is_first, order = not self._read, self._order
        self._read.add(name)
        if is_first and order and order.is_before_first_sample:
            if self._is_observing and order.has_drawn():
                self._draws_first = True
                order.start(seeds.global_state())
            order.go_own_way()
            self._release_mixed()
        if self._is_observing and {"id", "num_workers"} <= self._read:
            self._report(Sharing("shares", True, self._draws_first))

    def note_taking(self) -> None:
        """The dataset takes something from a queue that workers share."""
        if self._is_observing:
            self._report(Sharing("apart"))

    def _release_mixed(self) -> None:
        """Seed apart each generator that has decided the order, and serves single samples from here on."""
        mixed = self._held.mixed
        drawn = {path: mixed[path] for path, check in self._mixed.items() if seeds.state_check(mixed[path]) != check}
        self._mixed = {path: check for path, check in self._mixed.items() if path not in drawn}
        self._seed_apart(drawn)

    def after_sample(self, iterator: Any) -> bool:
        self._samples += 1
        if self._samples == 1 and self._order:
            self._order.after_first_sample()
            self._release_mixed()
        if not self._is_observing:
            return False
        before, self._draws_before = self._draws_before, self._draw_checks()
        if self._samples == 1:
            is_seeded_alike = bool(self._order and self._order.reseeded) and "seed" not in self._read
            draws = (before != self._draws_before and not is_seeded_alike) or _has_unseeded_generator(iterator)
            self._is_endless = flow.is_endless(iterator) and (draws or "seed" in self._read)
            self._walks = self._is_endless and flow.walks_through_data(iterator)
            self._draws_for_each_sample = True
        else:
            self._draws_for_each_sample = before != self._draws_before
        return self._samples < 2

    def _draw_checks(self) -> list[int]:
        held = [*self._held.own.values(), *self._held.of_transforms.values()]
        return [seeds.state_check(each) for each in (*seeds.global_generators().values(), *held)]

    def after_batch(self, extras: Extras) -> None:
        """Add what the training process needs to know to the batch that is about to be sent."""
        if self._is_observing:
            self._report(self._verdict())
        if self._carried and (changes := self._carried.changes()) != self._last_carried:
            extras["carried"] = self._last_carried = changes

    def _verdict(self) -> Sharing:
        if "id" in self._read:
            return Sharing("shares")
        # Going through a list and augmenting each item would give every item in every worker.
        makes_random_samples = self._is_endless and not (self._walks and self._draws_for_each_sample)
        return Sharing("apart" if makes_random_samples or "num_workers" in self._read else "one")

    def _report(self, sharing: Sharing) -> None:
        self._is_observing = False
        self._send(Observed(sharing))

    def close(self) -> None:
        order, self._order, self._is_observing = self._order, None, False
        if order:
            order.go_own_way()
            order.close()


def _has_unseeded_generator(iterator: Any) -> bool:
    """Say whether a generator function has made a `default_rng()` with no seed, which differs in every worker."""
    frame = iterator.gi_frame if type(iterator) is types.GeneratorType else None
    made = [value for value in frame.f_locals.values() if isinstance(value, np.random.Generator)] if frame else []
    entropies = [getattr(getattr(each.bit_generator, "seed_seq", None), "entropy", 0) for each in made]
    return any(isinstance(entropy, int) and entropy >> 64 for entropy in entropies)
