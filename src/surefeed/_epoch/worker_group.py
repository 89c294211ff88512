"""The workers of one epoch: their rung, what each has been told, and how far each has come.

It knows nothing of pending batches. Whenever a worker is replaced, `dispatch` sends those again.
"""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from surefeed._base import seeds
from surefeed._batches import stream
from surefeed._batches.spec import BatchRequest, BatchResult, Cursor, EpochConfig, Reading
from surefeed._config import LoaderConfig
from surefeed._executors.ladder import Ladder, OneKey, StartState
from surefeed._executors.protocol import Executor, Fault, Leftovers, Rung, Usage
from surefeed._executors.watch import StallTimer
from surefeed._pictures import library
from surefeed._position.order import Order
from surefeed._transport.messages import DigestEvery
from surefeed._worker import seeding

Generators = dict[int, bytes | None]  # by worker, the states in which it has left its random generators


class KeptWorkers(NamedTuple):
    """Persistent workers, and what they were told in earlier epochs."""

    ladder: Ladder
    executor: Executor
    config: EpochConfig

    def stop_and_keep_generators(self) -> Generators:
        """End them, and return the generators with which new workers begin the next epoch."""
        generators = self.executor.stop(None).generators
        self.close()
        return _for_next_epoch(generators)

    def close(self) -> None:
        self.executor.close()
        self.ladder.close()


def _for_next_epoch(generators: Generators) -> Generators:
    return {worker: saved and seeding.for_next_epoch(saved) for worker, saved in generators.items()}


class _Place:
    """What is known of one worker's number, whichever process has it at the moment."""

    def __init__(self, cursor: Cursor | None, *, has_history: bool) -> None:
        self.cursor = cursor  # after its latest batch that has arrived
        self.has_history = has_history  # its generators have moved on from their seeds
        self.has_produced = False
        self.seconds = 0.0  # that its batches of this epoch took, and so what a replay would
        self.is_starting = not has_history
        self.old_start = 0
        self.is_successor = False  # it replays what a worker before it has given
        self.config: EpochConfig | None = None  # what its process was last told


