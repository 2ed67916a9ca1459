"""What the stages hand to each other: a state for each request, and a batch of those that share a context."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import msgspec

from rankstream.features.columns.types import Floats, Index
from rankstream.features.graph.counters import Reading
from rankstream.features.graph.tables import Lookups
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.features.runtime.counters import CounterLookups
from rankstream.features.runtime.live_tables import LiveLookups, TableReading
from rankstream.ranking.formats.codec import Codec, Document
from rankstream.ranking.messages.problems import STALE_DATA, problem
from rankstream.ranking.messages.requests import AnyRequest, Split
from rankstream.ranking.messages.responses import Answer, Problem
from rankstream.ranking.pipeline.context import Context
from rankstream.ranking.pipeline.stats import BatchStats
from rankstream.ranking.pipeline.store_access import StoreAccess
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
    _counters: CounterLookups | None = None
    _live: LiveLookups | None = None

    def __init__(
        self, context: Context, states: Sequence[RequestState], access: StoreAccess, cause: Problem | None = None
    ) -> None:
        self.context, self.states, self.access, self.stats = context, states, access, access.stats
        self.requests: Sequence[AnyRequest] = [state.request for state in states]
        self.cause = cause
        """The reason that the requests cannot be scored, if there is one."""
        self.lookups: Lookups = access
        if context.live:
            self.lookups = self._live = LiveLookups(
                access, context.live, access.through, len(states), access.check_loaded
            )
        if context.reads_counters:
            self.lookups = self._counters = CounterLookups(self.lookups, context.counters and access, self.requests)

    @staticmethod
    def of(context: Context, requests: Iterable[Any], *, is_audited: bool = False) -> "Batch":
        """A batch of decoded requests, with no deadline."""
        states = [RequestState(request, is_audited) for request in requests]
        return Batch(context, states, StoreAccess(context, BatchStats()))

    def restarted(self, part: slice = slice(None), cause: Problem | None = None) -> "Batch":
        """A new batch of some of these requests, under the same deadline."""
        return Batch(self.context, self.states[part], self.access, cause)

    def part(self, part: slice) -> "Batch":
        """A new batch of some of these requests, each with the actions that it has now."""
        batch = self.restarted(part)
        batch.requests = self.requests[part]
        return batch

    def problem(self, number: int) -> Problem | None:
        """The reason that one request is degraded: it was not scored, or was scored on what may be out of date."""
        if self.cause:
            return self.cause
        reason = (self._live and self._live.stale.get(number)) or (self._counters and self._counters.stale.get(number))
        return problem(STALE_DATA, reason) if reason else None

    def readings(self, number: int) -> dict[str, Reading] | None:
        """The counters' rows that one request has read, if it has read any."""
        return (self._counters and self._counters.readings(number)) or None

    def table_readings(self) -> Sequence[Mapping[str, TableReading]]:
        """The versions of live rows that each request has read. It is empty if the algorithm has no live table."""
        return self._live.readings() if self._live else ()


def with_actions(request: AnyRequest, positions: Index) -> AnyRequest:
    """A copy of a request that has only the actions at these positions."""
    narrowed = copy(request)
    narrowed.actions = tuple(map(request.actions.__getitem__, positions.tolist()))
    return narrowed
