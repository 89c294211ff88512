"""Log records go to the training process, whose handlers then write them. The dataset's own stay in the worker."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

_HEARD = "surefeed_heard"
PlacedHandler = tuple[str, int, logging.Handler]  # its logger's name, and its place among that logger's handlers


def capture_logging() -> tuple[int, dict[str, tuple[Any, ...]]]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    found = {}
    for name, logger in loggers.items():
        if isinstance(logger, logging.Logger):
            levels = [h.level for h in logger.handlers if not isinstance(h, logging.NullHandler)]
            if not name or logger.handlers or logger.level or logger.disabled or not logger.propagate:
                handled = min(levels, default=logging.CRITICAL + 1) if logger.handlers else None
                found[name] = logger.level, logger.propagate, logger.disabled, handled
    return logging.root.manager.disable, found


class _Forward(logging.Handler):
    """Hands records to the training process, whose own handlers then write them."""

    def __init__(self, logger: str, level: int, send: Callable[[str, Any], None]) -> None:
        super().__init__(level)
        self.heard_here: set[int] = set()  # the places of the logger's handlers that this process has itself
        self._logger, self._forward = logger, send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # fills in the message and the text of any exception
            fields = {
                k: v if type(v) in (int, float, str, bool, type(None)) else repr(v) for k, v in vars(record).items()
            }
            fields |= {"msg": record.message, "args": None, "exc_info": None, _HEARD: self.heard_here}
            self._forward(self._logger, fields)
        except Exception:  # as every handler does: logging reports it
            self.handleError(record)


def forward_logging(found: tuple[int, dict[str, Any]], send: Callable[[str, Any], None]) -> None:
    for name, (level, propagate, disabled, handled) in found[1].items():
        logger = logging.getLogger(name)
        if logger.level != level:  # setting a level goes through all loggers, to clear what they have cached
            logger.setLevel(level)
        logger.propagate, logger.disabled = propagate, disabled
        logger.handlers[:] = [] if handled is None else [_Forward(name, handled, send)]
    if logging.root.manager.disable != found[0]:
        logging.disable(found[0])


def handlers_where(matches: Callable[[logging.Handler], bool]) -> list[PlacedHandler]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return [
        (name, place, handler)
        for name, logger in loggers.items()
        for place, handler in enumerate(getattr(logger, "handlers", ()))
        if matches(handler)
    ]


def keep_here(handlers: Iterable[PlacedHandler]) -> None:
    """Let these handlers get their records here, and not in the training process. Call `forward_logging` first."""
    for name, place, handler in handlers:
        logger = logging.getLogger(name)
        for forwarder in logger.handlers:
            if isinstance(forwarder, _Forward):
                forwarder.heard_here.add(place)
        logger.addHandler(handler)


def handle_log(logger: str, fields: dict[str, Any]) -> None:
    heard = fields.pop(_HEARD)
    record = logging.makeLogRecord(fields)
    for place, handler in enumerate(logging.getLogger(logger).handlers):
        if record.levelno >= handler.level and place not in heard:
            handler.handle(record)
