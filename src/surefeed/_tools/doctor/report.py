"""What the doctor prints."""

import sys
import textwrap

_TEXT_COLUMNS = 90
_MOST_LINES = 16  # of one finding


class Findings:
    def __init__(self) -> None:
        self._rows: list[tuple[str, str]] = []
        self.faults: list[str] = []
        self._arguments = self._verdict = ""

    def add(self, title: str, text: str) -> None:
        self._rows.append((title, text))

    def fault(self, text: str) -> None:
        if text not in self.faults:
            self.faults.append(text)

    def recommend(self, arguments: str) -> None:
        """These were the fastest, and are printed for the user to paste."""
        self._arguments = arguments

    def conclude(self, limit: str, verdict: str) -> None:
        self._verdict = verdict
        if limit in ("model", "sampler"):  # no other arguments would help
            self._arguments = ""

    def __str__(self) -> str:
        faults = [("FAULT", text) for text in self.faults] or [("faults", "no fault found")]
        lines = []
        for title, text in (*self._rows, *faults, ("verdict", self._verdict), ("use", self._arguments)):
            wrapped = [part for line in text.splitlines() for part in textwrap.wrap(line, _TEXT_COLUMNS)]
            lines += [f"{'' if place else title:<10}{part}" for place, part in enumerate(wrapped[:_MOST_LINES])]
        return "\n".join(lines)


class ProgressBar:
    """A bar on standard error: redrawn on a terminal, a line for each step elsewhere."""

    def __init__(self) -> None:
        self._redraws = sys.stderr.isatty()

    def show(self, fraction: float, what: str) -> None:
        line = f"[{'#' * round(20 * fraction):<20}] {fraction:4.0%} {what}"
        if self._redraws:
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._redraws:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
