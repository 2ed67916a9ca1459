"""The proposal of sources and features for a log whose examples have no actions, as the source of an algorithm."""

from collections.abc import Iterator
from typing import Any

import jinja2

from rankstream.offline.data.files import DataError
from rankstream.offline.scaffold.names import Names, literal
from rankstream.offline.scaffold.proposal import column_type, is_attribute, usable_columns
from rankstream.offline.scaffold.survey import Survey

_TEMPLATE = "recommender.py.jinja"
_LEAST_REPEATS = 0.01
"""The share of events on an item of the history, from which people are taken to come back."""
_LEAST_KEYS = 0.3
_WINDOWS_MS = {"1h": 3_600_000, "6h": 21_600_000, "1d": 86_400_000, "7d": 604_800_000, "30d": 2_592_000_000}
_EVENTS_A_WINDOW = 2_000


class Recommender:
    """The algorithm that is proposed for one survey."""

    has_features = True

    def __init__(self, found: Survey) -> None:
        if "history" not in found.shared.children:
            raise DataError("the examples have no actions and no shared.history; `import interactions` writes that")
        self._found, self.notes = found, list(found.notes)
        repeat_share = found.repeats / max(1, found.events.total())
        self._come_back = repeat_share >= _LEAST_REPEATS
        choice = "so the history is a source" if self._come_back else "so the history is excluded"
        self.notes.append(f"{repeat_share:.1%} of the events are on an item of the user's history, {choice}")
        if not found.duration_ms:
            self.notes.append("the log has no times, so no source is kept current by feedback")

    def source(self, name: str) -> str:
        """The source of the algorithm, under this name."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, ""), trim_blocks=True, keep_trailing_newline=True
        )
        environment.filters["literal"] = literal
        names, events = Names(), [event for event, _ in self._found.events.most_common(3)]
        return environment.get_template(_TEMPLATE).render(
            name=name,
            events=[(event, f"_{names.new(event)}" if number else "") for number, event in enumerate(events)],
            come_back=self._come_back,
            has_dislikes="disliked" in self._found.shared.children,
            windows=self._windows(),
            tables=list(self._tables(names)),
        )

    def _windows(self) -> list[str]:
        """The shortest window that has enough events to tell what is popular, and a longer one for pairs of items."""
        if not self._found.duration_ms:
            return []
        events_a_ms = self._found.events.total() / self._found.duration_ms
        ample = [name for name, ms in _WINDOWS_MS.items() if ms * events_a_ms >= _EVENTS_A_WINDOW]
        return [*ample, "30d", "30d"][:2]

    def _tables(self, names: Names) -> Iterator[dict[str, Any]]:
        items = self._found.action.children["id"].values
        for table in self._found.tables:
            if sum(count for item, count in items.items() if item in table.keys) < _LEAST_KEYS * items.total():
                self.notes.append(f"table {table.name} is left out: its keys are not the log's items")
                continue
            columns = [
                {
                    "name": name,
                    "title": names.new(name),
                    "type": column_type(found),
                    "shape": "attribute" if found.shape != "number" and is_attribute(found) else found.shape,
                }
                for name, found in usable_columns(table).items()
            ]
            used = [column for column in columns if column["shape"] in ("attribute", "number", "vector")]
            if used:
                yield {"name": table.name, "variable": names.new(table.name, "table"), "columns": used}
