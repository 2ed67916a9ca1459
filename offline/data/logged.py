"""Decoded examples, with their outcomes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from rankstream.features.columns.actions import LEFT_OUT, positions_by_id
from rankstream.features.errors import brief
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Entry
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.requests import Action, Example, Id, Outcome, to_milliseconds


class Logged(msgspec.Struct, frozen=True):
    """A decoded example, with its place in the log and its outcomes."""

    example: Example[Any, Any, Any]
    place: str
    clock: int
    outcomes: Mapping[int, Sequence[Outcome]]
    """The outcomes of each action that was shown, by its position in the request, in the order shown."""
    open_outcomes: dict[str, list[Outcome]] | None = None
    """The outcomes by action, if the example has left out its actions. Then nothing was shown."""


def with_candidates(logged: Logged, actions: Sequence[Any]) -> Logged:
    """An example that has left out its actions, with these in their place. An outcome on any other is lost."""
    earned, actions = logged.open_outcomes or {}, tuple(actions)
    outcomes = {position: earned.get(action.id, ()) for position, action in enumerate(actions)}
    example = msgspec.structs.replace(logged.example, actions=actions)
    return Logged(example, logged.place, logged.clock, outcomes, earned)


def with_earning_actions(logged: Logged, action_type: Any = Action) -> Logged:
    """An example in which each outcome's action is among the actions, as counting needs."""
    if logged.open_outcomes is None:
        return logged
    return with_candidates(logged, [action_type(id=action) for action in logged.open_outcomes])


class Spellings(dict[str, tuple[str, str]]):
    """How each event is spelt, and where it was first, by its name in lower case."""

    def note(self, event: str, place: str) -> None:
        """Record an event's spelling, and refuse a second one."""
        first, _ = self.setdefault(event.casefold(), (event, place))
        if first != event:
            raise DataError(f"{place}: the event {brief(event)} is {brief(first)} earlier in the log; spell it one way")

    def merge(self, other: "Spellings") -> None:
        """Record the spellings of another part of the log."""
        for event, place in other.values():
            self.note(event, place)


class ExampleReader:
    """A decoder of entries into an algorithm's types. With no graph, `shared` is a dict and an action an id."""

    def __init__(self, graph: FeatureGraph | None, known_by: int | None = None) -> None:
        self.spellings = Spellings()
        self._noted_events: set[str] = set()
        self._decoder = RequestDecoder(Example, graph)
        self._known_by = math.inf if known_by is None else known_by

    def __call__(self, entry: Entry) -> Logged:
        record = entry.record
        try:
            example = self._decoder.decode(record) if isinstance(record, bytes) else self._decoder.convert(record)
            if example.actions is LEFT_OUT:  # type: ignore[comparison-overlap]
                return Logged(example, entry.place, entry.clock, {}, self._open_outcomes(example, entry.place))
            return Logged(example, entry.place, entry.clock, self._outcomes(example, entry.place))
        except InvalidMessage as error:
            advice = "; an algorithm needs `graph.candidates` for such a log" * (
                entry.is_open and "`actions`" in str(error)
            )
            raise DataError(f"{entry.place}: {error}{advice}") from None

    def _outcomes(self, example: Example[Any, Any, Any], place: str) -> dict[int, Sequence[Outcome]]:
        if example.ranking is None and not example.outcomes:
            return dict.fromkeys(range(len(example.actions)), ())
        positions = positions_by_id(example.actions)
        shown: Iterable[int] = positions.values()
        if example.ranking is not None:
            ranked = [(_position(positions, entry.id, "ranking"), entry.seen) for entry in example.ranking]
            shown = (position for position, is_seen in ranked if is_seen)
        outcomes: dict[int, Sequence[Outcome]] = dict.fromkeys(shown, ())
        earned: dict[int, list[Outcome]] = {}
        for given in example.outcomes:
            position, outcome = _position(positions, given.action, "outcomes"), self._checked(given, place)
            if position in outcomes and self._is_known(example, outcome):
                earned.setdefault(position, []).append(outcome)
        outcomes.update(earned)
        return outcomes

    def _open_outcomes(self, example: Example[Any, Any, Any], place: str) -> dict[str, list[Outcome]]:
        if example.ranking:
            raise InvalidMessage("an example with a `ranking` needs its `actions`")
        outcomes: dict[str, list[Outcome]] = {}
        for given in example.outcomes:
            outcome = self._checked(given, place)
            if self._is_known(example, outcome):
                outcomes.setdefault(str(outcome.action), []).append(outcome)
        return outcomes

    def _is_known(self, example: Example[Any, Any, Any], outcome: Outcome) -> bool:
        return example.timestamp is None or (outcome.timestamp or 0) < self._known_by

    def _checked(self, outcome: Outcome, place: str) -> Outcome:
        """An outcome with its event trimmed, and its time in Unix milliseconds."""
        if not math.isfinite(outcome.value):
            raise InvalidMessage(f"an outcome's `value` is {outcome.value}")
        event = outcome.event.strip()
        if not event:
            raise InvalidMessage("an outcome's `event` is empty")
        if event not in self._noted_events:
            self.spellings.note(event, place)
            self._noted_events.add(event)
        if outcome.timestamp is None and event == outcome.event:
            return outcome
        time_ms = to_milliseconds(outcome.timestamp, "outcomes.timestamp")
        return msgspec.structs.replace(outcome, event=event, timestamp=time_ms)


def _position(positions: Mapping[str, int], action: Id, field: str) -> int:
    position = positions.get(str(action))
    if position is None:
        raise InvalidMessage(f"`{field}` names {brief(action)}, which is not among the `actions`")
    return position
