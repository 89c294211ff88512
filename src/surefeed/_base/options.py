"""The checks of arguments, and the options that torch's loader does not have."""

import dataclasses
import functools
import json
import numbers
import operator
import os
from collections.abc import Callable
from typing import Any

from surefeed._base import system
from surefeed._base.errors import PACKAGE

# Checks that the public classes share for their arguments.


def whole_number(name: str, value: Any, minimum: int | None = 0) -> int:
    """Return `value` as an int. NumPy and torch integers pass; floats and bools don't."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def byte_count(name: str, value: Any, minimum: int = 0) -> int:
    """Return the value as an int, as `whole_number` does. A whole float such as 256e6 passes too."""
    return whole_number(name, int(value) if isinstance(value, float) and value % 1 == 0 else value, minimum)


def is_word(value: Any, word: str) -> bool:
    return isinstance(value, str) and value.strip().lower() == word


# The arguments that torch's loader does not have. Each is declared here once, with its default and its check.

MAX_CONCURRENCY = 8192

# A check gets an option's name and the value that the user gave. It returns the value in its usual form.
Check = Callable[[str, Any], Any]


def _option(default: Any, check: Check) -> Any:
    return dataclasses.field(default=default, metadata={"check": check})


def _or_none(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _concurrency(name: str, value: Any) -> int:
    count = whole_number(name, value, 1)
    if count > MAX_CONCURRENCY:
        raise ValueError(f"{name} can be at most {MAX_CONCURRENCY} for each worker, not {count}")
    return count


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or None, not {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be above 0, not {value}. None turns it off.")
    return float(value)


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _stop(name: str, value: Any) -> str:
    if not is_word(value, "stop"):
        raise ValueError(f'{name} must be "stop" or None, not {value!r}')
    return "stop"


def _cluster(name: str, value: Any) -> Any:
    if not hasattr(value, "actor_options"):
        raise TypeError(f"{name} must be a surefeed.RayCluster or None, not {value!r}")
    return value


def _device(name: str, given: Any) -> Any:
    # Ray's actors pass options on, and must not import torch for that.
    import torch

    from surefeed._base import cuda, torch_internals

    if isinstance(given, numbers.Integral):
        given = f"{torch_internals.accelerator() or 'cuda'}:{whole_number(name, given)}"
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


@dataclasses.dataclass(frozen=True)
class Options:
    """A loader's own options, checked. They travel whole, from the constructor to each worker."""

    seed: int | None = _option(None, _or_none(functools.partial(whole_number, minimum=None)))
    concurrency: int = _option(1, _concurrency)
    device: Any = _option(None, _or_none(_device))
    max_skipped_samples: int = _option(0, whole_number)
    max_restarts: int = _option(3, whole_number)
    stall_warning_seconds: float | None = _option(60.0, _or_none(_seconds))
    cluster: Any = _option(None, _or_none(_cluster))
    max_worker_bytes: int | None = _option(None, _or_none(functools.partial(byte_count, minimum=1)))
    refill_skipped: bool = _option(False, _flag)
    max_retries: int = _option(0, whole_number)
    sample_timeout_seconds: float | None = _option(None, _or_none(_seconds))
    uneven_ranks: Any = _option(None, _or_none(_stop))
    optimize: bool = _option(True, _flag)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, field.metadata["check"](field.name, getattr(self, field.name)))

    def for_workers(self) -> "Options":
        """Return the options without those that mean something in the training process only."""
        if self.device is None and self.cluster is None:
            return self
        return dataclasses.replace(self, device=None, cluster=None)


NAMES = tuple(field.name for field in dataclasses.fields(Options))


# The environment through which `surefeed run` gives its flags to a script and to all that it starts.

VARIABLE = "SUREFEED_INSTALL"
SUMMARY = "SUREFEED_SUMMARY"  # whether each loader gets a line at the end


_STARTUP = os.path.join(PACKAGE, "_cli", "startup")


def with_flags(given: dict[str, Any]) -> dict[str, str]:
    folders = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    path = os.pathsep.join(dict.fromkeys([_STARTUP, *folders]))
    secret = {"PYTHONHASHSEED": system.new_hash_seed()}  # one that workers can share
    return {**secret, **os.environ, "PYTHONPATH": path, VARIABLE: json.dumps(flags() | given)}


def flags() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(VARIABLE) or "{}"))
