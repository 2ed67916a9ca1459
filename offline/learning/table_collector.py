"""The part of `collect` that keeps the history of live tables, and knows which versions it has missed."""

import logging
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import msgspec

from rankstream.features.runtime.versions import TableReading, place_of, version_of
from rankstream.offline.data.files import replacing
from rankstream.offline.data.table_history import NO_VERSION, CollectedChange
from rankstream.offline.data.tables import collected_folder
from rankstream.offline.learning.collect_state import CollectState
from rankstream.ranking.formats.row_keys import EMPTY_MARK, key_parts
from rankstream.ranking.formats.rows import read_row
from rankstream.ranking.messages.arrivals import TABLES, Arrival, Skip
from rankstream.ranking.messages.errors import InvalidMessage

log = logging.getLogger(__name__)

_LINES_A_WRITE = 5_000


class TableCollector:
    """One round's collecting of the changes to live tables."""

    def __init__(self, state: CollectState, counts: Counter[str], now_ms: int) -> None:
        self._state, self._counts, self._now_ms = state, counts, now_ms
        self._missed = Counter[str]()

    def add(self, arrival: Arrival) -> None:
        """Hold one record of a table's topic until the next `write`."""
        name, time_ms = arrival.kind.removeprefix(TABLES), arrival.time_ms or self._now_ms
        self._note_topic(arrival.kind, arrival.topic, time_ms)
        if arrival.key == EMPTY_MARK and arrival.value is None:
            return
        try:
            key_parts(arrival.key)
            key, row = (arrival.key or b"").decode(), read_row(arrival.value)
            content = msgspec.Raw() if row is None else msgspec.Raw(msgspec.json.encode(row))
        except (InvalidMessage, TypeError, ValueError):
            self._counts["unreadable rows"] += 1
            return
        if not self._state.is_forgotten([(arrival.kind, key)], time_ms):
            version = version_of(arrival.partition, arrival.offset)
            change = (
                CollectedChange(key, time_ms, version, deleted=True)
                if row is None
                else CollectedChange(key, time_ms, version, row=content)
            )
            self._state.execute(
                "INSERT INTO changes VALUES (?, ?, ?)", (name, arrival.key, msgspec.json.encode(change))
            )

    def note_skip(self, skip: Skip) -> None:
        """Note some offsets with no record. Compaction leaves such holes, and so does the end of a transaction."""
        name, facts = skip.kind.removeprefix(TABLES), self._state.facts
        if skip.is_reset:
            facts[skip.kind] = ""
            self._note_topic(skip.kind, skip.topic, self._now_ms)
            return
        self._note_topic(skip.kind, skip.topic, self._now_ms, only_first=True)
        row = (name, skip.partition, skip.offsets.start, skip.offsets.stop, self._now_ms)
        self._state.execute("INSERT INTO skipped VALUES (?, ?, ?, ?, ?)", row)
        if skip.is_at_end:
            facts[f"transactions in {name}"] = True
        elif not skip.is_first_read:
            self._missed[name] += len(skip.offsets)

    def write(self, folder: Path, oldest_ms: int) -> None:
        """Write the changes as the next part, and report what was missed. No example needs a skip from before then."""
        state = self._state
        for (name,) in state.execute("SELECT DISTINCT name FROM changes").fetchall():
            with replacing(collected_folder(folder, name) / f"part-{state.facts['parts']:08}.jsonl.gz") as file:
                lines = state.execute("SELECT line FROM changes WHERE name = ? ORDER BY rowid", (name,))
                while some := lines.fetchmany(_LINES_A_WRITE):
                    file.write(b"".join(line + b"\n" for (line,) in some))
                    self._counts["changes to live tables"] += len(some)
        state.facts["parts"] += state.execute("DELETE FROM changes").rowcount > 0
        state.execute("DELETE FROM skipped WHERE time < ?", (oldest_ms,))
        state.commit()
        for name, count in self._missed.items():
            if f"transactions in {name}" not in state.facts:
                self._counts["changes that Kafka had compacted away"] += count
                log.warning(
                    "warning: the history of live table %r has a gap: Kafka compacted %d changes away before they "
                    "were collected",
                    name,
                    count,
                )

    def lost_rows(self, readings: Mapping[str, TableReading]) -> list[str]:
        """The tables of which a request read a version that is not in the history."""
        names = (name for name in readings if name in self._skipped)
        return [name for name in names if any(self._is_skipped(name, version) for version in readings[name].versions)]

    def _is_skipped(self, name: str, version: int) -> bool:
        partition, offset = place_of(version)
        ranges = self._skipped[name].get(partition, [])
        following = bisect_right(ranges, offset, key=lambda offsets: offsets.start)
        return following > 0 and offset in ranges[following - 1]

    @cached_property
    def _skipped(self) -> Mapping[str, Mapping[int, list[range]]]:
        skipped: dict[str, dict[int, list[range]]] = defaultdict(lambda: defaultdict(list))
        for name, partition, start, stop in self._state.execute(
            "SELECT name, partition, start, stop FROM skipped ORDER BY start"
        ):
            skipped[name][partition].append(range(start, stop))
        return skipped

    def _note_topic(self, kind: str, topic: str, time_ms: int, only_first: bool = False) -> None:
        """A topic that was made anew deletes every row."""
        if self._state.facts.setdefault(kind, topic) != topic and not only_first:
            self._state.facts[kind], name = topic, kind.removeprefix(TABLES)
            line = msgspec.json.encode(CollectedChange("", time_ms, NO_VERSION, clears=True))
            self._state.execute("INSERT INTO changes VALUES (?, NULL, ?)", (name, line))
            self._state.execute("DELETE FROM skipped WHERE name = ?", (name,))
