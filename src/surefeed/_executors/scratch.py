"""Find a file that every sample writes anew and then reads, which workers would take from each other in silence.

Compiled libraries write such files unseen, so this goes by the code. It only keeps the loading in the training
process, and so a wrong guess costs speed and never data.
"""

import dis
import types
from collections.abc import Iterable

from surefeed._introspection.bytecode import loaded_names, nested_code, steps_of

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
