"""The collector, which makes a data directory from the topics.

    DIR/examples/day=2026-12-30/part-N.jsonl.gz   by the request's day in UTC
    DIR/audits/day=2026-12-30/part-N.jsonl.gz     their audits, for replays
    DIR/tables/NAME.collected/part-N.jsonl.gz     every version of a live table's rows
    DIR/.collect/state.db                         the offsets, and the messages whose window is still open

Offsets are committed with the messages that they cover. A part is written before the commit that releases its
messages and counts its number, so after a kill a part with an uncounted number is deleted, and written again.
"""

import hashlib
import logging
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import filelock
import msgspec

from rankstream.features.runtime.live_tables import version_of
from rankstream.models.clock import unix_ms
from rankstream.models.errors import InvalidMessage
from rankstream.models.wire.decoder import decode_map, read_envelope
from rankstream.models.wire.feedback import read_feedback
from rankstream.models.wire.messages import LOAD_TEST_PREFIX, TABLES, Arrival
from rankstream.models.wire.rows import read_key
from rankstream.offline.data.files import DataError, replacing
from rankstream.offline.data.table_history import NO_VERSION, CollectedChange
from rankstream.offline.data.tables import COLLECTED, collected_folder
from rankstream.offline.data.visitors import shared_text
from rankstream.offline.learning import joiner
from rankstream.offline.learning.joiner import HeldMessage, Joined, Windows

log = logging.getLogger(__name__)

Read = Callable[[Mapping[tuple[str, int], int]], Iterable[Arrival]]
"""All that the topics hold now, from these offsets on."""

_DAY_MS = 86_400_000
_UNANSWERED_MS, _REMEMBERED_MS = _DAY_MS, 7 * _DAY_MS
_SETTLE_MS = 2_000
"""For a record's way to its topic, after its time."""
_MESSAGES_A_COMMIT, _BYTES_A_PART = 5_000, 64 * 2**20
_SCHEMA = """
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS offsets (topic TEXT, partition INTEGER, next INTEGER, PRIMARY KEY (topic, partition));
CREATE TABLE IF NOT EXISTS held (request TEXT, kind TEXT, time INTEGER, value BLOB);
CREATE INDEX IF NOT EXISTS held_by_request ON held (request, kind, time);
CREATE TABLE IF NOT EXISTS closed (request BLOB PRIMARY KEY, time INTEGER) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS closed_by_time ON closed (time);
CREATE TABLE IF NOT EXISTS changes (name TEXT, key BLOB, line BLOB);
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value);
CREATE TABLE IF NOT EXISTS forgotten (field TEXT, value BLOB, time INTEGER, PRIMARY KEY (field, value));
"""


def digest(text: str) -> bytes:
    """A short hash of an id or a value, so that the state need not hold it."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=12).digest()


@contextmanager
def open_state(folder: Path, wait_s: float = 600) -> Iterator[sqlite3.Connection]:
    """The collector's database, for one holder at a time. What that has not committed is rolled back."""
    (hidden := folder / ".collect").mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(hidden / "lock", wait_s), closing(sqlite3.connect(hidden / "state.db")) as state:
            state.executescript(_SCHEMA)
            yield state
    except filelock.Timeout:
        raise DataError(f"another `collect` or `forget` is still working in {folder}") from None
    except sqlite3.Error as error:
        raise DataError(f"cannot use {hidden / 'state.db'}: {error}") from None


def collect(
    folder: Path, read: Read, windows: Windows, *, algorithm: str | None = None, flush: bool = False
) -> Counter[str]:
    """One round. An example is written once its longest window has closed, or with `flush` at once."""
    with open_state(folder) as state:
        collector = _Collector(folder, state, windows, algorithm)
        now_ms = unix_ms()
        offsets = {(topic, partition): at for topic, partition, at in state.execute("SELECT * FROM offsets")}
        collector.take(iter(read(offsets)), now_ms)
        collector.write_changes()  # First, so that no example is there without the rows that it read.
        collector.close_windows(now_ms, flush)
        (collector.counts["requests still open"],) = state.execute(
            "SELECT count(DISTINCT request) FROM held"
        ).fetchone()
        return Counter({"examples": collector.counts["examples"], **+collector.counts})


