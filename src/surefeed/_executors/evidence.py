"""What a fork would get wrong in silence, or is certain to crash on. All else is left to the ladder."""

import collections
import dis
import io
import os
import stat
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from surefeed._base import integrations
from surefeed._base.processes import collector_paused
from surefeed._batches.spec import DatasetSpec
from surefeed._objects import origins, reach
from surefeed._objects.parts import attributes_of
from surefeed._objects.reach import Reached, facts_of, functions_in, loaded_names, nested_code, steps_of
from surefeed._worker import stream_reader
from surefeed._worker.inheritance import LostThreads, frames_of_other_threads
from surefeed._worker.template import Guard

# Find a file that every sample writes anew and then reads, which workers would take from each other in silence.
#
# Compiled libraries write such files unseen, so this goes by the code. It only keeps the loading in the training
# process, and so a wrong guess costs speed and never data.

_MEMBERS = ("LOAD_ATTR", "LOAD_METHOD")
_WRITERS = frozenset("save imwrite savez savetxt to_csv write_videofile export copyfile".split())
_LOOKS_FIRST = frozenset("exists isfile is_file flock lockf FileLock replace rename".split())


def _fixed_name(steps: list[dis.Instruction], at: int) -> tuple[str, int] | None:
    """If a global, a text or a chain of attributes of `self` is loaded here, return it, and where that ends."""
    first = steps[at]
    is_fixed = first.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or loaded_names(first) == ("self",)
    if not is_fixed and not (first.opname == "LOAD_CONST" and isinstance(first.argval, str)):
        return None
    end = at + 1
    while end < len(steps) and steps[end].opname in _MEMBERS:
        end += 1
    return ".".join(str(step.argval) for step in steps[at:end]), end


def scratch_file(functions: Iterable[types.FunctionType]) -> str | None:
    """Return the expression for one file that this code writes anew from its start and then reads, if there is one."""
    codes = [code for function in functions for code in nested_code(function.__code__)]
    names = {name for code in codes for name in code.co_names}
    if not names.isdisjoint(_LOOKS_FIRST):  # it fills a cache, or takes turns
        return None
    uses: list[tuple[str, list[dis.Instruction], int, int]] = []
    for steps in map(steps_of, codes):
        uses += [
            (found[0], steps, at, found[1]) for at in range(1, len(steps) - 1) if (found := _fixed_name(steps, at))
        ]
    written = [name for use in uses if (name := _rewritten(*use, writes="write" in names))]
    for name in written:
        is_read = any(text.startswith(f"{name}.read") for text, *_ in uses)
        plain_uses = sum(text in (name, f"{name}.name") for text, *_ in uses)
        is_passed_on = plain_uses > sum(each == name for each in written) or any(t == f"{name}.name" for t, *_ in uses)
        if is_read or is_passed_on:
            return name
    return None


def _rewritten(text: str, steps: list[dis.Instruction], start: int, end: int, *, writes: bool) -> str | None:
    """Return the file that this use of a fixed name empties or writes from its start."""
    owner, _, method = text.rpartition(".")
    following = steps[end] if end < len(steps) else steps[-1]
    is_constant = following.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    if method in ("truncate", "write_bytes", "write_text"):
        return owner
    if method == "seek" and is_constant and following.argval == 0 and "CALL" in steps[end + 1].opname and writes:
        return owner
    callee = steps[start - 1].argval
    if callee == "open" and is_constant and str(following.argval).startswith("w"):
        return text.removesuffix(".name")
    is_whole_argument = "CALL" in following.opname or following.opname.startswith(("LOAD_FAST", "LOAD_GLOBAL"))
    return text.removesuffix(".name") if isinstance(callee, str) and callee in _WRITERS and is_whole_argument else None


# All the evidence about one dataset.

_READING = frozenset("recv recv_bytes recv_into recvfrom recvmsg read readline readinto makefile".split())
_NOTICES_A_FORK = frozenset(("getpid", "current_process", "is_alive"))
_THREAD_SIGNALS = (("queue", "Queue"), ("queue", "SimpleQueue"), ("threading", "Condition"), ("threading", "Event"))
_PIPE = ("multiprocessing.connection", "Connection")
_THREAD_POOL = ("concurrent.futures.thread", "ThreadPoolExecutor")
_PROCESS_POOL = ("concurrent.futures.process", "ProcessPoolExecutor")
_EVENT_LOOP = ("asyncio", "BaseEventLoop")
_POOLS = (_THREAD_POOL, _PROCESS_POOL, _EVENT_LOOP, ("multiprocessing.pool", "Pool"))


