"""The `symwin` logger, which the native module writes to."""

import logging

_logger = logging.getLogger("symwin")
_stderr = logging.StreamHandler()
_stderr.setFormatter(logging.Formatter("symwin: %(message)s"))


def configure(level: int) -> None:
    """Applies the level that SYMWIN_LOG sets."""
    _logger.setLevel(level)


def emit(level: int, message: str) -> None:
    """Logs a message. It goes to standard error if the program has set up no handler."""
    if _logger.hasHandlers():
        _logger.log(level, "%s", message)
    elif _logger.isEnabledFor(level):
        _stderr.handle(logging.makeLogRecord({"msg": message, "levelno": level}))
