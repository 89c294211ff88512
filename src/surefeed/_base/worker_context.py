"""What a worker offers to code that the user's own code calls, and that can therefore be passed nothing.

`default_collate` inside a `collate_fn` is such code. Everything else is given what it needs.
"""

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np

Allocator = Callable[[int], "np.ndarray | None"]


class WorkerContext(Protocol):
    def allocate(self, size: int) -> "np.ndarray | None":
        """Shared bytes for a large part of the batch in the making. None means: use ordinary memory."""

    def ask(self, kind: str, subject: Any) -> Any:
        """Something of the training process that was not shipped."""

    def warn(self, text: str) -> None:
        """Have the training process, whose filters judge it, give this LoaderWarning once."""


_current: WorkerContext | None = None


def enter(context: WorkerContext | None) -> None:
    global _current
    _current = context


def current() -> WorkerContext | None:
    """None outside a worker."""
    return _current


def allocator() -> Allocator | None:
    return _current.allocate if _current else None


def ask(kind: str, subject: Any) -> Any:
    if _current is None:
        raise RuntimeError(f"Only a worker can ask the training process for {subject!r:.200}.")
    return _current.ask(kind, subject)


# True while a sample is loaded only to compare a fresh worker with the training process.
is_checking = contextvars.ContextVar("is_checking", default=False)
