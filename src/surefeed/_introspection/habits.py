"""What the user's code plainly does with its files, its index, its counters and its generators."""

import dis
import functools
import itertools
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from surefeed._introspection import flow
from surefeed._introspection.bytecode import functions_in, nested_code, steps_of

_MEMBERS = ("LOAD_ATTR", "LOAD_METHOD")
_WRITERS = frozenset("save imwrite savez savetxt to_csv write_videofile export copyfile".split())
_LOOKS_FIRST = frozenset("exists isfile is_file flock lockf FileLock replace rename".split())
_SAME_INDEX = ("tolist", "item", "int")  # `index = int(index)` stands for the same sample
_KNOWS_ITS_WORKER = frozenset(("get_worker_info", "num_workers"))
_NO_SHARE = re.compile(r"seed|affinity|\b(print|debug|default_rng|RandomState|Random)\b", re.I)


def _fixed_name(steps: list[dis.Instruction], at: int) -> tuple[str, int] | None:
    """If a global, a text or a chain of attributes of `self` is loaded here, return it, and where that ends."""
    first = steps[at]
    is_fixed = first.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or flow.loaded_names(first) == ("self",)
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


def tables_read_by_index(function: types.FunctionType) -> set[str]:
    """Return the attributes that a `__getitem__` subscripts with its own index, as in `self.paths[index]`."""
    code = function.__code__
    if code.co_argcount < 2:
        return set()
    index, steps = code.co_varnames[1], steps_of(code)
    found: set[str] = set()
    for at, step in enumerate(steps):
        is_conversion = any(earlier.argval in _SAME_INDEX for earlier in steps[max(0, at - 4) : at])
        if step.opname.startswith("STORE_") and step.argval == index and not is_conversion:
            return found
    for at in range(2, len(steps) - 1):
        is_subscript = steps[at + 1].opname == "BINARY_SUBSCR" or steps[at + 1].argrepr == "[]"
        is_cell = steps[at - 1].argval == "iloc"  # the column comes after the row
        if (
            flow.loaded_names(steps[at]) == (index,)
            and steps[at - 1].opname == "LOAD_ATTR"
            and (is_subscript or is_cell)
        ):
            found.add(steps[at - 2 if is_cell else at - 1].argval)
    return found


def uses_id_beyond_seeding(function: Any) -> bool:
    """Say whether a `worker_init_fn` reads its argument, or any `id`, on a line that does more than seed or report."""
    bound = 0
    while type(function) is not types.FunctionType:
        if isinstance(function, functools.partial):
            bound += len(function.args)
            function = function.func
        elif isinstance(function, types.MethodType):
            function, bound = function.__func__, bound + 1
        else:
            return not _NO_SHARE.search(getattr(function, "__name__", ""))
    code = function.__code__
    wanted = {*code.co_varnames[bound : bound + 1], "id"}
    for each in nested_code(code):
        lines: dict[int | None, list[dis.Instruction]] = {}
        for start, end, line in each.co_lines():
            lines.setdefault(line, []).extend(step for step in steps_of(each) if start <= step.offset < end)
        for steps in lines.values():
            reads_id = any(wanted.intersection(flow.loaded_names(step)) for step in steps)
            if reads_id and not any(_NO_SHARE.search(step.argrepr) for step in steps):
                return True
    return False


def counters_of(kind: type, names: frozenset[str]) -> set[str]:
    """Return those of these attributes that a method reads, adds to and sets, outside `for` loops and `__next__`."""
    counted: set[str] = set()
    positions: set[str] = set()
    for function in (each for base in kind.__mro__ for member in vars(base).values() for each in functions_in(member)):
        code = function.__code__
        if function.__name__ == "__init__" or names.isdisjoint(code.co_names):
            continue
        read = {step.argval for step in steps_of(code) if step.opname == "LOAD_ATTR"}
        adds = any("ADD" in step.opname or step.argrepr in ("+", "+=") for step in steps_of(code))
        for step in steps_of(code) if adds else ():
            if step.opname == "STORE_ATTR" and step.argval in names & read:
                in_loop = any(first < step.offset < last for first, last in flow.for_loops(code))
                (positions if in_loop or function.__name__ == "__next__" else counted).add(step.argval)
    return counted - positions


class Use(NamedTuple):
    """One place where a stream's code reads one of its generators."""

    is_per_sample: bool  # the draws go into one sample, after the worker has taken its share
    is_in_loop: bool


class GeneratorUses:
    """Finds out what the code of a stream draws from each of its own generators for."""

    def __init__(self, functions: Iterable[types.FunctionType]) -> None:
        self._codes = [code for function in functions for code in nested_code(function.__code__)]
        self._parents = {
            step.argval: (code, step.offset)
            for code in self._codes
            for step in steps_of(code)
            if isinstance(step.argval, types.CodeType)
        }

    def of(self, name: str) -> list[Use]:
        places = self._reads(name)
        return [Use(self._is_per_sample(code, offset), flow.is_in_loop(code, offset)) for code, offset in places]

    def _reads(self, name: str, codes: list[types.CodeType] | None = None) -> Iterator[tuple[types.CodeType, int]]:
        for code in codes or self._codes:
            for step, following in itertools.pairwise(steps_of(code)):
                if name not in flow.loaded_names(step):
                    continue
                if codes is None and following.opname in ("STORE_FAST", "STORE_DEREF"):  # as in `rng = self.rng`
                    if following.argval != name:
                        yield from self._reads(following.argval, nested_code(code))
                else:
                    yield code, step.offset

    def _is_per_sample(self, code: types.CodeType, offset: int, depth: int = 4) -> bool:
        if not depth:
            return False
        if flow.is_generator(code) and code.co_name != "<genexpr>":
            is_last = code.co_name == "__iter__" or not _KNOWS_ITS_WORKER.isdisjoint(code.co_names)
            return is_last and flow.leads_to_one_yield(code, offset)
        if code.co_name == "__next__":
            return not flow.is_in_loop(code, offset)
        callers = [self._parents[code]] if code in self._parents else list(self._reads(code.co_name))
        if code.co_name == "<genexpr>" and not flow.leads_to_one_yield(code, offset):
            return False
        return bool(callers) and all(
            _is_applied_last(caller, code) or self._is_per_sample(caller, at, depth - 1) for caller, at in callers
        )


def _is_applied_last(caller: types.CodeType, function: types.CodeType) -> bool:
    """Say whether a plain `__iter__` returns `map(function, share)`, or this generator expression."""
    if (
        caller.co_name != "__iter__"
        or flow.is_generator(caller)
        or not {"islice", "sorted"}.isdisjoint(caller.co_names)
    ):
        return False
    if function.co_name != "<genexpr>":
        return "map" in caller.co_names
    made = [step.argval for step in steps_of(caller) if isinstance(step.argval, types.CodeType)]
    return made[-1] is function and "iter" not in caller.co_names
