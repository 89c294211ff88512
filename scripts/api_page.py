"""Write docs/api.md from the docstrings, so that it can be read in a checkout. A test checks that it is current."""

import ast
import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import surefeed

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
_HEAD = "# API reference\n\nThese names and `surefeed.__version__` are public, and nothing else is.\n"


def _signature(name: str, function: Any) -> str:
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return f"`{name}{bare}`"


def _text(thing: Any) -> str:
    """Return a docstring as Markdown, with its arguments as a list."""
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(thing.__doc__ or "")).replace("Args:\n", "")
    text = re.sub(r"(^ {4}\S.*\n)(?=\S)", r"\1\n", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}(\*{0,2}\w+):", r"- `\1`:", text, flags=re.MULTILINE)


def _fields(kind: type) -> Iterator[str]:
    body = ast.parse(inspect.getsource(inspect.getmodule(kind.as_dict))).body
    members = next(node for node in body if getattr(node, "name", "") == kind.__name__).body
    for field, following in itertools.pairwise(members):
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
            yield f"- `{field.target.id}`: {following.value.value}"


def page() -> str:
    parts = [_HEAD]
    for name in surefeed.__all__:
        thing = getattr(surefeed, name)
        is_called = name != "Stats" and not (isinstance(thing, type) and issubclass(thing, BaseException))
        function = thing.__init__ if isinstance(thing, type) else thing
        parts += [f"## {name}\n", *[_signature(name, function) + "\n"] * is_called, _text(thing) + "\n"]
        parts += ["\n".join(_fields(thing)) + "\n"] if name == "Stats" else []
        for member in vars(thing) if isinstance(thing, type) else ():
            method = getattr(thing, member, None)
            if not member.startswith("_") and inspect.isroutine(method) and method.__doc__:
                parts.append(f"**{_signature(f'.{member}', method)}** {_text(method)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
