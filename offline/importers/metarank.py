"""The importer of Metarank's events. Rankings become examples, and item and user metadata become tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import pyarrow
from msgspec import Struct

from rankstream.features.errors import brief
from rankstream.offline.data.database import scratch_database
from rankstream.offline.data.files import DataError, read_records
from rankstream.offline.data.parts import parts_of
from rankstream.offline.importers.histories import is_like, user_of, with_histories
from rankstream.offline.importers.rewards import price
from rankstream.offline.importers.writer import write_data
from rankstream.offline.progress import Progress, no_progress
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.requests import Id, to_milliseconds

_VISITORS = ("user", "session")


class _Field(Struct):
    name: str
    value: Any = None


class _Event(Struct, tag_field="event", kw_only=True):
    timestamp: Any
    id: Id | None = None
    fields: list[_Field] | None = None


class _Item(_Event, tag="item"):
    item: Id


class _Metadata(_Item, tag="metadata"):
    """An earlier name for an item event."""


class _User(_Event, tag="user"):
    user: Id


class _Shown(Struct):
    id: Id
    fields: list[_Field] | None = None
    relevancy: float | None = None
    label: float | None = None


class _Visit(_Event, kw_only=True):
    user: Id | None = None
    session: Id | None = None

    @property
    def visitor(self) -> dict[str, str]:
        return {name: str(value) for name in _VISITORS if (value := getattr(self, name)) is not None}


class _Ranking(_Visit, tag="ranking", kw_only=True):
    id: Id
    items: list[_Shown]


class _Interaction(_Visit, tag="interaction", kw_only=True):
    item: Id
    type: str
    ranking: Id | None = None


_AnyEvent = _Item | _Metadata | _User | _Ranking | _Interaction


def import_metarank(
    sources: Sequence[Path],
    output: Path,
    *,
    history: int = 200,
    liked_events: Collection[str] = (),
    rewards: Mapping[str, float] | None = None,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Writes a data directory with each user's history, and returns counts. The events may be in any order."""
    counts: Counter[str] = Counter()
    events = sorted(_read(sources, counts, progress), key=attrgetter("timestamp"))
    rankings = {str(event.id): event for event in events if isinstance(event, _Ranking)}
    if not rankings:
        raise DataError(f"no ranking event in {', '.join(map(str, sources))}")
    interactions = [event for event in events if isinstance(event, _Interaction)]
    known = dict.fromkeys(liked_events, 1.0) | dict(rewards or {})
    prices = price(Counter(event.type for event in interactions), known, "the interactions' `type`")
    outcomes, other_likes = defaultdict(list), []
    for event in (event for event in interactions if prices[event.type]):
        ranking, item, value = rankings.get(str(event.ranking)), str(event.item), prices[event.type]
        if ranking and any(str(shown.id) == item for shown in ranking.items):
            outcome = {"action": item, "event": event.type, "timestamp": event.timestamp}
            outcomes[str(ranking.id)].append(outcome if value == 1 else outcome | {"value": value})
            counts["outcomes"] += 1
            if ranking.visitor:
                continue
        else:
            counts["interactions outside any ranking, used only in histories"] += 1
        user = user_of((ranking and ranking.visitor) or event.visitor, _VISITORS)
        if user and is_like(event.type, value, liked_events):
            other_likes.append((user, max(event.timestamp, ranking.timestamp if ranking else 0), item))
    first_ranking = next(iter(rankings.values())).timestamp
    tables = {
        "items": _table([event for event in events if isinstance(event, _Item)], "item", first_ranking, counts),
        "users": _table([event for event in events if isinstance(event, _User)], "user", first_ranking, counts),
    }
    with scratch_database() as database:
        plain = (_example(ranking, outcomes[name]) for name, ranking in rankings.items())
        examples = with_histories(database, plain, _VISITORS, history, liked_events, other_likes)
        return counts | write_data(output, examples, tables, progress)


