"""One model's prediction for one record, which is an action's fields with an optional `shared` beside them."""

from functools import cache
from typing import get_type_hints

import msgspec

from rankstream.features.errors import FeatureError
from rankstream.models.errors import InvalidMessage
from rankstream.models.ranker import Ranker
from rankstream.models.wire import responses
from rankstream.models.wire.codec import decode_map, encode, is_json
from rankstream.models.wire.messages import Answer, Record


class Prediction(msgspec.Struct, frozen=True, omit_defaults=True):
    model: str
    parameters: str
    meaning: str
    score: float | None = None
    label: str | None = msgspec.field(default=None, name="class")
    probabilities: dict[str, float] | None = None
    missing: tuple[str, ...] = ()
    """The model's features that the record gave no value."""


def predict(ranker: Ranker, model: str, record: Record) -> Answer:
    value, arrival_ms = record
    if model not in ranker.scoring.models:  # A swap came between.
        return Answer("error", None, (), responses.problem("unknown_model", f"there is no model {model!r} now"))
    try:
        action = decode_map(value)
        request = {"id": 0, "shared": action.pop("shared", None), "timestamp": arrival_ms}
        if not (is_named := action.get("id") is not None):
            action["id"] = -1 if _has_numbers_for_ids(ranker.algorithm.graph.action_type) else "record"
        decoded = ranker.decode(request | {"actions": [action]})
    except InvalidMessage as error:
        return Answer("error", None, (), responses.problem("invalid_request", str(error).replace("$.actions[0]", "$")))
    scorer = ranker.scoring.models[model]
    try:
        batch = ranker.scoring.features_for(model, [decoded])
        names = [one.name for one in scorer.info.features]
        missing = tuple(name for name in names if batch.values(name) == [None])
        if len(missing) == len(names) and not is_named:
            raise FeatureError(f"the record gives none of the model's features: {', '.join(names)}")
        (result,) = scorer.predict(batch).tolist()
    except Exception as error:
        return Answer("degraded", None, (), responses.cause_of(error))
    chances = dict(zip(scorer.info.classes, result, strict=True)) if scorer.info.classes else None
    score, label = (None, max(chances, key=chances.__getitem__)) if chances else (result, None)
    prediction = Prediction(model, ranker.parameters.id, scorer.info.score, score, label, chances, missing)
    return Answer("ok", encode(prediction, is_json(value)), (), None)


@cache
def _has_numbers_for_ids(action_type: type) -> bool:
    return get_type_hints(action_type)["id"] is int
