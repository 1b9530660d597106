"""The log on standard error, which COLDFOLD_LOG enables."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from coldfold.cli.output import escape_text
from coldfold_common.errors import UsageError


class _Formatter(logging.Formatter):
    """Formats a record as one line. JSON includes the fields passed as `extra={"fields": {...}}`."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": timestamp.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(entry | getattr(record, "fields", {}))
        return escape_text(" ".join(value for name, value in entry.items() if name != "logger"))


def start_logging() -> None:
    """Install the handler for the format that COLDFOLD_LOG names, if it is set."""
    log_format = os.environ.get("COLDFOLD_LOG", "").lower()
    if not log_format:
        # Without a handler, py4j's logging.exception prints a traceback when a Spark job is stopped.
        logging.root.addHandler(logging.NullHandler())
        return
    if log_format not in ("json", "text"):
        raise UsageError(f"COLDFOLD_LOG is {log_format!r}: use json or text")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=log_format == "json"))
    handler.addFilter(lambda record: not (record.exc_info and record.exc_info[0] is KeyboardInterrupt))
    logging.root.addHandler(handler)
    logging.captureWarnings(True)
    log = logging.getLogger("coldfold")
    log.setLevel(logging.INFO)
    sys.excepthook = lambda *error: log.critical("crashed", exc_info=error)
