"""What a log's fields and a data directory's tables hold."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from functools import reduce
from pathlib import Path
from typing import Any, Literal

import msgspec

from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import DEFAULTS, Log
from rankstream.offline.data.logged import ExampleReader, with_earning_actions
from rankstream.offline.data.shown import rewards
from rankstream.offline.data.table_reader import table_records
from rankstream.offline.data.tables import COLLECTED, table_name
from rankstream.offline.progress import Progress
from rankstream.offline.scaffold.leaks import LeakSample
from rankstream.ranking.algorithms.model import total_value
from rankstream.ranking.formats.decoder import Decoder
from rankstream.ranking.messages.errors import InvalidMessage

Shape = Literal["number", "boolean", "label", "labels", "numbers", "vector", "struct", "unusable"]

_SAMPLE = 50_000
_MOST_FIELDS, _DEEPEST = 5_000, 8
_SHORTEST_VECTOR = 8


@dataclass
class Field:
    """What is known of one field. Types are taken from every value, and counts from the first ones."""

    types: set[type] = field(default_factory=set)
    item_types: set[type] = field(default_factory=set)
    lengths: set[int] = field(default_factory=set)
    """The lengths of its lists, of which at most two are kept."""
    values: Counter[str] = field(default_factory=Counter)
    """The count of each value, or for a list of each item."""
    counted: int = 0
    present: int = 0
    first: Any = None
    varies: bool = False
    default: float | None = None
    children: dict[str, "Field"] = field(default_factory=dict)

    def see(self, value: Any, depth: int = 0) -> None:
        """Take one more value into account."""
        if value is None:
            return
        kind = type(value)
        self.types.add(kind)
        self.present += 1
        if kind is dict:
            for name, inner in value.items() if depth < _DEEPEST else ():
                if name in self.children or len(self.children) < _MOST_FIELDS:
                    (self.children.get(name) or self.children.setdefault(name, Field())).see(inner, depth + 1)
            return
        if self.first is None:
            self.first = value
        self.varies = self.varies or value != self.first
        if kind is list:
            self.item_types.update(map(type, value))
            if len(self.lengths) < 2:
                self.lengths.add(len(value))
        if self.counted < _SAMPLE and kind is not float:
            labels = [str(item) for item in (value if kind is list else [value]) if type(item) in (str, int)]
            self.values.update(labels)
            self.counted += len(labels)

    @property
    def shape(self) -> Shape:
        """The kind of value that the field holds."""
        types, items = self.types, self.item_types - {type(None)}
        if not types or types == {dict}:
            return "struct" if self.children else "unusable"
        if types == {list} and items and items <= {int, float} and float in items:
            fixed = len(self.lengths) == 1 and min(self.lengths) >= _SHORTEST_VECTOR and items == self.item_types
            return "vector" if fixed else "numbers"
        if types == {list}:
            return "labels" if items and items <= {str, int} else "unusable"
        if types == {bool}:
            return "boolean"
        if all(issubclass(kind, int | float | Decimal | date) for kind in types):
            return "number"
        return "label" if types <= {str, int} else "unusable"

    @property
    def words(self) -> float:
        """The mean number in a value."""
        return sum(len(value.split()) * count for value, count in self.values.items()) / max(1, self.counted)

    @property
    def repeats(self) -> bool:
        """Whether a value comes up often enough to learn from."""
        return 2 * len(self.values) <= self.counted


@dataclass
class TableSurvey:
    """What is known of one table."""

    name: str
    key: str
    keys: set[str]
    columns: dict[str, Field]


@dataclass
class Survey:
    """What is known of a data directory."""

    shared: Field
    action: Field
    tables: list[TableSurvey]
    events: Counter[str]
    graded: set[str]
    """The events whose value is not always 1."""
    examples: int
    rows: int
    """Actions that were shown."""
    notes: list[str]
    totals: dict[str, float] = field(default_factory=dict)
    """The sum of each event's values."""
    open_examples: int = 0
    """The number of examples that have left out their actions."""
    repeats: int = 0
    """The number of their outcomes that are on an action of the shared `history`."""
    duration_ms: int = 0


class _Parts(msgspec.Struct):
    actions: list[dict[str, Any]] | None = None


def survey(folder: Path, progress: Progress) -> Survey:
    """Read a data directory's log and tables."""
    found = Survey(Field(), Field(), [], Counter(), set(), 0, 0, [])
    read, parts, sample = ExampleReader(None), Decoder(_Parts), LeakSample()
    log, first_clock, last_clock = Log(folder), math.inf, 0
    for entry in log.entries():
        logged, record = with_earning_actions(read(entry)), entry.record
        first_clock, last_clock = min(first_clock, entry.clock), max(last_clock, entry.clock)
        try:
            actions = (parts.decode(record) if isinstance(record, bytes) else parts.convert(record)).actions
        except InvalidMessage as error:
            raise DataError(f"{entry.place}: {error}") from None
        if actions is None:
            actions = [{"id": action.id} for action in logged.example.actions]
            history = set(map(str, (logged.example.shared or {}).get("history") or ()))
            found.open_examples += 1
            found.repeats += len(history.intersection(logged.open_outcomes or ()))
        found.shared.see(logged.example.shared)
        for action in actions:
            found.action.see(action)
        for outcome in (outcome for outcomes in logged.outcomes.values() for outcome in outcomes):
            found.events[outcome.event] += 1
            found.totals[outcome.event] = found.totals.get(outcome.event, 0) + outcome.value
            if outcome.value != 1:
                found.graded.add(outcome.event)
        if not entry.is_open:
            sample.add(found.examples, [actions[at] for at in logged.outcomes], rewards(total_value, logged))
        found.examples += 1
        found.rows += len(logged.outcomes)
        progress("reading examples", found.examples, None)
    if not found.rows:
        raise DataError(f"{folder} has no example with actions")
    found.duration_ms = int(last_clock - first_clock) if log.timed else 0
    for (*parents, name), evidence in sample.leaks().items():
        reduce(lambda parent, child: parent.children.get(child, Field()), parents, found.action).children.pop(
            name, None
        )
        found.notes.append(f"{'.'.join([*parents, name])} is left out, since it seems to leak the outcome: {evidence}")
    if (folder / DEFAULTS).is_file():
        for name, default in msgspec.json.decode((folder / DEFAULTS).read_bytes(), type=dict[str, float]).items():
            child = found.action.children.get(name)
            if child:
                child.default, child.varies = default, True
    for path in sorted((folder / "tables").glob("*")):
        if path.name.endswith(COLLECTED):
            found.notes.append(f"tables/{path.name} is left out: declare that table with live=True")
        elif re.fullmatch(r"\w[\w.-]*", name := table_name(path) or ""):
            found.tables.append(survey_table(name, path))
        elif not path.name.startswith("."):
            found.notes.append(f"tables/{path.name} is left out: a table is NAME.parquet or NAME.csv, with no spaces")
    return found


def survey_table(name: str, path: Path) -> TableSurvey:
    """Read one table's file."""
    table = TableSurvey(name, "", set(), {})
    for row in table_records(path):
        table.key = next(iter(row))
        table.keys.add(row.pop(table.key))
        for column, value in row.items():
            (table.columns.get(column) or table.columns.setdefault(column, Field())).see(value)
    return table
