"""The histories that an import adds to each user's examples."""

from collections.abc import Collection, Iterable, Iterator
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

import msgspec

from rankstream.features.graph.counters import IMPRESSION
from rankstream.offline.data.column_types import MISSING
from rankstream.offline.data.database import Database
from rankstream.ranking.formats.decoder import decode_map

_EXAMPLE, _SHOWN, _LIKED = range(3)
"""In this order within one moment, so that nothing of that moment is in an example's history."""

Like = tuple[str, int, str]
"""A user as `user_of` names them, a time and an action."""


def is_like(event: str, value: float, liked_events: Collection[str]) -> bool:
    """Whether an outcome counts as liking. With no `liked_events`, any that earns does."""
    return event.lower() in map(str.lower, liked_events) if liked_events else event.lower() != IMPRESSION and value > 0


def user_of(shared: dict[str, Any], fields: Iterable[str]) -> str | None:
    """A name for the user, from the first of the fields that has a value."""
    return next((f"{field}={shared[field]}" for field in fields if str(shared.get(field)).lower() not in MISSING), None)


def with_histories(
    database: Database,
    examples: Iterable[dict[str, Any]],
    fields: Collection[str],
    size: int,
    liked_events: Collection[str] = (),
    other_likes: Iterable[Like] = (),
) -> Iterator[dict[str, Any]]:
    """The examples, with the latest `size` actions that their user had `liked`, and had `skipped` when shown.

    An outcome counts from its own time, but never before its request has been made, whatever the clocks say.
    """

    def steps() -> Iterator[tuple[str | None, int, int, int, bytes]]:
        for number, example in enumerate(decode_map(msgspec.json.encode(example)) for example in examples):
            user, time = user_of(example["shared"], fields), example.get("timestamp", number)
            yield user, time, _EXAMPLE, number, msgspec.msgpack.encode(example)
            yield user, time, _SHOWN, number, msgspec.msgpack.encode([action["id"] for action in example["actions"]])
            for outcome in example["outcomes"]:
                if is_like(outcome["event"], outcome.get("value", 1), liked_events):
                    moment = max(time, outcome.get("timestamp", time)) if "timestamp" in example else time
                    yield user, moment, _LIKED, number, msgspec.msgpack.encode(outcome["action"])
        yield from ((user, time, _LIKED, -1, msgspec.msgpack.encode(action)) for user, time, action in other_likes)

    def completed(table: str) -> Iterator[tuple[int, bytes]]:
        for user, rows in groupby(database.rows(f"FROM {table} ORDER BY who, time, step, rowid"), itemgetter(0)):
            liked, skipped = dict[str, None](), dict[str, None]()
            for *_, step, number, content in rows:
                value = msgspec.msgpack.decode(content)
                if step == _EXAMPLE:
                    latest = (list(islice(reversed(actions), size))[::-1] for actions in (liked, skipped))
                    value["shared"] |= zip(("liked", "skipped"), latest, strict=True)
                    yield number, msgspec.msgpack.encode(value)
                elif user is not None and step == _SHOWN:
                    for action in (action for action in value if action not in liked):
                        skipped[action] = skipped.pop(action, None)
                elif user is not None:
                    liked[value] = skipped.pop(value, None) or liked.pop(value, None)

    table = database.load(steps(), who="string", time="int64", step="int8", number="int64", content="large_binary")
    table = database.load(completed(table), number="int64", content="large_binary")
    return (
        msgspec.msgpack.decode(content) for (content,) in database.rows(f"SELECT content FROM {table} ORDER BY number")
    )
