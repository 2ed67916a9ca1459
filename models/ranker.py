"""Ranks requests with one verified package. The worker, `rank` and in-process callers all use it."""

import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from rankstream.features.runtime.evaluator import isolating
from rankstream.features.runtime.row_cache import RowCache
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.algorithms.hyperparameters import Hyperparameters
from rankstream.models.algorithms.loader import load_algorithm
from rankstream.models.clock import unix_ms
from rankstream.models.packages import goldens
from rankstream.models.packages.package import Package
from rankstream.models.packages.reader import PackageReader
from rankstream.models.pipeline.stats import BatchStats
from rankstream.models.scoring import Patience, ReadCounters, Scoring
from rankstream.models.unscored import Unscored
from rankstream.models.wire import responses
from rankstream.models.wire.codec import RequestDecoder
from rankstream.models.wire.messages import AnyRequest, Audit, Problem, RawRequest, Response
from rankstream.models.wire.responses import AuditForm, Result


class Ranker:
    """Ranks in this process, from a package file, with no Kafka or Redis. Use one for each thread.

        ranker = Ranker("algorithm.py", "shop.zip")
        ranker.rank({"id": 1, "shared": {"region": "north"}, "actions": [{"id": "a"}, {"id": "b"}]})

    Raises PackageError if the code does not compute what the package was trained on. Live counters are empty here.
    """

    def __init__(
        self,
        algorithm: Algorithm | str | os.PathLike[str],
        parameters: PackageReader | str | os.PathLike[str],
        *,
        cache: RowCache | None = None,
        turn: goldens.Turn = nullcontext,
        verify: bool = True,
        counters: ReadCounters | None = None,
        hyperparameters: Hyperparameters | None = None,
    ) -> None:
        self.algorithm = algorithm if isinstance(algorithm, Algorithm) else load_algorithm(algorithm)
        self.parameters = parameters if isinstance(parameters, PackageReader) else Package(parameters)
        self.scoring = scoring = Scoring(
            self.algorithm, self.parameters, counters=counters, hyperparameters=hyperparameters
        )
        if verify:
            # On a cache of its own, so that the rows come from the store, and serving can go on beside it.
            goldens.verify(scoring, turn)
        scoring.use_cache(cache or RowCache())
        settings = hyperparameters or self.parameters.manifest.hyperparameters
        self._unscored = Unscored(
            self.algorithm, settings, scoring.constants, lambda: scoring.lookups, scoring.counters
        )
        self._decoder = RequestDecoder.for_requests(self.algorithm.graph)

    def rank(self, request: RawRequest) -> Response:
        """Raises InvalidMessage for an invalid request. One that cannot be scored is `degraded`."""
        return self.rank_many([request])[0]

    def rank_many(self, requests: Sequence[RawRequest]) -> list[Response]:
        """The same results as `rank` on each, for much less CPU."""
        decoded = list(map(self.decode, requests))
        return [response for response, _ in self.rank_decoded(decoded, [None] * len(decoded))]

    def audit(self, request: RawRequest) -> Audit:
        """The request's feature values and scores. Raises FeatureError, with the code's traceback."""
        ((_, audit),) = self._rank([(self.decode(request), "plain")])
        assert audit is not None
        return audit

    def rank_decoded(
        self,
        requests: Sequence[AnyRequest],
        audited: Sequence[AuditForm],
        stats: BatchStats | None = None,
        deadline: float | None = None,
    ) -> list[Result]:
        """Never raises: a request that fails is degraded, and the others are ranked as if alone."""
        items = list(zip(requests, audited, strict=True))
        results = isolating(partial(self._rank, stats=stats, patience=Patience(deadline)), items)
        return [
            self.degraded(*item, responses.cause_of(result)) if isinstance(result, Exception) else result
            for item, result in zip(items, results, strict=True)
        ]

    def degraded(self, request: AnyRequest, audited: AuditForm, cause: Problem) -> Result:
        """It waits for nothing: a rule applies if the rows that it reads are at hand."""
        self.scoring.patience = Patience(time.time())
        slate = self._unscored.place(request)
        return responses.degraded(self.algorithm, self.parameters.id, request, audited, cause, slate)

    def _rank(
        self,
        items: Sequence[tuple[AnyRequest, AuditForm]],
        stats: BatchStats | None = None,
        patience: Patience | None = None,
    ) -> list[Result]:
        requests, audited = zip(*items, strict=True)
        batch, scores = self.scoring.score(requests, stats, patience)
        return responses.ranked(self.algorithm, self.parameters.id, audited, batch, scores, self.scoring.policy)

    def decode(self, raw: RawRequest) -> AnyRequest:
        request = self._decoder.decode(raw) if isinstance(raw, bytes) else self._decoder.convert(dict(raw))
        if request.timestamp is None:
            request.timestamp = unix_ms()
        return request