class Evidence(NamedTuple):
    """Each text names an attribute and says what is wrong with it."""

    for_fresh: str | None = None  # it crashes in a fork, and a fresh worker can make it anew
    for_none: str | None = None  # workers of any kind would give wrong data, in silence
    shares_memory: bool = False  # the loop may steer the dataset while workers run


def _imported(*classes: tuple[str, str]) -> tuple[type, ...]:
    """Return those of these classes whose modules are imported. No object can be of the others."""
    found = [getattr(sys.modules.get(module), name, None) for module, name in classes]
    return tuple(each for each in found if isinstance(each, type))


def _is(thing: Any, *classes: tuple[str, str]) -> bool:
    """Do as `isinstance` does, but import nothing and ask nothing of a proxy."""
    return issubclass(type(thing), _imported(*classes))


def _named(path: str, thing: Any) -> str:
    return f"{path} ({reach.describe(thing)})"


def crashes_in_fork(objects: Any) -> str | None:
    """Name the first of these (path, object) that a fork is certain to crash on."""
    for path, thing in objects:
        if integrations.library_of(str(type(thing).__module__)).crashes_in_fork:
            return f"{_named(path, thing)} does not survive a fork"
    return None


def gather(spec: DatasetSpec, num_workers: int) -> Evidence:
    reached = spec.reached
    for_none = _read_once(spec) or _served_by_thread(spec) or (_scratch_file(spec) if num_workers > 1 else None)
    return Evidence(crashes_in_fork(reached.first_of_each_class), for_none, _shares_memory(reached))


def _read_once(spec: DatasetSpec) -> str | None:
    is_stream = spec.kind == "stream"
    found = [
        (path, file)
        for path, file in spec.reached.where(lambda kind: kind in (io.FileIO, io.BufferedReader, io.TextIOWrapper))
        if not file.closed and not file.seekable() and file.readable()
        if is_stream or file not in (sys.stdin, sys.__stdin__)
    ]
    if is_stream and threading.active_count() > 1:
        found += spec.reached.of_kind(_imported(*_THREAD_SIGNALS[:2]))
    if not found:
        return None
    return f"{_named(*found[0])} can be read by one process only. Open it in __iter__ or in worker_init_fn"


def _served_by_thread(spec: DatasetSpec) -> str | None:
    """Name something through which loading a sample hands work to a living thread, or waits for one."""
    if threading.active_count() == 1:
        return None
    reached = spec.reached
    starts_own = not {"Thread", "start"}.isdisjoint(reach.names_in_code(spec.worker_init_fn))
    if starts_own or not _NOTICES_A_FORK.isdisjoint(reached.loading_names):
        return None
    waits = not {"sleep", "wait"}.isdisjoint(reached.loading_names)
    paths = {id(thing): path for path, thing in reached.objects}
    for thread, frames in frames_of_other_threads():
        if thread is threading.main_thread() or not any(map(_is_own_frame, frames)):
            continue
        for frame in filter(_is_own_frame, frames):
            for thing in _used_by(frame):
                path = paths.get(id(thing), "")
                is_mailbox = waits and type(thing) in (dict, list, collections.deque)
                if path and reached.is_used(path) and (is_mailbox or _is(thing, *_THREAD_SIGNALS)):
                    return (
                        f"{_named(path, thing)} is served by the thread {thread.name!r}, which a worker would not "
                        "have. Start it in worker_init_fn, or keep it in a surefeed.PerWorker"
                    )
    return None


def _is_own_frame(frame: types.FrameType) -> bool:
    return origins.is_own_name(frame.f_globals.get("__name__"))


def _used_by(frame: types.FrameType) -> Iterator[Any]:
    """Yield a frame's variables, the globals that its code names, and the attributes of those that it names."""
    facts = facts_of(frame.f_code)
    with collector_paused():
        values = [*dict(frame.f_locals).values(), *map(frame.f_globals.get, facts.globals)]
    yield from values
    for attributes in map(attributes_of, values):
        yield from (attributes[name] for name in facts.names if name in attributes)