def _read(sources: Sequence[Path], counts: Counter[str], progress: Progress) -> Iterator[_AnyEvent]:
    decode = msgspec.json.Decoder(_AnyEvent).decode
    seen: dict[tuple[type, str], _AnyEvent] = {}
    files = (file for source in sources for file in parts_of(source))
    records = ((f"{file}:{line}", text) for file in files for line, text in read_records(file))
    for number, (place, text) in enumerate(records):
        try:
            event = decode(text)
            event.timestamp = _milliseconds(event.timestamp)
            if isinstance(event, _Ranking):
                _check(event)
        except (msgspec.DecodeError, InvalidMessage, RecursionError) as error:
            raise DataError(f"{place}: {error}") from None
        first = event if event.id is None else seen.setdefault((type(event), str(event.id)), event)
        if first is not event and first == event:
            counts["repeated events, counted once"] += 1
            continue
        if first is not event and isinstance(event, _Ranking):
            raise DataError(f"{place}: another ranking has the id {brief(event.id)}")
        progress("reading events", number + 1, None)
        yield event


def _milliseconds(time: Any) -> int | None:
    if isinstance(time, str) and time.isascii() and time.isdigit():
        time = float(time)
    elif isinstance(time, str):
        time = re.sub(r"\[[\w/+-]+\]$", "", time)  # Java writes the zone's name after the offset.
    try:
        return to_milliseconds(msgspec.convert(time, float | Annotated[datetime, msgspec.Meta(tz=True)]))
    except msgspec.ValidationError:
        raise InvalidMessage(f"`timestamp` is {brief(time)}; use Unix milliseconds, or RFC 3339 with a zone") from None


def _check(ranking: _Ranking) -> None:
    if len({str(item.id) for item in ranking.items}) < len(ranking.items):
        raise InvalidMessage("the ranking shows an item twice")
    taken = {"liked", "skipped", "user", "session"} & _values(ranking.fields).keys()
    if taken or any("id" in _values(item.fields) for item in ranking.items):
        raise InvalidMessage(f"rename the field {min(taken, default='id')!r}: examples use that name")


def _values(fields: Sequence[_Field] | None) -> dict[str, Any]:
    return {field.name: field.value for field in fields or ()}


def _example(ranking: _Ranking, outcomes: list[dict[str, Any]]) -> dict[str, Any]:
    actions = [
        {"id": str(item.id)} | ({} if item.relevancy is None else {"relevancy": item.relevancy}) | _values(item.fields)
        for item in ranking.items
    ]
    labels = [
        {"action": str(item.id), "event": "relevance", "value": item.label} for item in ranking.items if item.label
    ]
    return {
        "id": ranking.id,
        "timestamp": ranking.timestamp,
        "shared": ranking.visitor | _values(ranking.fields),
        "actions": actions,
        "outcomes": outcomes + labels,
    }


def _table(events: Sequence[_Item | _User], key: str, first_ranking: int, counts: Counter[str]) -> Any:
    """Each key's row. If one changes during the log, there is a row for each change, with its `valid_from`."""
    latest, versions = defaultdict[str, dict[str, Any]](dict), dict[tuple[str, int], dict[str, Any]]()
    for event in events:
        row, time_ms = latest[name := str(getattr(event, key))], event.timestamp * (event.timestamp > first_ranking)
        changed = row | _values(event.fields)
        if changed != row or not row:
            versions[name, time_ms] = latest[name] = changed
    rows, times = list(versions.values()), [time_ms for _, time_ms in versions]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {f"<{key}>" if key in names else key: pyarrow.array([name for name, _ in versions], pyarrow.string())}
    if any(times):
        taken = names.keys() & {"valid_from", "deleted"}
        if taken:
            raise DataError(f"rename the {key} field {taken.pop()!r}: the history of a table uses that name")
        counts[f"{key} updates during the log"] = sum(map(bool, times))
        columns["valid_from"] = pyarrow.array(times, pyarrow.int64())
    for name in names:
        cells = [row.get(name) for row in rows]
        if list in map(type, cells):
            cells = [cell if cell is None or isinstance(cell, list) else [cell] for cell in cells]
        try:
            columns[name] = pyarrow.array(cells)
        except (pyarrow.ArrowException, OverflowError) as error:
            raise DataError(f"the {key} field {name!r} has values of several types: {error}") from None
    return pyarrow.table(columns)
