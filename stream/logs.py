import logging
import time


class Throttle:
    """Logs a recurring warning at most once in a while, with the number of repeats in between."""

    def __init__(self, log: logging.Logger, interval_s: float = 30.0) -> None:
        self._log, self._interval_s = log, interval_s
        self._kinds: dict[str, tuple[float, int]] = {}

    def warning(self, kind: str, message: str) -> None:
        due, skipped = self._kinds.get(kind, (0.0, 0))
        if time.monotonic() < due:
            self._kinds[kind] = (due, skipped + 1)
            return
        self._kinds[kind] = (time.monotonic() + self._interval_s, 0)
        # A message can quote a request, and must not be able to fake a line of the log.
        line = message if message.isprintable() else ascii(message)
        self._log.warning("%s: %s%s", kind, line, f" (and {skipped} more)" if skipped else "")