class WorkerGroup:
    """Call `start` or `adopt`, and then `begin`. On the last rung, its one worker is the training process."""

    ladder: Ladder
    executor: Executor

    def __init__(self, config: LoaderConfig, start: StartState, order: Order, epoch_config: EpochConfig) -> None:
        self._config, self._start, self._order, self.epoch_config = config, start, order, epoch_config
        self.timer = StallTimer(config.timeout, config.options.stall_warning_seconds)
        self.are_kept = False
        self.is_lent = False  # a later epoch has taken the workers
        self._places: list[_Place] = []
        self._stopped: Generators = {}  # of workers that have ended, until others take over

    def start(self, one_key: OneKey, *, are_rows_planned: bool = False) -> None:
        """Start workers on the dataset as it is now."""
        config = self._config
        self.epoch_config = self.epoch_config._replace(patches=())
        self.ladder = Ladder(
            config.spec, config.workers, self._start, self.timer, config.options.sample_timeout_seconds
        )
        library.load_for_workers()
        try:
            self.executor = self.ladder.for_planned_rows() if are_rows_planned else self.ladder.first(one_key)
        except BaseException:  # passed on
            self.ladder.close()
            raise
        self.is_lent = False

    def adopt(self, kept: KeptWorkers) -> None:
        self.ladder, self.executor, self.are_kept = kept.ladder, kept.executor, True

    # What is known of the workers.

    @property
    def width(self) -> int:
        return self.executor.width

    @property
    def are_processes(self) -> bool:
        return self.ladder.rung != Rung.HERE

    @property
    def has_one_reader(self) -> bool:
        return self.epoch_config.reading.kind == "one" and self.are_processes

    @property
    def have_shares(self) -> bool:
        """Whether several workers read a stream."""
        return not self._order.is_shared and self.width > 1 and not self.has_one_reader

    @property
    def are_starting(self) -> bool:
        return any(place.is_starting for place in self._places)

    def samples_taken(self, worker: int) -> int:
        return (self._places[worker].cursor or Cursor()).samples

    def keeps_place(self, worker: int) -> bool:
        """Say whether a successor would find this worker's place without reading its stream again."""
        place = self._places[worker]
        return not place.has_produced or self._order.can_take_over(place.cursor)

    def all_keep_places(self) -> bool:
        return all(map(self.keeps_place, range(len(self._places))))

    def replay_seconds(self) -> float:
        """Return how long new workers would take to read their streams up to the present places."""
        return max((place.seconds for place in self._places if not self._order.can_take_over(place.cursor)), default=0)

    def usage(self) -> Usage:
        return Usage() if self.is_lent else self.executor.usage()

    # What they are told, and what they say.

    def begin(self, cursors: Sequence[Cursor | None], reading: Reading, generators: Generators) -> None:
        """`generators` are those of persistent workers that had to make way for these."""
        self._places = [_Place(cursor, has_history=self.are_kept) for cursor in cursors]
        is_watched = reading.kind != "unwatched" and not (reading.left_out or reading.kind in ("one", "format 3"))
        self.epoch_config = self.epoch_config._replace(reading=reading, digest_every=int(is_watched))
        for worker in range(self.width):
            self._tell_epoch(worker, generators.get(worker))

    def _tell_epoch(self, worker: int, generators: bytes | None = None, fresh_seed: int | None = None) -> None:
        place = self._places[worker]
        config = self.epoch_config._replace(worker_id=worker, cursor=place.cursor, generators=generators)
        if fresh_seed is not None:
            config = config._replace(fresh_seed=fresh_seed)
        if self.ladder.is_guarded and self.ladder.rung == Rung.FORK:
            config = config._replace(own_errors=frozenset(self._start.own_errors))
        elif self.ladder.is_guarded:
            config = config._replace(own_errors=frozenset())  # so that it logs its generators, should forks return
        config = config._replace(old_start=place.old_start)
        if config.reading.kind == "always alike":  # `seed` would seed the workers anew at different places
            config = config._replace(options=dataclasses.replace(config.options, seed=None))
        place.config = config if self.have_shares else config._replace(sends_tails="")
        self.executor.tell(worker, place.config)

    def grow_to(self, count: int) -> None:
        self.epoch_config = self.epoch_config._replace(num_workers=max(count, self.width))
        for worker in range(self.width, count):
            self.executor.start(worker)
            self._places.append(_Place(None, has_history=False))
            self._tell_epoch(worker)

    def note_started(self, worker: int) -> None:
        self._places[worker].is_starting = False

    def note_result(self, worker: int, request: Callable[[], BatchRequest], result: BatchResult) -> None:
        place = self._places[worker]
        place.has_produced = True
        if result.cursor:
            has_no_state = result.cursor.state is None and result.cursor.ask is None
            if has_no_state and self._order.is_shared and place.cursor and place.cursor.state:
                batch = self.epoch_config.epoch, *request()[1:4]
                result.cursor = place.cursor._replace(replay=(*place.cursor.replay, batch))
            if result.cursor.anchor is None and place.cursor and place.cursor.anchor:
                result.cursor = result.cursor._replace(anchor=place.cursor.anchor)
            place.cursor = result.cursor
            place.seconds += result.fetch_seconds

    def digest_every(self, batches: int) -> None:
        if batches != self.epoch_config.digest_every and self.are_processes and not self.is_lent:
            self.epoch_config = self.epoch_config._replace(digest_every=batches)
            for worker in range(self.width):
                self.executor.tell(worker, DigestEvery(batches))

    def restart(self, reading: Reading, cursors: Sequence[Cursor | None], one_key: OneKey) -> None:
        """Start the successors of stopped workers, which read the stream anew."""
        generators, self._stopped = self._stopped if self.are_kept else {}, {}
        self.executor = self.ladder.open(self.ladder.rung, self.width, one_key)
        self.begin(cursors, reading, generators)

    def is_successor(self, worker: int) -> bool:
        return self._places[worker].is_successor

    def try_other_start(self, worker: int) -> bool:
        """Prepare another way to replay a state of format 3. Returns False if none is left to try."""
        place = self._places[worker]
        if not place.cursor or not place.cursor.has_old_check or place.old_start + 1 == len(stream.STARTS):
            return False
        place.old_start, place.has_produced = place.old_start + 1, False
        return True

    # Successors.

    def replace(self, worker: int) -> None:
        self._hand_over(worker, self.executor.start(worker))

    def _hand_over(self, worker: int, generators: bytes | None) -> None:
        """Tell a successor where to go on. It continues its predecessor's draws if it can, and never repeats them."""
        place = self._places[worker]
        place.is_starting = self.are_processes
        cursor = place.cursor
        if place.has_produced and cursor and cursor.anchor and not cursor.is_trusted and not cursor.ended:
            # Nobody has asked us to rely on the stream's own state. So it is replayed, and checked by its samples.
            place.cursor, place.is_successor = cursor._replace(state=None), True
            self._tell_epoch(worker, None if cursor.anchor.state else generators)
            return
        if self._config.options.seed is not None or not (place.has_produced or place.has_history):
            first = place.config
            self._tell_epoch(worker, first and first.generators, first and first.fresh_seed)
        elif generators or not self._order.can_take_over(place.cursor):
            self._tell_epoch(worker, generators)
        else:
            self._tell_epoch(worker, fresh_seed=seeds.derive(b"restart", int.from_bytes(os.urandom(8), "little")))

    def stop(self, cause: Fault | None) -> Leftovers | None:
        """End all workers, so that others can take over. Returns None if they have ended already."""
        if self._stopped:
            return None
        left = self.executor.stop(cause)
        self._stopped = left.generators
        return left

    def open(self, rung: Rung, one_key: OneKey, *, may_be_stuck: bool) -> None:
        """Start the successors of stopped workers on a rung. Raises CannotShip."""
        if rung == Rung.HERE and self.have_shares:
            self._places[0].cursor = None  # the training process reads the whole stream, from its start
        width = max(self.width, self.epoch_config.num_workers)
        self.executor = self.ladder.open(rung, width, one_key, may_be_stuck=may_be_stuck)

    def start_from_today(self, one_key: OneKey) -> None:
        """Start the successors of stopped persistent workers, which could not take on the dataset's changes."""
        self.ladder.close()
        self._stopped = _for_next_epoch(self._stopped)
        self.start(one_key)

    def take_over(self) -> bool:
        """Tell the successors where to go on. Returns whether batches must be dealt out among them anew."""
        generators, self._stopped = self._stopped, {}
        has_new_places = self.width != len(self._places) or not self.are_processes
        if has_new_places:
            first = None if self._order.is_shared else self._places[0].cursor
            self._places = [_Place(first, has_history=self.are_processes) for _ in range(self.width)]
        for worker in range(self.width):
            self._hand_over(worker, generators.get(worker))
        return has_new_places

    # The end.

    def rest(self) -> bool:
        """Tell the workers that the epoch is over. Returns whether they can be kept for the next one."""
        if self.is_lent or not self.are_processes:
            return False
        self.executor.rest()
        return True

    def lend(self) -> KeptWorkers | None:
        """Give the workers to a later epoch."""
        if self.is_lent or not self.are_processes:
            return None
        self.is_lent = True
        return KeptWorkers(self.ladder, self.executor, self.epoch_config)

    def close(self, *, at_once: bool) -> None:
        if self.is_lent:
            return
        try:
            self.executor.close(at_once=at_once)
        finally:
            self.ladder.close()
