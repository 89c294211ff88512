"""Read, set and seed random generators: single ones, and the three global ones."""

import hashlib
import random
import struct
import sys
import threading
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from surefeed._base.integrations import Integration

# Read, set and seed a random generator of any of the usual kinds.

GENERATORS = (random.Random, np.random.Generator, np.random.BitGenerator, np.random.RandomState, torch.Generator)
_WITH_BITS = (np.random.Generator, np.random.BitGenerator)


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def state_check(generator: Any) -> int:
    """Return a checksum of a generator's state."""
    if isinstance(generator, torch.Generator):
        return zlib.crc32(generator.get_state().numpy().data)
    if isinstance(generator, random.Random):
        return zlib.crc32(array("Q", random.Random.getstate(generator)[1]))
    return zlib.crc32(repr(generator_state(generator)).encode())


def draw(generator: torch.Generator | None = None) -> int:
    """Draw a seed as torch's loader does, from this generator or from torch's global one."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def seed_generator(generator: Any, number: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(number)
    elif isinstance(generator, random.Random):
        random.Random.seed(generator, number)
    elif isinstance(generator, _WITH_BITS):
        _bits_of(generator).state = type(_bits_of(generator))(number).state
    else:
        generator.set_state(np.random.RandomState(type(generator._bit_generator)(number)).get_state(legacy=False))


def generator_state(generator: Any) -> Any:
    """Return the state of any of GENERATORS, in lists, dicts, strings and numbers."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, random.Random):
        version, words, gauss = random.Random.getstate(generator)
        return [version, array("Q", words).tobytes().hex(), gauss]
    if isinstance(generator, _WITH_BITS):
        return _plain(_bits_of(generator).state)
    return _plain(generator.get_state(legacy=False))


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        random.Random.setstate(generator, (state[0], tuple(array("Q", bytes.fromhex(state[1]))), state[2]))
    elif isinstance(generator, _WITH_BITS):
        _bits_of(generator).state = _arrays(state)
    else:
        generator.set_state(_arrays(state))


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(value) for name, value in state.items()}
    if isinstance(state, np.ndarray):
        return [state.dtype.str, state.tobytes().hex()]
    return ["int", hex(state)] if isinstance(state, int) else state


def _arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _arrays(value) for name, value in state.items()}
    if isinstance(state, list):
        return int(state[1], 16) if state[0] == "int" else np.frombuffer(bytearray.fromhex(state[1]), state[0])
    return state


class States:
    """The states of some generators at one moment. Two are equal if none of those has been drawn from in between."""

    def __init__(self, generators: Iterable[Any]) -> None:
        self._generators = list(generators)
        self._states = [generator_state(each) for each in self._generators]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, States) and self._states == other._states

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states):
            set_generator_state(generator, state)


def global_generators() -> dict[str, Any]:
    """Return the objects behind `torch.rand`, `numpy.random.rand` and `random.random`."""
    return {
        "torch": torch.default_generator,
        "numpy": np.random.get_state.__self__,  # type: ignore[attr-defined]
        "random": random.getstate.__self__,  # type: ignore[attr-defined]
    }


# Seeds of the three global generators: torch's, NumPy's and `random`'s.
#
# The derivations for `seed=n` are frozen: checkpoints and users' results depend on them.

_MASK = (1 << 64) - 1
_THREE_SEEDS = struct.Struct("<QIQ")


def _digest(purpose: bytes, seed: int, epoch: int, position: int, rest: bytes) -> bytes:
    data = struct.pack("<QQQ", seed & _MASK, epoch & _MASK, position & _MASK) + rest
    return hashlib.blake2b(data, digest_size=20, person=purpose).digest()


def derive(purpose: bytes, seed: int, epoch: int = 0, position: int = 0) -> int:
    """Return a 62-bit number that depends on every argument."""
    return int.from_bytes(_digest(purpose, seed, epoch, position, b"")[:8], "little") >> 2


def workers_seed(seed: int, epoch: int, rank: int) -> int:
    """Return what stands for torch's base seed."""
    return derive(b"workers", seed, epoch, rank)


