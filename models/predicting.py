"""One model's prediction for one record, which is an action's fields with an optional `shared` beside them."""

import msgspec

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


def predict(ranker: Ranker, model: str, record: Record) -> Answer:
    value, arrival_ms = record
    if model not in ranker.scoring.models:  # A swap came between.
        return Answer("error", None, (), responses.problem("unknown_model", f"there is no model {model!r} now"))
    try:
        action = decode_map(value)
        request = {"id": 0, "shared": action.pop("shared", None), "timestamp": arrival_ms}
        decoded = ranker.decode(
            request | {"actions": [action | {"id": "record" if action.get("id") is None else action["id"]}]}
        )
    except InvalidMessage as error:
        return Answer("error", None, (), responses.problem("invalid_request", str(error).replace("$.actions[0]", "$")))
    try:
        (result,), info = ranker.scoring.predict(model, [decoded]).tolist(), ranker.scoring.models[model].info
    except Exception as error:
        return Answer("degraded", None, (), responses.cause_of(error))
    if info.classes:
        chances = dict(zip(info.classes, result, strict=True))
        prediction = Prediction(
            model, ranker.parameters.id, info.score, None, max(chances, key=chances.__getitem__), chances
        )
    else:
        prediction = Prediction(model, ranker.parameters.id, info.score, result)
    return Answer("ok", encode(prediction, is_json(value)), (), None)
