"""What the stages hand to each other: a state for each request, and a batch of those that share a program."""

import math
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import msgspec

from rankstream.features.columns.types import Floats, Index
from rankstream.features.compiler.plan import Plan
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.evaluator import Known
from rankstream.features.runtime.sources import StoreAccess, TableReader
from rankstream.features.runtime.stats import BatchStats
from rankstream.ranking.candidates.selection import Selection
from rankstream.ranking.formats.codec import Codec, Document
from rankstream.ranking.messages.problems import STALE_DATA, problem
from rankstream.ranking.messages.requests import RankedRequest, Split, with_columns
from rankstream.ranking.messages.responses import Answer, Problem
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.slate.builder import SlateBuilder
from rankstream.ranking.slate.policy import Slate


class RequestState(msgspec.Struct, gc=False):
    """What is known of one request on its way through the pipeline."""

    request: Any
    """The request in its algorithm's types, or `None` if the message is invalid."""
    is_audited: bool = False
    codec: Codec | None = None
    """The format of the message, or `None` for a caller in this process."""
    document: Document | None = None
    algorithm: str = ""
    arrival_ms: int | None = None
    unknown_fields: Sequence[str] = ()
    schema_format: str | None = None
    """The format of the message's schema, if it has one. `codec` and `document` are then those of its plain form."""
    variant: str | None = None
    split: Split | None = None
    is_shadow: bool = False
    deadline: float = math.inf
    """When its time runs out, by `time.time`."""
    answer: Answer | None = None


class Batch:
    """Requests that pass the stages together. Each stage reads what earlier ones have set, and sets its own part."""

    known: Known | None = None
    """What each source has found. `candidates` sets it, where a request has left out its actions."""
    selections: Mapping[int, Selection] = MappingProxyType({})
    """The selection of each such request, by its position."""
    filtered: Sequence[SlateBuilder]
    """Each request's builder after the rules that need no score. `filter` sets it where there is a first stage."""
    kept: Sequence[Index] | None = None
    """The positions that the remaining actions had. `shortlist` sets it, and narrows `requests`."""
    positions: Sequence[Sequence[int]] | None = None
    """The position that each action was shown in, in training."""
    features: FeatureBatch
    """The features, which `fetch` starts and `features` completes."""
    scores: Floats
    """The score of each action row of `features`, which `score` sets."""
    builders: Sequence[SlateBuilder] | None = None
    """Each request's builder, which the fallback sets in place of all the above."""
    slates: Sequence[Slate]
    """Each request's slate, which `slate` sets."""

    def __init__(
        self, bound: BoundProgram, states: Sequence[RequestState], access: StoreAccess, cause: Problem | None = None
    ) -> None:
        self.bound, self.program, self.states, self.stats = bound, bound.program, states, access.stats
        self.requests: Sequence[RankedRequest] = [state.request for state in states]
        self.reader = TableReader(bound.sources, self.requests, access, bound.filled_tables)
        self.cause = cause
        """The reason that the requests cannot be scored, if there is one."""

    @staticmethod
    def of(bound: BoundProgram, requests: Iterable[Any], *, is_audited: bool = False) -> "Batch":
        """A batch of decoded requests or examples, with no deadline."""
        states = [RequestState(with_columns(request), is_audited) for request in requests]
        return Batch(bound, states, StoreAccess(BatchStats()))

    def restarted(self, part: slice = slice(None), cause: Problem | None = None) -> "Batch":
        """A new batch of some of these requests, under the same deadline."""
        return Batch(self.bound, self.states[part], self.reader.access, cause)

    def part(self, part: slice) -> "Batch":
        """A new batch of some of these requests, each with the actions that it has now."""
        batch = self.restarted(part)
        batch.requests = self.requests[part]
        return batch

    def problem(self, number: int) -> Problem | None:
        """The reason that one request is degraded: it was not scored, or was scored on what may be out of date."""
        if self.cause:
            return self.cause
        reason = self.reader.stale.get(number)
        return problem(STALE_DATA, reason) if reason else None

    def evaluate(self, plan: Plan) -> FeatureBatch:
        """The outputs of one of the program's other plans, for the actions that the requests have now."""
        return self.bound.evaluator_of(plan).evaluate(self.requests, self.reader, self.known)