def key_bytes(key: Any) -> bytes:
    """Return the same bytes for the same indices, be they ints, NumPy's or torch's, in any process."""
    if type(key) is list:
        try:
            return array("q", key).tobytes()
        except (TypeError, OverflowError):
            pass
    if isinstance(key, (np.ndarray, np.generic, torch.Tensor)):
        return key_bytes(key.tolist())
    if isinstance(key, (list, tuple, range)):
        return b"".join(map(key_bytes, key))
    if isinstance(key, dict):
        return key_bytes(list(key.items()))
    if isinstance(key, int) and abs(key) < 1 << 63:
        return struct.pack("<q", key)
    text = str(key)
    return (type(key).__name__ if " at 0x" in text else text).encode(errors="replace") + b"\0"


def seed_batch(seed: int, epoch: int, position: int, identity: bytes, rank_seeds: Sequence[int] | None = None) -> None:
    """Seed the global generators for a batch. With `rank_seeds`, ranks that were seeded alike draw alike."""
    for_torch, for_numpy, for_random = _THREE_SEEDS.unpack(_digest(b"batch", seed, epoch, position, identity))
    if rank_seeds:
        for_torch, for_numpy, for_random = map(derive, [b"rank"] * 3, (for_torch, for_numpy, for_random), rank_seeds)
        for_numpy &= 0xFFFFFFFF
    torch.default_generator.manual_seed(for_torch >> 1)  # torch.manual_seed would seed CUDA's too
    np.random.seed(for_numpy)
    random.seed(for_random)


def seed_held(generators: Iterable[tuple[str, Any]], seed: int, epoch: int, position: int, identity: bytes) -> None:
    """Seed a dataset's own generators. Each comes with a name, which keeps it apart from the others."""
    for name, generator in generators:
        digest = _digest(b"held", seed, epoch, position, identity + name.encode(errors="replace"))
        seed_generator(generator, int.from_bytes(digest[:8], "little") >> 1)


def seed_libraries(libraries: Iterable[Integration], seed: int, epoch: int, position: int, identity: bytes) -> None:
    """Seed the generators that compiled libraries keep for themselves."""
    for library in libraries:
        library.seed(int.from_bytes(_digest(b"library", seed, epoch, position, identity)[:4], "little") >> 1)


def rewinder(held: Iterable[Any] = ()) -> Callable[[], None]:
    """Return a function that puts the global generators, and these, back as they are now."""
    state, own = global_state(), States(held)

    def rewind() -> None:
        set_global_state(state)
        own.restore()

    return rewind


@contextmanager
def _without_stacks() -> Iterator[None]:
    """Turn tracebacks off. For each kind of device, `manual_seed` would read every source file in the stack."""
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        yield
    finally:
        if limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = limit


def seed_worker(base_seed: int, worker_id: int) -> None:
    """Seed as torch's worker does."""
    random.seed(base_seed + worker_id)
    with _without_stacks():
        torch.manual_seed(base_seed + worker_id)  # every device's generator, once that device is used
    entropy = [worker_id, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


def global_state() -> tuple[Any, Any, Any]:
    return torch.default_generator.get_state(), np.random.get_state(legacy=False), random.getstate()


def set_global_state(state: tuple[Any, ...]) -> None:
    torch.default_generator.set_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])


def fingerprint() -> tuple[Any, ...]:
    """Return a value that compares equal until one of the global generators is drawn from.

    The seeds of samplers are derived from it, so its form is frozen.
    """
    for_torch, for_numpy, for_random = global_state()
    return for_torch.numpy().tobytes(), _flat(for_numpy), for_random


def _flat(state: Any) -> Any:
    if isinstance(state, dict):
        return [_flat(value) for value in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


@contextmanager
def preserved(held: Iterable[Any] = ()) -> Iterator[None]:
    """Put the global generators, and these, back afterwards.

    On any thread but the main one, the program may have drawn meanwhile. The global generators then go on
    from a new state, which follows from the one that they had, and nothing is drawn twice.
    """
    rewind = rewinder(held)
    try:
        yield
    finally:
        rewind()
        if threading.current_thread() is not threading.main_thread():
            for generator in global_generators().values():
                move_on(generator)


def move_on(generator: Any) -> None:
    """Give a generator a new state, which follows from the one that it has."""
    seed_generator(generator, derive(b"move on", state_check(generator)))
