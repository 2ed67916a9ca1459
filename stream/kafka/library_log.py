"""The log of librdkafka."""

import logging

from rankstream.stream.telemetry.logs import Throttle


class _LibraryLog:
    """librdkafka repeats an error at each reconnection. It shows only where logging is set up."""

    def __init__(self) -> None:
        logger = logging.getLogger("rankstream.librdkafka")
        logger.addHandler(logging.NullHandler())
        self._throttle = Throttle(logger)

    def log(self, level: int, template: str, facility: str, client: str, text: str) -> None:
        if level >= logging.ERROR:
            self._throttle.warning(f"kafka_{facility.lower()}", text.partition("]: ")[2] or text)


library_log = _LibraryLog()
