"""The daemon's log: one line of logfmt for each entry, on stderr."""

import logging
import os
import sys

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

_PRIORITIES = {"critical": 2, "error": 3, "warning": 4, "info": 6}  # syslog's


def configure_logs() -> None:
    logfmt = structlog.processors.LogfmtRenderer(key_order=["time", "level", "event"], drop_missing=True)

    def for_journal(logger: WrappedLogger, level: str, entry: EventDict) -> str:
        return f"<{_PRIORITIES[level]}>{logfmt(logger, level, entry)}"

    stamp = structlog.processors.TimeStamper("iso", key="time")
    processors: list[Processor] = (
        [for_journal] if _goes_to_journal() else [stamp, structlog.processors.add_log_level, logfmt]
    )
    structlog.configure(
        processors=[_without_traceback, *processors],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Wordless()], force=True)
    logging.captureWarnings(True)


def _goes_to_journal() -> bool:
    """As systemd.exec(5) prescribes, because the variable is inherited past a redirection."""
    stream = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def _without_traceback(_logger: WrappedLogger, _level: str, entry: EventDict) -> EventDict:
    entry.pop("exc_info", None)
    return entry


class _Wordless(logging.Handler):
    """A library's own words may quote an address, a URL or a login, so only their place is logged."""

    def emit(self, record: logging.LogRecord) -> None:
        facts = {"logger": record.name, "where": f"{record.filename}:{record.lineno}"}
        if record.exc_info and record.exc_info[0]:
            facts["error"] = record.exc_info[0].__name__
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        structlog.get_logger().log(level, "a library reported a problem", **facts)
