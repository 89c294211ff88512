"""Read, set and seed a random generator of any of the four usual kinds."""

import random
import zlib
from array import array
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def state_check(generator: Any) -> int:
    """Return a checksum of a generator's state."""
    if isinstance(generator, torch.Generator):
        return zlib.crc32(generator.get_state().numpy().data)
    if isinstance(generator, random.Random):
        return zlib.crc32(array("Q", random.Random.getstate(generator)[1]))
    return zlib.crc32(repr(generator_state(generator)).encode())


def seed_generator(generator: Any, number: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(number)
    elif isinstance(generator, random.Random):
        random.Random.seed(generator, number)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    else:
        generator.set_state(np.random.RandomState(type(generator._bit_generator)(number)).get_state(legacy=False))


def generator_state(generator: Any) -> Any:
    """The state of any of GENERATORS, in lists, dicts, strings and numbers."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, random.Random):
        version, words, gauss = random.Random.getstate(generator)
        return [version, array("Q", words).tobytes().hex(), gauss]
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    return _plain(generator.get_state(legacy=False))


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        random.Random.setstate(generator, (state[0], tuple(array("Q", bytes.fromhex(state[1]))), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = _arrays(state)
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


def global_generators() -> dict[str, Any]:
    """The objects behind `torch.rand`, `numpy.random.rand` and `random.random`."""
    return {
        "torch": torch.default_generator,
        "numpy": np.random.get_state.__self__,  # type: ignore[attr-defined]
        "random": random.getstate.__self__,  # type: ignore[attr-defined]
    }
