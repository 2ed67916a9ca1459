"""A worker's log: one line a record, whatever the record quotes, with repeats held back."""

import logging
import time
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

LogFormat = Literal["json", "text"]


def facts(event: str, **others: Any) -> dict[str, Any]:
    """The fields of a JSON record, for a logging call's `extra`."""
    return {"facts": {"event": event, **others}}


class _Formatter(logging.Formatter):
    def __init__(self, form: LogFormat) -> None:
        super().__init__()
        self._form = form

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = record.getMessage()
        if record.exc_info:
            message += "\n" + self.formatException(record.exc_info)
        if self._form == "text":
            # A message can quote a request, and must not be able to fake a line of the log.
            return f"{moment} {record.levelname} {message if message.isprintable() else repr(message)[1:-1]}"
        fields = {"time": moment, "level": record.levelname.lower(), "logger": record.name, "pid": record.process}
        fields["message"] = message.encode(errors="backslashreplace").decode()
        return msgspec.json.encode(fields | getattr(record, "facts", {"event": "other"})).decode()


def configure(form: LogFormat) -> None:
    """Send this process's log to standard error, in this format."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(form))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("rankstream").setLevel(logging.INFO)
    logging.captureWarnings(True)


class Throttle:
    """A log that writes a recurring warning at most once in a while, with the number of repeats in between."""

    def __init__(self, log: logging.Logger, interval_s: float = 30.0) -> None:
        self._log, self._interval_s = log, interval_s
        self._events: dict[str, tuple[float, int]] = {}

    def warning(self, event: str, message: str) -> None:
        """Log a warning, unless one of this event was logged lately."""
        due, skipped = self._events.get(event, (0.0, 0))
        if time.monotonic() < due:
            self._events[event] = (due, skipped + 1)
            return
        self._events[event] = (time.monotonic() + self._interval_s, 0)
        more = f" (and {skipped} more)" if skipped else ""
        self._log.warning("%s: %s%s", event, message, more, extra=facts(event, repeats=skipped))
