"""One model's prediction for one record, which is an action's fields with an optional `shared` beside them."""

from collections.abc import Sequence
from functools import cache
from typing import get_type_hints

import msgspec

from rankstream.features.errors import FeatureError
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.ranking.formats.decoder import decode_map
from rankstream.ranking.formats.registry import codec_of
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.problems import cause_of, problem
from rankstream.ranking.messages.requests import AnyRequest
from rankstream.ranking.messages.responses import Answer, Problem, Record
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import BoundProgram


class Prediction(msgspec.Struct, frozen=True, omit_defaults=True):
    """The answer to `/predict`."""

    model: str
    parameters: str
    meaning: str
    score: float | None = None
    label: str | None = msgspec.field(default=None, name="class")
    probabilities: dict[str, float] | None = None
    missing: tuple[str, ...] = ()
    """The model's features that the record gave no value."""
    error: Problem | None = None
    """A `stale_data` problem, if the prediction rests on values that may be out of date."""


def predict(bound: BoundProgram, model: str, record: Record) -> Answer:
    """One model's answer to one record. It never raises."""
    value, arrival_ms = record
    if model not in bound.parameters.models:  # A swap came between.
        return Answer("error", None, (), problem("unknown_model", f"there is no model {model!r} now"))
    try:
        action = decode_map(value)
        request = {"id": 0, "shared": action.pop("shared", None), "timestamp": arrival_ms}
        is_named = action.get("id") is not None
        if not is_named:
            action["id"] = -1 if _has_numbers_for_ids(bound.algorithm.graph.action_type) else "record"
        decoded = bound.program.decoder.convert(request | {"actions": [action]})
    except InvalidMessage as error:
        return Answer("error", None, (), problem("invalid_request", str(error).replace("$.actions[0]", "$")))
    scorer = bound.parameters.models[model]
    try:
        computed = _computed(bound, model, [decoded])
        batch = computed.features
        names = [feature.name for feature in scorer.info.features]
        missing = tuple(name for name in names if batch.values(name) == [None])
        if len(missing) == len(names) and not is_named:
            raise FeatureError(f"the record gives none of the model's features: {', '.join(names)}")
        (result,) = scorer.predict(batch).tolist()
    except Exception as error:
        return Answer("degraded", None, (), cause_of(error))
    chances = dict(zip(scorer.info.classes, result, strict=True)) if scorer.info.classes else None
    score, label = (None, max(chances, key=chances.__getitem__)) if chances else (result, None)
    prediction = Prediction(
        model, str(bound.parameters.package_id), scorer.info.score, score, label, chances, missing, computed.problem(0)
    )
    return Answer("ok", codec_of(value).encode(prediction), (), None)


def model_features(bound: BoundProgram, model: str, requests: Sequence[AnyRequest]) -> FeatureBatch:
    """The features of one model alone, for every action."""
    return _computed(bound, model, requests).features


def _computed(bound: BoundProgram, model: str, requests: Sequence[AnyRequest]) -> Batch:
    batch = Batch.of(bound, requests)
    batch.features = batch.evaluate(bound.program.model_plans[model])
    return batch


@cache
def _has_numbers_for_ids(action_type: type) -> bool:
    return get_type_hints(action_type)["id"] is int
