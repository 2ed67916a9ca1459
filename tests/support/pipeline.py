"""Runs the pipeline as a pool process does, with no worker around it."""

import json

import msgpack

from rankstream.ranking.pipeline import runner
from rankstream.ranking.pipeline.routes import Routes
from rankstream.ranking.prediction import model_features


def answers(programs, *requests, arrival_ms=None, failure=None, **options):
    """A request is bytes, or a dict that is sent as MessagePack."""
    programs = programs if isinstance(programs, list) else [programs]
    routes = Routes({bound.algorithm.name: bound for bound in programs}, **options)
    records = [(msgpack.packb(request) if isinstance(request, dict) else request, arrival_ms) for request in requests]
    return runner.answer(records, routes, failure=failure)


def response(bound, request, **options):
    (answer,) = answers(bound, json.dumps(request).encode(), **options)
    return json.loads(answer.response)


def predictions(ranker, model, *requests):
    features = model_features(ranker.bound, model, list(map(ranker.decode, requests)))
    return ranker.bound.parameters.models[model].predict(features)
