"""The records that answer a request."""

import os
import random
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from rankstream.features.graph.counters import Reading
from rankstream.features.runtime.versions import TableReading
from rankstream.ranking.messages.requests import Id, Split


class Ranked(Struct, frozen=True, gc=False, omit_defaults=True):
    """One entry of a response's ranking."""

    id: Id
    score: float | None
    probability: float | None = None
    slot: Id | None = None


class Problem(Struct, frozen=True):
    """The reason that a request was refused or degraded: a code for programs, and a message for people."""

    code: str
    message: str


class Response(Struct, frozen=True, omit_defaults=True):
    """The answer to a request, which holds its ranking, best first.

    >>> response = Ranker("algorithm.py", "shop.zip").rank({"id": 7, "actions": [{"id": "a"}]})
    >>> response.id, response.status, response.ranking[0].id
    (7, 'ok', 'a')
    """

    id: Id
    attempt: str
    status: Literal["ok", "degraded", "error"]
    algorithm: str | None
    version: str | None
    parameters: str | None
    ranking: list[Ranked]
    error: Problem | None = None
    variant: str | None = None
    experiment: Split | None = None
    cut: int = 0
    """How many entries were left off the ranking's end, so that Kafka would take the response."""


class Audit(Struct, frozen=True, omit_defaults=True):
    """The feature values and the scores that one answer was made from.

    >>> Ranker("algorithm.py", "shop.zip").audit({"id": 7, "actions": [{"id": "a", "relevance": 0.5}]}).features
    {'relevance': [0.5]}
    """

    id: Id
    attempt: str
    timestamp: int | None
    algorithm: str
    version: str
    parameters: str | None
    actions: list[Id]
    shared: dict[str, Any]
    features: dict[str, Any]
    scores: list[float | None]
    counters: dict[str, Reading] | None = None
    variant: str | None = None
    shadow: bool = False
    tables: Mapping[str, TableReading] | None = None
    part: int | None = None
    parts: int | None = None


Record = tuple[bytes | None, int | None]
"""A message's value, and the time of its arrival in Unix milliseconds."""


class Answer(Struct, frozen=True, array_like=True, gc=False):
    """All that a worker sends for one record, encoded."""

    status: str
    response: bytes | None
    """The response, or `None` where the request has no readable id."""
    audits: Sequence[bytes]
    problem: Problem | None
    algorithm: str | None = None
    contradicts: bool = False
    """Whether an invalid request had the right form, and only its parts disagreed."""
    unknown_fields: Sequence[str] = ()
    served: tuple[bytes, bytes] | None = None
    """The key and the value of the record that tells the counters of this response, where they need one."""


_random = random.Random()
os.register_at_fork(after_in_child=_random.seed)


def new_attempt() -> str:
    """A random name for one answer to a request."""
    return _random.getrandbits(64).to_bytes(8).hex()
