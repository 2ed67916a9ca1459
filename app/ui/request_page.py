"""The page of one request: how one package ranks it, or two side by side."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

from rankstream.features.columns.actions import plain_id
from rankstream.features.errors import RankstreamError
from rankstream.offline.data.logged import ExampleReader
from rankstream.offline.debugging.explanation import Contrast, Explained, Explanation, explain
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.formats.codec import Document
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.messages.requests import Example, Id
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.prediction import model_features
from rankstream.ui.package_index import Choice, Loaded
from rankstream.ui.request_source import RequestRecord
from rankstream.ui.titles import Titles


class Side(NamedTuple):
    """How one package ranks the request."""

    choice: Choice
    explanation: Explanation
    titles: dict[str, str]
    chosen: Explained
    contrast: Contrast | None
    warnings: list[str]

    @property
    def rival(self) -> str | None:
        """The action that the chosen one is set against."""
        pair = self.contrast
        return str(pair.lower if pair.higher == self.chosen.id else pair.higher) if pair else None

    @property
    def ranks(self) -> dict[str, int | None]:
        """The rank of each action, by id."""
        return {str(action.id): action.rank for action in self.explanation.actions}


def side_of(case: RequestRecord, loaded: Loaded, titles: Titles, x: str | None, y: str | None) -> Side:
    """One package's side. It looks at action `x`, by default the first, against `y`, by default its neighbour."""
    bound, warnings = loaded.bound, list(loaded.warnings)
    explanation = explain(bound, case.entry, case.audit)
    by_id = {str(action.id): action for action in explanation.actions}
    try:
        named = titles.of(bound, case.record.get("actions") or [{"id": name} for name in by_id])
    except RankstreamError as error:
        named = {}
        warnings.append(str(error))
    x, y = (name and _id_of(name, {action_id: named.get(action_id, "") for action_id in by_id}) for name in (x, y))
    warnings += [
        explanation.provenance.why_missing(name)
        if explanation.provenance
        else f"{name} is not among the request's actions, so the caller never sent it."
        for name in (x, y)
        if name and name not in by_id
    ]
    chosen = by_id.get(x or "", explanation.actions[0])
    place = explanation.actions.index(chosen)
    neighbours = explanation.actions[max(0, place - 1) : place + 2]
    other = next(
        (candidate for candidate in (by_id.get(y or ""), *neighbours) if candidate and candidate is not chosen), None
    )
    contrast = explanation.contrast(chosen.id, other.id) if other else None
    return Side(loaded.choice, explanation, named, chosen, contrast, warnings)


def _id_of(typed: str, titles: Mapping[str, str]) -> str:
    """The id that was typed, or else that of the first action with this title, or with it in its title."""
    text = typed.strip()
    folded = {action_id: title.casefold() for action_id, title in titles.items()}
    matches = chain(
        (spelling for spelling in (typed, text) if spelling in titles),
        (action_id for action_id, title in folded.items() if title == text.casefold()),
        (action_id for action_id, title in folded.items() if text.casefold() in title),
    )
    return next(matches, text)


def unknown_field_warnings(case: RequestRecord, bound: BoundProgram) -> list[str]:
    """The warning on the fields of a valid request that the algorithm does not declare, if there are any."""
    names = RequestDecoder(Example, bound.algorithm.graph).unknown_fields(Document(case.record))
    return [f"The algorithm does not declare these fields, so they were ignored: {', '.join(names)}"] if names else []


def shown_of(case: RequestRecord) -> dict[str, tuple[int, Any]]:
    """The position and the slot in which each action was shown, by id. With no `ranking`, a log's order was shown."""
    ranking = case.record.get("ranking")
    if ranking is None:
        ranking = case.record.get("actions") or () if case.from_log and "outcomes" in case.record else ()
        return {str(action["id"]): (number, None) for number, action in enumerate(ranking, 1)}
    return {str(e["id"]): (e.get("position") or number, e.get("slot")) for number, e in enumerate(ranking, 1)}


def predictions_of(case: RequestRecord, bound: BoundProgram) -> list[tuple[Id, dict[str, Any]]]:
    """Each action with each model's score or class probabilities, for a package that does not rank."""
    request = ExampleReader(bound.algorithm.graph)(case.entry).example
    request.timestamp = request.timestamp or unix_ms()
    rows: list[tuple[Id, dict[str, Any]]] = [(plain_id(action.id), {}) for action in request.actions]
    for name, model in bound.parameters.models.items():
        for (_, row), predicted in zip(
            rows, model.predict(model_features(bound, name, [request])).tolist(), strict=False
        ):
            labels = [f"{name}: {label}" for label in model.info.classes or ()]
            row |= dict(zip(labels, predicted, strict=True)) if labels else {name: predicted}
    return rows


def outcomes_of(case: RequestRecord) -> Mapping[str, list[str]]:
    """The events that each action had, by id."""
    events = defaultdict(list)
    for outcome in case.record.get("outcomes") or ():
        events[str(outcome["action"])].append(outcome["event"])
    return dict(events)
