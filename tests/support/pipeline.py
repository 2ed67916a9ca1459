"""Runs the pipeline as a pool process does, with no worker around it."""

import json

import msgpack

from rankstream.ranking.pipeline import runner
from rankstream.ranking.pipeline.routes import Routes
from rankstream.ranking.prediction import model_features


def answers(contexts, *requests, arrival_ms=None, failure=None, **options):
    """A request is bytes, or a dict that is sent as MessagePack."""
    contexts = contexts if isinstance(contexts, list) else [contexts]
    routes = Routes({context.algorithm.name: context for context in contexts}, **options)
    records = [(msgpack.packb(request) if isinstance(request, dict) else request, arrival_ms) for request in requests]
    return runner.answer(records, routes, failure=failure)


def response(context, request, **options):
    (answer,) = answers(context, json.dumps(request).encode(), **options)
    return json.loads(answer.response)


def predictions(ranker, model, *requests):
    features = model_features(ranker.context, model, list(map(ranker.decode, requests)))
    return ranker.context.models[model].predict(features)