def _scratch_file(spec: DatasetSpec) -> str | None:
    reached = spec.reached
    name = scratch_file(reached.loading_functions)
    if name is None or any(stream_reader.locks(reached)):
        return None
    facts = [facts_of(function.__code__) for function in reached.loading_functions]
    made_in_worker = {each for found in facts for each in found.stored_attributes | found.stored_globals}
    if not (made_in_worker | reach.names_in_code(spec.worker_init_fn)).isdisjoint(name.split(".")):
        return None
    parts = [thing for path, thing in reached.objects if reach.last_name(path) == name.rpartition(".")[2]]
    if any(
        isinstance(thing, (io.BytesIO, io.StringIO, property)) or hasattr(type(thing), "__surefeed_opaque__")
        for thing in parts
    ):
        return None
    return (
        f"{name.replace('self.', 'dataset.', 1)} is one scratch file that each sample writes anew, so workers would "
        "read each other's. Make the file in __getitem__, or keep it in a surefeed.PerWorker"
    )


def _shares_memory(reached: Reached) -> bool:
    packages = {"multiprocessing", "mmap", "_ctypes"}
    if reached.where(lambda kind: any(str(base.__module__).partition(".")[0] in packages for base in kind.__mro__)):
        return True
    return any(_is_shared(thing) for _, thing in reached.of_kind((torch.Tensor, np.ndarray)))


def _is_shared(array: Any) -> bool:
    if isinstance(array, torch.Tensor):
        return bool(array.layout == torch.strided and not array.is_nested and array.is_cpu and array.is_shared())
    root = array
    while isinstance(root, np.ndarray):
        root = root.base
    return root is not None and array.flags.writeable and (not isinstance(root, torch.Tensor) or root.is_shared())


def guard_for(spec: DatasetSpec, num_workers: int) -> Guard:
    """Return what forked workers must not use, beside the connections that every fork is kept off."""
    pools = [thing for _, thing in spec.reached.of_kind(_imported(*_POOLS)) if _has_threads(thing)]
    return Guard(lambda: _read_for_answers(spec) if num_workers > 1 else {}, pools, LostThreads.of_this_process())


def answering_pipe(spec: DatasetSpec) -> str | None:
    """Return the path of a `multiprocessing` pipe that the dataset reads from. Fresh workers would share it too."""
    paths = set(_read_for_answers(spec).values())
    return next((path for path, _ in spec.reached.of_kind(_imported(_PIPE)) if path in paths), None)


def _has_threads(pool: Any) -> bool:
    if _is(pool, _THREAD_POOL):
        return bool(pool._threads) and not pool._shutdown
    if _is(pool, _PROCESS_POOL):
        return bool(pool._processes)
    if _is(pool, _EVENT_LOOP):
        return bool(pool.is_running())
    return True  # a `multiprocessing` pool starts its threads when it is made


def _read_for_answers(spec: DatasetSpec) -> dict[int, str]:
    """Return the pipes, sockets and terminals that the dataset reads from, with those that it asks through."""
    reached = spec.reached
    found = {fd: path for path, fd in _channels(reached)}
    if not found or "get_worker_info" in reached.loading_names:  # each worker may have one of its own
        return {}
    names = set(reached.loading_names)
    holders = {path.rpartition(".")[0] for path in found.values()}
    for path, holder in reached.objects:
        if path in holders and not origins.is_own_class(type(holder)) and path != "dataset":  # a library's client
            methods = [each for member in vars(type(holder)).values() for each in functions_in(member)]
            names.update(name for method in methods for name in facts_of(method.__code__).names)
    if names.isdisjoint(_READING):
        return {}
    chosen_by_init = reach.names_in_code(spec.worker_init_fn)
    return {fd: path for fd, path in found.items() if reach.last_name(path) in names - chosen_by_init}


def _channels(reached: Reached) -> Iterator[tuple[str, int]]:
    yield from ((path, pipe.fileno()) for path, pipe in reached.of_kind(_imported(_PIPE)) if not pipe.closed)
    sockets = reached.of_kind(_imported(("socket", "socket")))
    yield from ((path, each.fileno()) for path, each in sockets if each.fileno() >= 0)
    named = {name for function in reached.loading_functions for name in facts_of(function.__code__).descriptor_names}
    for path, thing in reached.objects if named else ():
        numbers = {f"{path}.{name}": value for name, value in attributes_of(thing).items()}
        if type(thing) is types.FunctionType and origins.is_own_function(thing):
            numbers = {name: thing.__globals__.get(name) for name in facts_of(thing.__code__).globals}
        yield from ((at, fd) for at, fd in numbers.items() if reach.last_name(at) in named and _is_channel(fd))


def _is_channel(number: Any) -> bool:
    try:
        return type(number) is int and number > 2 and not stat.S_ISREG(os.fstat(number).st_mode)
    except (OSError, OverflowError):  # it is no descriptor
        return False