class _Collector:
    def __init__(self, folder: Path, state: sqlite3.Connection, windows: Windows, algorithm: str | None) -> None:
        self.counts: Counter[str] = Counter()
        self._folder, self._state, self._windows, self._only = folder, state, windows, algorithm
        self._facts: dict[str, Any] = dict(state.execute("SELECT * FROM facts"))
        self._forgotten = {(field, value): at for field, value, at in state.execute("SELECT * FROM forgotten")}
        parts = [path for name in ("examples", "audits") for path in (folder / name).glob("day=*/*part-*.jsonl.gz")]
        parts += (folder / "tables").glob(f"*{COLLECTED}/*part-*.jsonl.gz")
        if parts and "parts" not in self._facts:
            raise DataError(
                f"{folder} has collected examples but not their state, so they would double; use a new folder"
            )
        for path in parts:
            if path.name.startswith(".") or int(path.name.partition("-")[2].partition(".")[0]) >= self._facts["parts"]:
                path.unlink()
        if algorithm and self._facts.get("algorithm", algorithm) != algorithm:
            raise DataError(f"{folder} holds the examples of {self._facts['algorithm']}; use another folder")
        self._facts.setdefault("parts", 0)
        self._commit()

    def take(self, arrivals: Iterator[Arrival], now_ms: int) -> None:
        while batch := list(islice(arrivals, _MESSAGES_A_COMMIT)):
            for arrival in batch:
                if arrival.kind.startswith(TABLES):
                    self._hold_change(arrival.kind.removeprefix(TABLES), arrival, arrival.time_ms or now_ms)
                elif (request := self._request_of(arrival)) is not None:
                    self._hold(request, arrival, min(arrival.time_ms or now_ms, unix_ms()))
            ends = {(arrival.topic, arrival.partition): arrival.offset + 1 for arrival in batch}
            self._state.executemany("REPLACE INTO offsets VALUES (?, ?, ?)", [(*at, end) for at, end in ends.items()])
            self._commit()

    def _request_of(self, arrival: Arrival) -> str | None:
        try:
            if arrival.kind == "feedback":
                return str(read_feedback(arrival.value, arrival.time_ms).request)
            if arrival.kind == "responses":
                return str(joiner.responses.decode(arrival.value).id)
            if arrival.kind == "audits":
                return None if (audit := joiner.audits.decode(arrival.value)).shadow else str(audit.id)
            if (request := read_envelope(arrival.value).id) is None:
                raise InvalidMessage("it has no readable id")
        except InvalidMessage as error:
            self.counts[reason := f"unreadable {arrival.kind}"] += 1
            if self.counts[reason] == 1:
                log.warning(
                    "warning: %s, partition %d, offset %d: %r",
                    arrival.topic,
                    arrival.partition,
                    arrival.offset,
                    str(error),
                )
            return None
        return str(request)

    def _hold(self, request: str, arrival: Arrival, time_ms: int) -> None:
        if request.startswith(LOAD_TEST_PREFIX):
            self.counts["requests of load tests"] += arrival.kind == "requests"
        elif self._state.execute("SELECT 1 FROM closed WHERE request = ?", (digest(request),)).fetchone():
            reasons = {"feedback": "feedback after the window", "requests": "requests with an id that was collected"}
            self.counts[reasons.get(arrival.kind, f"repeated {arrival.kind}")] += 1
        else:
            self._state.execute("INSERT INTO held VALUES (?, ?, ?, ?)", (request, arrival.kind, time_ms, arrival.value))

    def _hold_change(self, name: str, arrival: Arrival, time_ms: int) -> None:
        if self._facts.setdefault(arrival.kind, arrival.topic) != arrival.topic:
            self._facts[arrival.kind] = arrival.topic
            line = msgspec.json.encode(CollectedChange("", time_ms, NO_VERSION, clears=True))
            self._state.execute("INSERT INTO changes VALUES (?, NULL, ?)", (name, line))
        try:
            key = str(read_key(arrival.key, 1))
            row = b"" if arrival.value is None else msgspec.json.encode(decode_map(arrival.value))
        except (InvalidMessage, TypeError, ValueError):
            self.counts["unreadable rows"] += 1
            return
        if self._forgotten.get((arrival.kind, digest(key)), 0) < time_ms:
            version = version_of(arrival.partition, arrival.offset)
            line = msgspec.json.encode(
                CollectedChange(key, time_ms, version, True)
                if not row
                else CollectedChange(key, time_ms, version, row=msgspec.Raw(row))
            )
            self._state.execute("INSERT INTO changes VALUES (?, ?, ?)", (name, arrival.key, line))

    def write_changes(self) -> None:
        for (name,) in self._state.execute("SELECT DISTINCT name FROM changes").fetchall():
            with replacing(collected_folder(self._folder, name) / f"part-{self._facts['parts']:08}.jsonl.gz") as file:
                lines = self._state.execute("SELECT line FROM changes WHERE name = ? ORDER BY rowid", (name,))
                while some := lines.fetchmany(_MESSAGES_A_COMMIT):
                    file.write(b"".join(line + b"\n" for (line,) in some))
                    self.counts["changes to live tables"] += len(some)
        self._facts["parts"] += self._state.execute("DELETE FROM changes").rowcount > 0
        self._commit()

    def close_windows(self, now_ms: int, flush: bool) -> None:
        """A request that has no response yet may be in a backlog, so it waits for longer."""
        cutoff = 2**62 if flush else now_ms - self._windows.longest_ms - _SETTLE_MS
        self._state.execute("DROP TABLE IF EXISTS temp.due")
        self._state.execute(
            """CREATE TEMP TABLE due AS SELECT request FROM held GROUP BY request HAVING CASE
                WHEN NOT max(kind = 'requests') THEN min(time) <= :cutoff
                WHEN max(kind = 'responses') THEN min(time) FILTER (WHERE kind = 'responses') <= :cutoff
                ELSE min(time) <= :given_up END
            ORDER BY min(time), request""",
            {"cutoff": cutoff, "given_up": now_ms - max(_UNANSWERED_MS, self._windows.longest_ms)},
        )
        due = self._state.execute("SELECT request FROM due ORDER BY rowid")
        while self._write_part((request for (request,) in due), now_ms):
            pass
        self._state.execute("DELETE FROM closed WHERE time < ?", (now_ms - _REMEMBERED_MS,))
        self._commit()

    def _write_part(self, requests: Iterator[str], now_ms: int) -> bool:
        """False when no request is left."""
        files: dict[str, list[bytes]] = defaultdict(list)
        size = 0
        for request in requests:
            rows = self._state.execute(
                "SELECT kind, time, value FROM held WHERE request = ? ORDER BY time, rowid", (request,)
            )
            messages = list(map(HeldMessage._make, rows))
            self._state.execute("DELETE FROM held WHERE request = ?", (request,))
            if not (joined := joiner.join(messages, self._windows, self._spelt, self.counts)):
                continue
            self._state.execute("INSERT INTO closed VALUES (?, ?)", (digest(request), now_ms))
            if self._is_wanted(joined, messages[0].time_ms):
                self.counts["examples"] += 1
                day = datetime.fromtimestamp(joined.example["timestamp"] / 1000, UTC).strftime("day=%Y-%m-%d")
                for name, line in (("examples", joined.line), ("audits", msgspec.json.encode(joined.audit))):
                    if line != b"null":
                        files[f"{name}/{day}"].append(line + b"\n")
                        size += len(line)
            if size > _BYTES_A_PART:
                break
        for place, lines in files.items():
            with replacing(self._folder / place / f"part-{self._facts['parts']:08}.jsonl.gz") as file:
                file.write(b"".join(lines))
        self._facts["parts"] += bool(files)
        self._commit()
        return size > _BYTES_A_PART

    def _is_wanted(self, joined: Joined, time_ms: int) -> bool:
        name = joined.addressed_to or self._facts.get("algorithm") or self._only
        if self._only and name != self._only:
            self.counts["requests for other algorithms"] += 1
            return False
        if name and (first := self._facts.setdefault("algorithm", name)) != name:
            raise DataError(f"the topics have requests for {first} and for {name}; give each a folder, and --algorithm")
        for field in {field for field, _ in self._forgotten}:
            if any(
                self._forgotten.get((field, digest(value)), 0) >= time_ms for value in values_of(joined.example, field)
            ):
                self.counts["requests of forgotten users"] += 1
                return False
        return True

    def _spelt(self, event: str) -> str:
        """As it was first, since a log may spell an event only one way."""
        return str(self._facts.setdefault(f"event {event.casefold()}", event))

    def _commit(self) -> None:
        self._state.executemany("REPLACE INTO facts VALUES (?, ?)", self._facts.items())
        self._state.commit()


def values_of(example: Mapping[str, Any], field: str) -> set[str]:
    """The values of a field in the `shared`, the `keys` and the outcomes' `keys` of an example, request or event."""
    outcomes = given if isinstance(given := example.get("outcomes"), list) else []
    places = [
        example.get("shared"),
        *(record.get("keys") for record in (example, *outcomes) if isinstance(record, dict)),
    ]
    return {value for place in places if isinstance(place, dict) and (value := shared_text(place, field))}
