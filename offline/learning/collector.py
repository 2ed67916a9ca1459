"""The collector, which makes a data directory from the topics.

    DIR/examples/day=2026-12-30/part-N.jsonl.gz   by the request's day in UTC, for every algorithm
    DIR/audits/day=2026-12-30/part-N.jsonl.gz     their audits, for replays
    DIR/events/day=2026-12-30/part-N.jsonl.gz     what counters were given
    DIR/tables/NAME.collected/part-N.jsonl.gz     every version of a live table's rows
    DIR/.collect/state.db                         the offsets, and the messages whose window is still open

Offsets are committed with the messages that they cover. A part is written before the commit that releases its
messages and counts its number, so after a kill a part with an uncounted number is deleted, and written again.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

import msgspec

from rankstream.offline.data.event_log import EVENTS
from rankstream.offline.data.files import DataError, replacing
from rankstream.offline.data.tables import COLLECTED
from rankstream.offline.learning import joiner
from rankstream.offline.learning.collect_state import CollectState, digest, fields_of, open_state
from rankstream.offline.learning.event_collector import EventCollector, day_folder
from rankstream.offline.learning.joiner import HeldMessage, Joined
from rankstream.offline.learning.table_collector import TableCollector
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.event_join import read_joinable
from rankstream.ranking.formats.decoder import read_envelope
from rankstream.ranking.formats.feedback import read_feedback
from rankstream.ranking.formats.schemas.schema import schema_id
from rankstream.ranking.messages.arrivals import TABLES, Arrival, ReadPosition, Skip
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.feedback import Served, Windows
from rankstream.ranking.messages.requests import LOAD_TEST_PREFIX

log = logging.getLogger(__name__)

Read = Callable[[Mapping[tuple[str, int], ReadPosition]], Iterable[Arrival | Skip]]
"""All that the topics hold now, from these positions on."""

_DAY_MS = 86_400_000
_UNANSWERED_MS, _REMEMBERED_MS = _DAY_MS, 7 * _DAY_MS
_SETTLE_MS = 2_000
"""For a record's way to its topic, after its time."""
_MESSAGES_A_COMMIT, _BYTES_A_PART = 5_000, 64 * 2**20
_DUE_REQUESTS = """
CREATE TEMP TABLE due AS
SELECT request FROM held
GROUP BY request
HAVING CASE
    WHEN NOT max(kind = 'requests') THEN min(time) <= :cutoff
    WHEN max(kind = 'responses') THEN min(time) FILTER (WHERE kind = 'responses') <= :cutoff
    ELSE min(time) <= :given_up
END
ORDER BY min(time), request
"""


def collect(
    folder: Path,
    read: Read,
    windows: Windows,
    *,
    algorithm: str | None = None,
    flush: bool = False,
    forgotten: Mapping[str, int] | None = None,
) -> Counter[str]:
    """One round. An example is written once its longest window has closed, or with `flush` at once.

    `forgotten` has the time at which each user was forgotten, by their hash.
    """
    with open_state(folder) as state:
        state.forget(forgotten or {})
        collector = _Collector(folder, state, windows, algorithm, flush)
        collector.take(iter(read(state.positions())))
        collector.write()
        counts = collector.counts
        (counts["requests still open"],) = state.execute("SELECT count(DISTINCT request) FROM held").fetchone()
        return Counter({"examples": counts["examples"], **+counts})


