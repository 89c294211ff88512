"""What a function's code refers to, nested functions included."""

import dis
import functools
import types
from typing import Any, NamedTuple

_DESCRIPTOR_CALLS = frozenset("read readv pread preadv write writev pwrite lseek fstat fdopen dup".split())
_CALLS = ("CALL", "PRECALL", "CALL_FUNCTION")


class Facts(NamedTuple):
    globals: frozenset[str]
    names: frozenset[str]  # globals, attributes and imported names alike
    strings: frozenset[str]
    stored_attributes: frozenset[str]
    stored_globals: frozenset[str]
    imports: frozenset[tuple[int, str]]  # (level, module)
    iterated: frozenset[str]  # globals and attributes whose order a loop or `list` reads
    identified: frozenset[str]  # globals and attributes that stand to the right of an `is`
    descriptor_names: frozenset[str]  # of what is given to os.pread and its kin as a descriptor


@functools.lru_cache(maxsize=1 << 10)
def steps_of(code: types.CodeType) -> list[dis.Instruction]:
    """Return the code's instructions, without those that only serve the next one."""
    return [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]


def loaded_names(step: dis.Instruction) -> tuple[Any, ...]:
    """Return the variables or the attribute that an instruction reads. Python 3.13 has some that read two."""
    if "LOAD_" not in step.opname or step.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_CLOSURE"):
        return ()
    return step.argval if type(step.argval) is tuple else (step.argval,)


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    """Return this code, and that of the functions and comprehensions within it."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [code, *(each for constant in inner for each in nested_code(constant))]


@functools.lru_cache(maxsize=1 << 14)
def facts_of(code: types.CodeType) -> Facts:
    found: dict[str, set[Any]] = {field: set() for field in Facts._fields}
    found["names"].update(code.co_names)
    steps = steps_of(code)
    for at, step in enumerate(steps):
        operation, name = step.opname, step.argval
        if operation == "GET_ITER" or (operation in _CALLS and step.arg == 1 and _lists(steps, at)):
            found["iterated"].add(str(steps[at - 1].argval))
        if operation in ("LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"):
            found["globals"].add(name)
        elif operation == "IS_OP" and steps[at - 1].opname in ("LOAD_ATTR", "LOAD_GLOBAL"):
            found["identified"].add(steps[at - 1].argval)
        elif operation == "STORE_GLOBAL":
            found["stored_globals"].add(name)
        elif operation == "STORE_ATTR":
            found["stored_attributes"].add(name)
        elif operation == "IMPORT_NAME":
            found["imports"].add((steps[at - 2].argval, name))
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and name in _DESCRIPTOR_CALLS and steps[at - 1].argval == "os":
            found["descriptor_names"].update(_first_argument(steps[at + 1 :]))
    for constant in code.co_consts:
        if isinstance(constant, str):
            found["strings"].add(constant)
        elif isinstance(constant, types.CodeType):
            for field, values in facts_of(constant)._asdict().items():
                found[field].update(values)
    return Facts(*map(frozenset, found.values()))  # type: ignore[arg-type]


def _lists(steps: list[dis.Instruction], call: int) -> bool:
    """Whether this is a call such as `list(self.names)`."""
    at = call - 1
    while at > 1 and steps[at].opname == "LOAD_ATTR":
        at -= 1
    return steps[at - 1].opname == "LOAD_GLOBAL" and steps[at - 1].argval in ("list", "tuple", "enumerate", "iter")


def _first_argument(steps: list[dis.Instruction]) -> list[str]:
    """The last name in `a.b.c`. A bare local may hold any attribute, and gives "*"."""
    last = 0
    while last + 1 < len(steps) and steps[last + 1].opname == "LOAD_ATTR":
        last += 1
    if steps[last].opname.startswith("LOAD_FAST"):
        return ["*"]
    return [steps[last].argval] if isinstance(steps[last].argval, str) else []


def functions_in(member: Any) -> list[types.FunctionType]:
    """The plain functions behind a class attribute."""
    kind = type(member)
    if kind is types.FunctionType:
        return [member]
    if kind in (staticmethod, classmethod):
        return functions_in(member.__func__)
    if kind is functools.cached_property:
        return functions_in(member.func)
    if kind is property:
        return [f for part in (member.fget, member.fset, member.fdel) for f in functions_in(part)]
    return []
