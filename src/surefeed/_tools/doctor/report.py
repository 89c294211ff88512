"""What the doctor prints."""

import sys
import textwrap

_SCREEN_COLUMNS = 100


class Findings:
    def __init__(self) -> None:
        self.rows: list[tuple[str, str]] = []
        self.faults: list[str] = []
        self.paste = self.verdict = ""

    def fault(self, text: str) -> None:
        if text not in self.faults:
            self.faults.append(text)

    def __str__(self) -> str:
        rows = [*self.rows, *(("FAULT", text) for text in self.faults)]
        rows += [("faults", "no fault found")] * (not self.faults)
        rows += [("verdict", self.verdict)] * bool(self.verdict)
        lines = []
        for title, text in rows:
            parts = [textwrap.wrap(line, _SCREEN_COLUMNS - 10) for line in text.splitlines()]
            lines += [f"{'' if i else title:<10}{line}" for i, line in enumerate(sum(parts, [])[:16])]  # noqa: RUF017
        return "\n".join(lines + [f"{'use':<10}{self.paste}"] * bool(self.paste))


class ProgressBar:
    """A bar on standard error: redrawn on a terminal, a line for each step elsewhere."""

    def __init__(self) -> None:
        self._redraws = sys.stderr.isatty()

    def show(self, fraction: float, what: str) -> None:
        line = f"[{'#' * round(20 * fraction):<20}] {fraction:4.0%} {what}"
        print(f"\r\x1b[K{line}" if self._redraws else line, end="\n" * (not self._redraws), file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._redraws:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
