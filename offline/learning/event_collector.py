"""The part of `collect` that logs what counters are given. It runs the workers' own join."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

import msgspec

from rankstream.features.counting import Occurrence
from rankstream.models.packages.manifest import Coverage
from rankstream.offline.data.event_log import EVENTS, anonymous, write_coverage
from rankstream.offline.data.files import replacing
from rankstream.offline.learning.collect_state import CollectState, key_fields
from rankstream.offline.learning.migrations import has_logged_no_events, held_feedback
from rankstream.ranking.formats.feedback import read_feedback
from rankstream.ranking.messages.arrivals import Arrival, Skip
from rankstream.ranking.messages.feedback import Feedback, Served, join_windows

_SOURCE, _WINDOWS = "source ", "join windows "
_SPARE_MS = 1_200_000
_LINES_A_WRITE = 5_000


def day_folder(time_ms: int) -> str:
    """The name of the folder of a time's day."""
    return datetime.fromtimestamp(time_ms / 1000, UTC).strftime("day=%Y-%m-%d")


class EventCollector:
    """One round's logging of events. All that arrived by `until_ms` is in the topics when it starts."""

    def __init__(self, state: CollectState, until_ms: int, remembered_ms: int) -> None:
        self._state, self._facts, self._until_ms = state, state.facts, until_ms
        self._first_later_offsets: dict[int, int] = {}
        self._latest_arrivals_ms: dict[int, int] = {}
        self._after_loss: set[tuple[str, int]] = set()
        """The partitions whose next record is the first after some that Kafka has deleted."""
        self._use_declared_windows()
        if has_logged_no_events(self._facts):
            self._facts["responses since"] = until_ms - remembered_ms
            for number, arrival_ms, value in held_feedback(state.execute):
                self.add_feedback(
                    Arrival("feedback", "held", 0, number, arrival_ms, value),
                    read_feedback(value, arrival_ms),
                    arrival_ms,
                )
        self._facts.setdefault("events since", 0)

    def pass_by(self, arrival: Arrival, time_ms: int) -> None:
        """Note how far the feedback topic or the events topic has come."""
        if (arrival.topic, arrival.partition) in self._after_loss:
            self._after_loss.remove((arrival.topic, arrival.partition))
            self._facts["events since"] = max(self._facts["events since"], time_ms)
        if arrival.kind == EVENTS:
            self._facts["events topic"] = arrival.topic
            if time_ms > self._until_ms:
                self._first_later_offsets.setdefault(arrival.partition, arrival.offset)

    def note_skip(self, skip: Skip) -> None:
        """Note that Kafka no longer has some records of those topics."""
        if skip.kind == EVENTS:
            self._facts["events topic"] = skip.topic
        if skip.is_reset:
            self._facts.pop(f"{_SOURCE}{skip.topic} {skip.partition}", None)
        self._after_loss.add((skip.topic, skip.partition))

    def add_feedback(self, arrival: Arrival, event: Feedback, time_ms: int) -> None:
        """Log an event, unless it is a repeat."""
        self._log(self._join(arrival, event.identified(arrival.partition, arrival.offset, arrival.time_ms), time_ms))

    def add_response(self, arrival: Arrival, served: Served, time_ms: int) -> bool:
        """Log a response, and say whether it did. It does not for a repeat, or one whose example is written."""
        windows = msgspec.json.encode(served.join_windows_ms).decode()
        if self._facts.get(_WINDOWS + served.algorithm, "{}") != windows:
            self._facts[_WINDOWS + served.algorithm] = windows
            self._use_declared_windows()
        occurrences = self._join(arrival, served, time_ms)
        is_in_example = self._state.is_closed(str(served.request)) or time_ms < self._facts.get("responses since", 0)
        if is_in_example or not occurrences:
            return False
        self._log(occurrences)
        return True

    def write(self, folder: Path) -> None:
        """Write the events as the next part."""
        state = self._state
        for (day,) in state.execute("SELECT DISTINCT day FROM occurrences").fetchall():
            with replacing(folder / EVENTS / day / f"part-{self._facts['parts']:08}.jsonl.gz") as file:
                lines = state.execute("SELECT line FROM occurrences WHERE day = ? ORDER BY rowid", (day,))
                while some := lines.fetchmany(_LINES_A_WRITE):
                    file.write(b"".join(line + b"\n" for (line,) in some))
        self._facts["parts"] += state.execute("DELETE FROM occurrences").rowcount > 0
        if self._after_loss:
            self._facts["events since"] = self._until_ms
        for source, latest_ms in self._latest_arrivals_ms.items():
            state.join.expire(source, min(latest_ms, self._until_ms) - state.join.windows.longest_ms - _SPARE_MS)
        state.commit()

    def finish(self, folder: Path, examples_until_ms: int) -> None:
        """Record how far the events are complete, once the examples are written too."""
        topic = self._facts.get("events topic", "")
        read = dict(self._state.execute("SELECT partition, next FROM offsets WHERE topic = ?", (topic,)))
        read |= self._first_later_offsets
        coverage = Coverage(
            since_ms=self._facts["events since"],
            until_ms=self._until_ms,
            examples_until_ms=min(examples_until_ms, self._until_ms),
            is_collected=True,
            topic_id=topic.partition(" ")[2],
            offsets=tuple(read.get(partition, 0) for partition in range(max(read, default=-1) + 1)),
        )
        write_coverage(folder, coverage)

    def _use_declared_windows(self) -> None:
        declared = (msgspec.json.decode(text) for name, text in self._facts.items() if name.startswith(_WINDOWS))
        self._state.join.windows = join_windows(declared)

    def _join(self, arrival: Arrival, record: Served | Feedback, time_ms: int) -> list[Occurrence]:
        name = f"{_SOURCE}{arrival.topic} {arrival.partition}"
        if name not in self._facts:
            self._facts[name] = self._facts["sources"] = self._facts.get("sources", 0) + 1
        self._latest_arrivals_ms[self._facts[name]] = time_ms
        return self._state.join.add(self._facts[name], arrival.offset, time_ms, record)

    def _log(self, occurrences: list[Occurrence]) -> None:
        for occurrence in occurrences:
            is_forgotten = self._state.is_forgotten(user_fields(occurrence), occurrence.origin_ms)
            line = msgspec.json.encode(anonymous(occurrence) if is_forgotten else occurrence)
            self._state.execute("INSERT INTO occurrences VALUES (?, ?)", (day_folder(occurrence.time_ms), line))


def user_fields(occurrence: Occurrence) -> Iterator[tuple[str, str]]:
    """Each key of an occurrence that may name a user, with its value."""
    return chain(key_fields(occurrence.own_keys), key_fields(occurrence.request_keys))
