"""The pipeline for callers in this process, which get records in place of bytes."""

from collections.abc import Sequence

from rankstream.features.kernels import load_kernels
from rankstream.features.runtime.sources import StoreAccess
from rankstream.features.runtime.stats import BatchStats
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.formats.decoder import load
from rankstream.ranking.messages.requests import RankedRequest, RawRequest, with_columns
from rankstream.ranking.messages.responses import Audit, Response
from rankstream.ranking.pipeline.batch import Batch, RequestState
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.encode import results
from rankstream.ranking.pipeline.runner import THROUGH_SLATE, rank, run


class ProgramRanker:
    """A ranker that runs one program in this process. Use one for each thread."""

    def __init__(self, bound: BoundProgram) -> None:
        load_kernels()
        self.bound, self.algorithm = bound, bound.algorithm

    def rank(self, request: RawRequest) -> Response:
        """The response to a request. It raises `InvalidMessage`, and is `degraded` if the request cannot be scored."""
        return self.rank_many([request])[0]

    def rank_many(self, requests: Sequence[RawRequest]) -> list[Response]:
        """The same responses as `rank` would give to each request, for much less CPU."""
        parts = rank(self._batch(requests, is_audited=False)) if requests else []
        return [response for part in parts for response, _ in results(part)]

    def audit(self, request: RawRequest) -> Audit:
        """The request's feature values and scores. It raises `FeatureError`, with the code's traceback."""
        ((_, audit),) = results(run(self._batch([request], is_audited=True), THROUGH_SLATE))
        assert audit
        return audit

    def decode(self, raw: RawRequest) -> RankedRequest:
        """A request in the algorithm's types. Its timestamp is now, unless it has one."""
        decoder = self.bound.program.decoder
        if isinstance(raw, bytes):
            request, _ = decoder.read_for_ranking(load(raw))
        else:
            request = with_columns(decoder.convert(dict(raw)))
        if request.timestamp is None:
            request.timestamp = unix_ms()
        return request

    def _batch(self, requests: Sequence[RawRequest], is_audited: bool) -> Batch:
        states = [RequestState(self.decode(request), is_audited) for request in requests]
        return Batch(self.bound, states, StoreAccess(BatchStats()))
