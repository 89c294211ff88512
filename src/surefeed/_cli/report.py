"""What the doctor prints."""

import json
import sys
import textwrap
from typing import Any

_TEXT_COLUMNS = 90
_MOST_LINES = 16  # of one finding


def _as_text(line: str) -> str:
    """Escape a terminal's control codes, which a file's name may hold."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


class Findings:
    def __init__(self) -> None:
        self._rows: list[tuple[str, str]] = []
        self.faults: list[str] = []
        self.facts: dict[str, Any] = {}  # those that a program may want as numbers
        self.advice = ""

    def add(self, title: str, text: str | None) -> None:
        if text and (title, text) not in self._rows:
            self._rows.append((title, text))

    def add_speeds(self, readings: dict[str, Any]) -> None:
        names = ("samples_per_second", "first_batch_seconds", "added_bytes")
        found = {way: [getattr(reading, name) for name in names] for way, reading in readings.items()}
        lines = [f"{'':<22}{'samples/s':>11}{'first batch':>13}{'memory':>12}"]
        lines += [
            f"{way:<22}{rate:>11,.0f}{wait:>11.2f} s{size / 1e6:>9,.0f} MB" for way, (rate, wait, size) in found.items()
        ]
        self.add("speed", "\n".join(lines))
        self.facts["speed"] = {way: dict(zip(names, figures)) for way, figures in found.items()}

    def fault(self, text: str) -> None:
        if text not in self.faults:
            self.faults.append(text)

    def as_json(self) -> str:
        rows = {
            title.replace(" ", "_"): "\n".join(text for each, text in self._rows if each == title)
            for title, _ in self._rows
        }
        return json.dumps(rows | self.facts | {"faults": self.faults, "advice": self.advice}, indent=2)

    def __str__(self) -> str:
        faults = [("FAULT", text) for text in self.faults] or [("faults", "no fault found")]
        lines = []
        for title, text in (*self._rows, *faults, ("change", self.advice)):
            wrapped = [part for line in text.split("\n") for part in textwrap.wrap(_as_text(line), _TEXT_COLUMNS)]
            lines += [f"{'' if place else title:<10}{part}" for place, part in enumerate(wrapped[:_MOST_LINES])]
        return "\n".join(lines)


def show_step(what: str) -> None:
    print(f"surefeed doctor: {what}", file=sys.stderr, flush=True)
