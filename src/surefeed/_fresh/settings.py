"""The settings of a process that a fork would inherit and a fresh worker would not."""

import contextlib
import locale
import multiprocessing
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from surefeed._base import torch_internals
from surefeed._transport.logs import capture_logging, forward_logging

# Where unset, each worker gets its share of the cores, so that pools don't multiply past them.
SHARED_POOLS = ("OPENCV_FOR_THREADS_NUM", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS", "DASK_NUM_WORKERS")
_LIMITS = ("NOFILE", "AS", "DATA", "STACK", "CORE", "NPROC", "MEMLOCK", "CPU", "FSIZE")

# (library, read, write). One is carried only where the training process has loaded the library.
_OF_LIBRARIES: dict[str, tuple[str, Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    "csv": ("csv", lambda csv: csv.field_size_limit(), lambda csv, limit: csv.field_size_limit(limit)),
    "dialects": (
        "csv",
        lambda csv: _dialects(csv),
        lambda csv, all: [csv.register_dialect(n, **d) for n, d in all.items()],
    ),
    "decimal": ("decimal", lambda decimal: decimal.getcontext().copy(), lambda d, c: d.setcontext(c)),
    "dtype": ("torch", lambda t: t.get_default_dtype(), lambda t, dtype: t.set_default_dtype(dtype)),
    "grad": ("torch", lambda t: t.is_grad_enabled(), lambda t, mode: t.set_grad_enabled(mode)),
    "autocast": (
        "torch",
        lambda t: (t.is_autocast_enabled("cpu"), t.get_autocast_dtype("cpu")),
        lambda _, on: _autocast(*on),
    ),
    "tensor printing": (
        "torch",
        lambda _: torch_internals.print_options(),
        lambda t, options: t.set_printoptions(**options),
    ),
    "mkldnn": ("torch", lambda t: t.backends.mkldnn.enabled, lambda t, on: setattr(t.backends.mkldnn, "enabled", on)),
    "denormals": ("torch", lambda _: sys.float_info.min / 2 == 0, lambda t, flush: t.set_flush_denormal(flush)),
    "matmul": (
        "torch",
        lambda t: t.get_float32_matmul_precision(),
        lambda t, precision: t.set_float32_matmul_precision(precision),
    ),
    "deterministic": (
        "torch",
        lambda t: (t.are_deterministic_algorithms_enabled(), t.is_deterministic_algorithms_warn_only_enabled()),
        lambda t, modes: torch_internals.set_deterministic(*modes),
    ),
    "sharing": (
        "torch.multiprocessing",
        lambda mp: mp.get_sharing_strategy(),
        lambda mp, strategy: mp.set_sharing_strategy(strategy),
    ),
    "float errors": ("numpy", lambda np: np.geterr(), lambda np, modes: np.seterr(**modes)),
    "printing": (
        "numpy",
        lambda np: {k: v for k, v in np.get_printoptions().items() if k not in ("formatter", "override_repr")},
        lambda np, options: np.set_printoptions(**options),
    ),
    "bit generator": (
        "numpy.random",
        lambda r: type(r.get_bit_generator()),
        lambda r, kind: r.set_bit_generator(kind()),
    ),
    "calendar": ("calendar", lambda c: c.firstweekday(), lambda c, day: c.setfirstweekday(day)),
    "digits": ("sys", lambda s: s.get_int_max_str_digits(), lambda s, limit: s.set_int_max_str_digits(limit)),
    "socket": ("socket", lambda s: s.getdefaulttimeout(), lambda s, seconds: s.setdefaulttimeout(seconds)),
    "recursion": ("sys", lambda s: s.getrecursionlimit(), lambda s, limit: s.setrecursionlimit(limit)),
}


def _autocast(enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)


def _dialects(csv: Any) -> dict[str, dict[str, Any]]:
    found = {name: csv.get_dialect(name) for name in csv.list_dialects()}
    return {name: {key: getattr(it, key) for key in dir(it) if key[0] != "_"} for name, it in found.items()}


def _umask() -> int:
    with contextlib.suppress(OSError, TypeError), open("/proc/self/status") as status:
        return int(re.search(r"Umask:\s*(\d+)", status.read())[1], 8)  # type: ignore[index]
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _each(categories: Any) -> tuple[type, ...]:
    return categories if isinstance(categories, tuple) else (categories,)


def capture(environment_names: Iterable[str] | None) -> dict[str, Any]:
    """Return this process's settings. For another machine, name the environment variables that may travel."""
    found: dict[str, Any] = {
        "path": list(sys.path),
        "argv": list(sys.argv),
        "warnings": [(*f[:2], c.__module__, c.__qualname__, *f[3:]) for f in warnings.filters for c in _each(f[2])],
        "logging": capture_logging(),
        "locale": locale.setlocale(locale.LC_ALL),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "libraries": {},
    }
    for key, (name, read, _) in _OF_LIBRARIES.items():
        with contextlib.suppress(KeyError, RuntimeError, AttributeError):  # an older version lacks it
            found["libraries"][key] = read(sys.modules[name])
    with contextlib.suppress(OSError):
        found["folder"] = os.getcwd()
    if torch_internals.is_distributed():
        found["rank"] = (*torch_internals.rank_and_world(), str(torch.distributed.get_backend()))
    if environment_names is not None:
        found["some variables"] = {name: os.environ[name] for name in environment_names if name in os.environ}
        return found
    import resource

    tracker = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None)
    found["machine"] = {
        "environment": dict(os.environ),
        "affinity": os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
        "limits": {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}")) for name in _LIMITS},
        "priority": os.getpriority(os.PRIO_PROCESS, 0),
        "umask": _umask(),
        "key": bytes(multiprocessing.current_process().authkey),
        "operators": sorted(torch.ops.loaded_libraries),
        "tracker": getattr(tracker, "_fd", None),
    }
    return found


def apply(found: dict[str, Any], defaults: dict[str, str], forward_log: Callable[[str, Any], None]) -> None:
    """`defaults` are environment variables that hold unless the training process has set them."""
    sys.argv[:] = found["argv"]
    if machine := found.get("machine"):
        _apply_to_machine(machine, defaults)
        sys.path[:] = found["path"]
        if "folder" in found:
            os.chdir(found["folder"])
    else:
        os.environ.update(defaults | dict(os.environ) | found["some variables"])
        sys.path += [folder for folder in found["path"] if folder not in sys.path]
        with contextlib.suppress(OSError, KeyError):
            os.chdir(found["folder"])
    sys.path_importer_cache.pop("", None)
    time.tzset()
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_ALL, found["locale"])
    multiprocessing.set_start_method(found["start method"], force=True)
    for key, value in found["libraries"].items():
        name, read, write = _OF_LIBRARIES[key]
        __import__(name)
        if read(sys.modules[name]) != value:
            write(sys.modules[name], value)
    if "rank" in found:
        torch_internals.pose_as_rank(*found["rank"])
    warnings.resetwarnings()
    warnings.filters[:] = [(*f[:2], _category(*f[2:4]), *f[4:]) for f in found["warnings"]]  # type: ignore[index]
    forward_logging(found["logging"], forward_log)


def _apply_to_machine(machine: dict[str, Any], defaults: dict[str, str]) -> None:
    import resource

    environment = defaults | machine["environment"]
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
    if machine["affinity"]:
        os.sched_setaffinity(0, machine["affinity"])
    for name, limits in machine["limits"].items():
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), limits)
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, machine["priority"])
    os.umask(machine["umask"])
    multiprocessing.current_process().authkey = machine["key"]
    for path in set(machine["operators"]) - torch.ops.loaded_libraries:
        with contextlib.suppress(OSError):
            if not re.search("(site|dist)-packages", path):  # a library loads its own
                torch.ops.load_library(path)


class _ByName(type):
    def __subclasscheck__(cls, other: type) -> bool:
        return any((b.__module__, b.__qualname__) == (cls.__module__, cls.__qualname__) for b in other.__mro__)


def _category(module: str, qualname: str) -> type:
    """Return a stand-in for a warning's class, so that a filter does not import the library that defines it."""
    return _ByName(qualname, (Warning,), {"__module__": module, "__qualname__": qualname})
