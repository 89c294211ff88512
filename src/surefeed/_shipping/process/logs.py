"""Log records go to the training process, whose handlers then write them."""

import logging
from collections.abc import Callable
from typing import Any


def capture() -> tuple[int, dict[str, tuple[Any, ...]]]:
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
        self._logger, self._forward = logger, send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # fills in the message and the text of any exception
            fields = {
                k: v if type(v) in (int, float, str, bool, type(None)) else repr(v) for k, v in vars(record).items()
            }
            self._forward(self._logger, fields | {"msg": record.message, "args": None, "exc_info": None})
        except Exception:  # as every handler does: logging reports it
            self.handleError(record)


def forward(found: tuple[int, dict[str, Any]], send: Callable[[str, Any], None]) -> None:
    for name, (level, propagate, disabled, handled) in found[1].items():
        logger = logging.getLogger(name)
        logger.level, logger.propagate, logger.disabled = level, propagate, disabled
        logger.handlers[:] = [] if handled is None else [_Forward(name, handled, send)]
    logging.disable(found[0])  # also clears the loggers' cached levels


def handle_log(logger: str, fields: dict[str, Any]) -> None:
    record = logging.makeLogRecord(fields)
    for handler in logging.getLogger(logger).handlers:
        if record.levelno >= handler.level:
            handler.handle(record)
