"""What four workers cost with a large dataset."""

from collections.abc import Iterator

from . import measure
from .startup import in_new_program

DATASETS = ("almost nothing", "2 GB array", "2 GB tensor", "2 GB memory map", "130,000 tuples", "1,300,000 tuples")


def run() -> Iterator[str]:
    rows = []
    for data in filter(measure.wanted, DATASETS):
        found = measure.interleaved(
            {k: lambda k=k, data=data: in_new_program(k, data, 4) for k in ("surefeed", "fork")}, 1
        )
        rows += [
            [data, kind, *(measure.number(figure.median) for figure in figures)] for kind, figures in found.items()
        ]
    header = ["dataset holds", "workers", "first epoch's start (s)", "later starts (s)", "most memory added (MB)"]
    yield measure.table("Four workers on a large dataset", header, rows)
