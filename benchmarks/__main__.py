"""Run benchmarks, each section in a process of its own, and print their tables."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import publish

SECTIONS = (
    "wild",
    "recipes",
    "photographs",
    "jobs",
    "throughput",
    "tuned",
    "cached",
    "ranks",
    "bookkeeping",
    "startup",
    "waiting",
    "pauses",
    "verdicts",
    "shards",
    "arrays",
    "windows",
    "cluster",
    "gpu",
)
ON_REQUEST = ("soak", "full_shape")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: {', '.join(SECTIONS)}; also: {', '.join(ON_REQUEST)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="only the tables whose title holds this, or one of a|b")
    parser.add_argument("--publish", action="store_true", help="rewrite the published tables and the chart")
    parser.add_argument("--into", help=argparse.SUPPRESS)

    given = parser.parse_args()
    if unknown := set(given.sections) - {*SECTIONS, *ON_REQUEST}:
        parser.error(f"no such section: {', '.join(unknown)}")
    if given.into:
        from . import measure

        if given.sections[0] not in ("wild", "recipes", "photographs"):  # those run as users run them
            os.environ["OMP_NUM_THREADS"] = "1"  # for peers whose workers don't limit torch's threads themselves
        measure.REPEATS, measure.ONLY, measure.PUBLISH = given.repeats, given.only, given.publish
        with open(given.into, "w") as file:
            for table in importlib.import_module(f"benchmarks.{given.sections[0]}").run():
                print(table, flush=True)
                print(table, file=file)
        return
    for section in given.sections or SECTIONS:
        with tempfile.NamedTemporaryFile() as file:
            options = ["--repeats", str(given.repeats), "--only", given.only, *["--publish"] * given.publish]
            subprocess.run([sys.executable, "-m", "benchmarks", section, "--into", file.name, *options], check=True)
            if given.publish and not given.only:
                publish.replace_tables(section, Path(file.name).read_text())


if __name__ == "__main__":
    main()
