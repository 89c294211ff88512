"""The command line: `surefeed run` and `surefeed doctor`."""

import argparse
import decimal
import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from surefeed._base.options import SUMMARY, with_flags


def _at_least(minimum: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {minimum}, not {text!r}")
        return int(text)

    return convert


def _seconds(text: str) -> float | None:
    if text.strip().lower() == "none":
        return None
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, or 'none', not {text!r}")


def _workers(text: str) -> int | str:
    return "auto" if text.strip().lower() == "auto" else _at_least(0)(text)


def _number(text: str) -> int:
    """Parse a number, which may be written as 4e9."""
    try:
        value = decimal.Decimal(text)
        if value == int(value):
            return int(value)
    except (ArithmeticError, ValueError):
        pass
    raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")


_FLAGS: tuple[tuple[str, Callable[[str], Any] | None, str], ...] = (
    ("seed", _number, "the same batches for any number of workers, and exact resume under frameworks"),
    ("num_workers", _workers, "a number or 'auto', in place of each loader's own"),
    ("max_retries", _at_least(0), "tries more for a sample whose storage fails for a moment (default 0)"),
    ("sample_timeout_seconds", _seconds, "replace a worker that is stuck this long on a sample"),
    ("max_worker_bytes", lambda text: _at_least(1)(str(_number(text))), "replace a worker that grows past this"),
    ("refill_skipped", None, "fill the place of a skipped sample, so that batches stay whole"),
    ("concurrency", _at_least(1), "samples in flight in each worker (default 1)"),
    ("max_skipped_samples", _at_least(0), "failing samples left out in each epoch (default 0)"),
    ("max_restarts", _at_least(0), "dead workers replaced in each epoch (default 3)"),
    ("stall_warning_seconds", _seconds, "say where workers are after this long, or 'none' (default 60)"),
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="surefeed", description="Run a PyTorch script on surefeed's loader.")
    parser.add_argument("--version", action="store_true", help="show the version")
    commands = parser.add_subparsers(dest="command")
    run = commands.add_parser("run", help="run a script, with every torch DataLoader on surefeed")
    for name, convert, text in _FLAGS:
        spellings = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))
        how: dict[str, Any] = {"type": convert, "metavar": "N"} if convert else {"action": "store_true"}
        run.add_argument(*spellings, default=argparse.SUPPRESS, help=text, **how)
    text = "with --no-optimize, the dataset's own code runs for every sample"
    run.add_argument("--optimize", action=argparse.BooleanOptionalAction, default=argparse.SUPPRESS, help=text)
    run.add_argument("--quiet", action="store_true", help="print no line about each loader at the end")
    doctor = commands.add_parser("doctor", help="compare a script's loader under torch and surefeed, and advise")
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    doctor.add_argument("--loader", type=_at_least(1), metavar="N", help="try the Nth loader that the script builds")
    doctor.add_argument("--scan", action="store_true", help="load every sample, and list the bad ones in a CSV file")
    doctor.add_argument("--output", metavar="FILE", default="surefeed-scan.csv", help="that file (default %(default)s)")
    doctor.add_argument("--trace", metavar="FILE", help="write a timeline that Perfetto opens")
    for command in (run, doctor):
        command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
        command.add_argument("script", nargs=argparse.REMAINDER, help="the script, and its own arguments")
    return parser


def main() -> NoReturn:
    parser = _parser()
    given = parser.parse_args()
    if given.version:
        print(importlib.metadata.version("surefeed"))
        sys.exit(0)
    words = [*(given.module or ()), *given.script] if given.command else []
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        parser.error(f"name a script, as in: surefeed {given.command or 'run'} train.py")
    if given.module is None and not os.path.exists(words[0]):
        parser.error(f"can't find the script {words[0]!r}. For a module, put -m before its name.")
    if given.command == "doctor":
        named = given.trace, given.output if given.scan else None
        files = [os.path.abspath(os.path.expanduser(path)) if path else None for path in named]
        for path in filter(None, files):
            if not os.path.isdir(os.path.dirname(path)):
                parser.error(f"the folder of {path!r} does not exist")
            if os.path.isdir(path) or not os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK):
                parser.error(f"can't write a file at {path!r}")
        from surefeed._cli.doctor import Request, examine_script

        sys.exit(examine_script(words, given.module is not None, Request(given.loader, files[0], files[1], given.json)))
    environment = with_flags(
        {name: getattr(given, name) for name in ("optimize", *(flag[0] for flag in _FLAGS)) if name in given}
    )
    environment[SUMMARY] = "" if given.quiet else "1"
    line = [sys.executable, *_interpreter_flags(), *(["-m"] if given.module else []), *words]
    if sys.platform == "win32":
        sys.exit(subprocess.call(line, env=environment))
    os.execve(sys.executable, line, environment)


def _interpreter_flags() -> list[str]:
    """Return the flags that Python was started with, as in torchrun's `python -u -m surefeed`."""
    before = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    return before[:-1] if before[-1:] == ["-m"] else []