class _Collector:
    def __init__(self, folder: Path, state: CollectState, windows: Windows, algorithm: str | None, flush: bool) -> None:
        self.counts: Counter[str] = Counter()
        self._folder, self._state, self._windows, self._only, self._flush = folder, state, windows, algorithm, flush
        self._facts, self._now_ms = state.facts, unix_ms()
        self._delete_uncounted_parts()
        if algorithm and self._facts.setdefault("algorithm", algorithm) != algorithm:
            raise DataError(f"{folder} holds the examples of {self._facts['algorithm']}; use another folder")
        self._tables = TableCollector(state, self.counts, self._now_ms)
        self._events = EventCollector(state, self._now_ms - (0 if flush else _SETTLE_MS), _REMEMBERED_MS)
        self._facts.setdefault("parts", 0)
        state.commit()

    def take(self, items: Iterator[Arrival | Skip]) -> None:
        """Read into the state."""
        while batch := list(islice(items, _MESSAGES_A_COMMIT)):
            for item in batch:
                if isinstance(item, Skip):
                    self._take_skip(item)
                else:
                    self._take_arrival(item)
            self._state.advance(batch)
            self._state.commit()

    def write(self) -> None:
        """Write the examples last, so that none is there without its events and the rows that it read."""
        self._tables.write(self._folder, self._now_ms - _REMEMBERED_MS - self._windows.longest_ms)
        self._events.write(self._folder)
        cutoff_ms = 2**62 if self._flush else self._now_ms - self._windows.longest_ms - _SETTLE_MS
        self._close_windows(cutoff_ms)
        self._events.finish(self._folder, cutoff_ms)
        lost = self.counts["examples whose live rows are lost"]
        if lost:
            log.warning("warning: %d examples read rows that Kafka compacted away; training leaves them out", lost)

    def _delete_uncounted_parts(self) -> None:
        patterns = [f"{name}/day=*" for name in ("examples", "audits", EVENTS)] + [f"tables/*{COLLECTED}"]
        parts = [path for pattern in patterns for path in self._folder.glob(f"{pattern}/*part-*.jsonl.gz")]
        if parts and "parts" not in self._facts:
            raise DataError(
                f"{self._folder} has collected examples but not their state, so they would double; use a new folder"
            )
        for path in parts:
            is_unfinished = path.name.startswith(".")
            if is_unfinished or int(path.name.removeprefix("part-").partition(".")[0]) >= self._facts["parts"]:
                path.unlink()

    def _take_skip(self, skip: Skip) -> None:
        if skip.kind.startswith(TABLES):
            self._tables.note_skip(skip)
        elif skip.kind in ("feedback", EVENTS):
            self._events.note_skip(skip)

    def _take_arrival(self, arrival: Arrival) -> None:
        if arrival.kind.startswith(TABLES):
            self._tables.add(arrival)
            return
        time_ms = min(arrival.time_ms or self._now_ms, unix_ms())
        if arrival.kind in ("feedback", EVENTS):
            self._events.pass_by(arrival, time_ms)
        try:
            request = self._read(arrival, time_ms)
        except InvalidMessage as error:
            self._report_unreadable(arrival, error)
            return
        if request is not None:
            self._hold(request, arrival, time_ms)

    def _read(self, arrival: Arrival, time_ms: int) -> str | None:
        """Log a message's event if it has one, and return the request whose example needs it, if one does."""
        if arrival.kind == "feedback":
            event = read_feedback(arrival.value, arrival.time_ms)
            self._events.add_feedback(arrival, event, time_ms)
            self.counts["events with no request"] += event.request is None
            return None if event.request is None else str(event.request)
        if arrival.kind == EVENTS:
            served = read_joinable(arrival.value)
            is_logged = isinstance(served, Served) and self._events.add_response(arrival, served, time_ms)
            return str(served.request) if served and is_logged else None
        if arrival.kind == "responses":
            return str(joiner.responses.decode(arrival.value).id)
        if arrival.kind == "audits":
            audit = joiner.audits.decode(arrival.value)
            return None if audit.shadow else str(audit.id)
        request = read_envelope(arrival.value).id
        if request is None:
            raise InvalidMessage("it has no readable id")
        return str(request)

    def _report_unreadable(self, arrival: Arrival, error: InvalidMessage) -> None:
        reason = f"unreadable {arrival.kind}"
        self.counts[reason] += 1
        if self.counts[reason] == 1:
            advice = "" if schema_id(arrival.value) is None else "; if it has a schema, that needs --schema-registry"
            place = f"{arrival.topic}, partition {arrival.partition}, offset {arrival.offset}"
            log.warning("warning: %s: %r%s", place, str(error), advice)

    def _hold(self, request: str, arrival: Arrival, time_ms: int) -> None:
        if request.startswith(LOAD_TEST_PREFIX):
            self.counts["requests of load tests"] += arrival.kind == "requests"
        elif self._state.is_closed(request):
            reasons = {"feedback": "feedback after the window", "requests": "requests with an id that was collected"}
            self.counts[reasons.get(arrival.kind, f"repeated {arrival.kind}")] += 1
        else:
            self._state.execute("INSERT INTO held VALUES (?, ?, ?, ?)", (request, arrival.kind, time_ms, arrival.value))

    def _close_windows(self, cutoff_ms: int) -> None:
        """A request that has no response yet may be in a backlog, so it waits for longer."""
        given_up_ms = self._now_ms - max(_UNANSWERED_MS, self._windows.longest_ms)
        self._state.execute("DROP TABLE IF EXISTS temp.due")
        self._state.execute(_DUE_REQUESTS, {"cutoff": cutoff_ms, "given_up": given_up_ms})
        due = self._state.execute("SELECT request FROM due ORDER BY rowid")
        while self._write_part(request for (request,) in due):
            pass
        self._state.execute("DELETE FROM closed WHERE time < ?", (self._now_ms - _REMEMBERED_MS,))
        self._state.commit()

    def _write_part(self, requests: Iterator[str]) -> bool:
        """Write the examples of the next requests, and say whether more may be left."""
        files: dict[str, list[bytes]] = defaultdict(list)
        size = 0
        for request in requests:
            joined = self._close(request)
            if not joined:
                continue
            day = day_folder(joined.example["timestamp"])
            audit = msgspec.json.encode(joined.audit) if joined.audit else None
            for name, line in (("examples", joined.line), ("audits", audit)):
                if line:
                    files[f"{name}/{day}"].append(line + b"\n")
                    size += len(line)
            if size > _BYTES_A_PART:
                break
        for place, lines in files.items():
            with replacing(self._folder / place / f"part-{self._facts['parts']:08}.jsonl.gz") as file:
                file.write(b"".join(lines))
        self._facts["parts"] += bool(files)
        self._state.commit()
        return size > _BYTES_A_PART

    def _close(self, request: str) -> Joined | None:
        """Take a request's messages out of the state, and return its example if that is wanted."""
        rows = self._state.execute(
            "SELECT kind, time, value FROM held WHERE request = ? ORDER BY time, rowid", (request,)
        )
        messages, counts = list(map(HeldMessage._make, rows)), Counter[str]()
        self._state.execute("DELETE FROM held WHERE request = ?", (request,))
        joined = joiner.join(messages, self._windows, self._spelt, self._tables.lost_rows, counts)
        if not joined:
            self.counts += counts
            return None
        self._state.execute("INSERT INTO closed VALUES (?, ?)", (digest(request), self._now_ms))
        if self._only and joined.addressed_to not in (None, self._only):
            self.counts["requests for other algorithms"] += 1
            return None
        if self._state.is_forgotten(fields_of(joined.example), messages[0].time_ms):
            self.counts["requests of forgotten users"] += 1
            return None
        self.counts.update(counts, examples=1)
        return joined

    def _spelt(self, event: str) -> str:
        """An event's name as it was first, since a log may spell it only one way."""
        return str(self._facts.setdefault(f"event {event.casefold()}", event))
