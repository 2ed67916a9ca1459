"""Imports Metarank's events: rankings become examples, and item and user metadata become tables."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from itertools import chain, groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import pyarrow
from msgspec import Struct

from rankstream.features.errors import brief
from rankstream.models.errors import InvalidMessage
from rankstream.models.wire.codec import to_milliseconds
from rankstream.models.wire.messages import Id
from rankstream.offline.data.files import DataError, read_lines
from rankstream.offline.importers.writing import write_data
from rankstream.offline.progress import Progress, no_progress


class _Field(Struct):
    name: str
    value: Any = None


class _Event(Struct, tag_field="event", kw_only=True):
    timestamp: Any
    id: Id | None = None
    fields: list[_Field] | None = None


class _Item(_Event, tag="item"):
    item: Id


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
    def visitor(self) -> tuple[str, str] | None:
        if self.user is not None:
            return "user", str(self.user)
        return None if self.session is None else ("session", str(self.session))


class _Ranking(_Visit, tag="ranking", kw_only=True):
    id: Id
    items: list[_Shown]


class _Interaction(_Visit, tag="interaction", kw_only=True):
    item: Id
    type: str
    ranking: Id | None = None


_AnyEvent = _Item | _User | _Ranking | _Interaction


def import_metarank(
    sources: Sequence[Path],
    output: Path,
    *,
    history: int = 200,
    liked_events: Collection[str] = (),
    progress: Progress = no_progress,
) -> dict[str, int]:
    """Writes a data directory, and returns counts of what was read. The events may be in any order.

    Each example's `shared` gets the latest `history` items that the user had `liked` (any interaction
    but an impression, or only `liked_events`), and had `skipped` (was shown, and had not liked).
    """
    counts: Counter[str] = Counter()
    events = sorted(_read(sources, counts, progress), key=attrgetter("timestamp"))
    rankings = {str(event.id): event for event in events if isinstance(event, _Ranking)}
    if not rankings:
        raise DataError(f"no ranking event in {', '.join(map(str, sources))}")
    outcomes = _outcomes(events, rankings, counts)
    first_ranking = next(iter(rankings.values())).timestamp
    tables = {
        "items": _table([event for event in events if isinstance(event, _Item)], "item", first_ranking, counts),
        "users": _table([event for event in events if isinstance(event, _User)], "user", first_ranking, counts),
    }

    examples = (
        _example(ranking, liked, skipped, outcomes[str(ranking.id)])
        for ranking, liked, skipped in _with_histories(events, rankings, history, liked_events)
    )
    return write_data(output, examples, tables, progress) | counts


def _read(sources: Sequence[Path], counts: Counter[str], progress: Progress) -> Iterator[_AnyEvent]:
    decode = msgspec.json.Decoder(_AnyEvent).decode
    seen: dict[tuple[type, str], _AnyEvent] = {}
    for number, (place, text) in enumerate(chain.from_iterable(map(_texts, sources))):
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


def _texts(source: Path) -> Iterator[tuple[str, bytes]]:
    """JSON Lines, or one JSON array."""
    lines = read_lines(source)
    for place, line in lines:
        if not line.startswith(b"["):
            yield place, line
            continue
        try:
            array = msgspec.json.decode(b"\n".join([line, *(rest for _, rest in lines)]), type=list[msgspec.Raw])
        except (msgspec.DecodeError, RecursionError) as error:
            raise DataError(f"{place}: {error}") from None
        yield from ((f"{source}, event {number}", bytes(raw)) for number, raw in enumerate(array, 1))


def _milliseconds(time: Any) -> int | None:
    if isinstance(time, str) and time.isascii() and time.isdigit():
        time = float(time)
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


def _outcomes(
    events: Sequence[_AnyEvent], rankings: dict[str, _Ranking], counts: Counter[str]
) -> dict[str, list[dict[str, Any]]]:
    outcomes = defaultdict(list)
    for event in events:
        if isinstance(event, _Interaction):
            ranking = None if event.ranking is None else rankings.get(str(event.ranking))
            if ranking and any(str(item.id) == str(event.item) for item in ranking.items):
                outcome = {"action": str(event.item), "event": event.type, "timestamp": event.timestamp}
                outcomes[str(ranking.id)].append(outcome)
                counts["outcomes"] += 1
            else:
                counts["interactions outside any ranking, used only in histories"] += 1
    return outcomes


def _with_histories(
    events: Sequence[_AnyEvent], rankings: dict[str, _Ranking], size: int, liked_events: Collection[str]
) -> Iterator[tuple[_Ranking, list[str], list[str]]]:
    liked: dict[Any, dict[str, None]] = defaultdict(dict)
    skipped: dict[Any, dict[str, None]] = defaultdict(dict)

    def latest(items: dict[str, None]) -> list[str]:
        return list(islice(reversed(items), size))[::-1]

    for _, group in groupby(events, attrgetter("timestamp")):
        # Events of one moment are not before each other, so all its examples are written first.
        moment = [event for event in group if isinstance(event, _Visit)]
        for event in moment:
            if isinstance(event, _Ranking):
                yield event, latest(liked[event.visitor]), latest(skipped[event.visitor])
        for event in moment:
            if isinstance(event, _Ranking):
                for item in (str(item.id) for item in event.items if event.visitor):
                    if item not in liked[event.visitor]:
                        skipped[event.visitor][item] = skipped[event.visitor].pop(item, None)
            elif event.type in liked_events if liked_events else event.type != "impression":
                ranking = rankings.get(str(event.ranking))
                if visitor := (ranking and ranking.visitor) or event.visitor:
                    skipped[visitor].pop(str(event.item), None)
                    liked[visitor][str(event.item)] = liked[visitor].pop(str(event.item), None)


def _example(ranking: _Ranking, liked: list[str], skipped: list[str], outcomes: list[dict[str, Any]]) -> dict[str, Any]:
    visit = {"user": ranking.user, "session": ranking.session}
    shared = {name: str(value) for name, value in visit.items() if value is not None}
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
        "shared": shared | _values(ranking.fields) | {"liked": liked, "skipped": skipped},
        "actions": actions,
        "outcomes": outcomes + labels,
    }


def _table(events: Sequence[_Item | _User], key: str, first_ranking: int, counts: Counter[str]) -> Any:
    """Each key's latest value of each field."""
    rows: dict[str, dict[str, Any]] = defaultdict(dict)
    for event in events:
        row, values = rows[str(getattr(event, key))], _values(event.fields)
        if event.timestamp > first_ranking and any(row.get(name, value) != value for name, value in values.items()):
            counts[f"{key} updates during the log, which earlier examples will see too"] += 1
        row |= values
    names = dict.fromkeys(name for row in rows.values() for name in row)
    columns = {f"<{key}>" if key in names else key: pyarrow.array(list(rows), pyarrow.string())}
    for name in names:
        try:
            columns[name] = pyarrow.array([row.get(name) for row in rows.values()])
        except (pyarrow.ArrowException, OverflowError) as error:
            raise DataError(f"the {key} field {name!r} has values of several types: {error}") from None
    return pyarrow.table(columns)
