"""The file that gets the audits of a server with no Kafka."""

import logging
import mmap
import os
from collections import deque
from pathlib import Path

import msgspec

from rankstream.stream.telemetry.logs import facts

log = logging.getLogger(__name__)


class AuditFile:
    """JSON Lines that only ever holds whole lines. Those that the disk has no room for wait in memory."""

    def __init__(self, path: Path) -> None:
        self.trouble: str | None = None
        """The reason that lines are waiting, if some are."""
        self._path, self._waiting = path, deque[bytes]()
        self._file = path.open("ab", buffering=0)
        if path.is_file() and (size := path.stat().st_size):
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                end = content.rfind(b"\n") + 1
                is_torn = end < size and not _is_json(content[end:])
            if is_torn:
                log.warning("removing the torn last line of %s", path, extra=facts("torn_line"))
                self._file.truncate(end)
            elif end < size:
                self.append(b"")

    def append(self, line: bytes) -> None:
        """Write a line, or keep it until there is room."""
        self._waiting.append(line + b"\n")
        if not self.trouble:
            self.flush()

    def flush(self) -> None:
        """Write the lines that wait, as far as there is room."""
        try:
            while self._waiting:
                self._write(self._waiting[0])
                self._waiting.popleft()
        except OSError as error:
            trouble = f"cannot write the audits to {self._path}: {error.strerror}"
            if not self.trouble:
                log.error("%s; answering 503 until it works again", trouble, extra=facts("write_failed"))
            self.trouble = trouble
            return
        if self.trouble:
            log.info("%s accepts writes again", self._path, extra=facts("writable"))
        self.trouble = None

    def close(self) -> None:
        """Write what can be written, and log how many lines are lost."""
        self.flush()
        if self._waiting:
            log.error("%d audits are lost: %s", len(self._waiting), self.trouble, extra=facts("write_failed"))
        self._file.close()

    def _write(self, line: bytes) -> None:
        written = 0
        try:
            while written < len(line):
                written += self._file.write(line[written:])
        except OSError:
            if written:
                self._file.truncate(os.fstat(self._file.fileno()).st_size - written)
            raise


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except msgspec.DecodeError:
        return False
    return True
