"""The pipeline for callers in this process, which get records in place of bytes."""

from collections.abc import Sequence

from rankstream.features.kernels import load_kernels
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.messages.requests import AnyRequest, RawRequest
from rankstream.ranking.messages.responses import Audit, Response
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.context import Context
from rankstream.ranking.pipeline.encode import results
from rankstream.ranking.pipeline.runner import THROUGH_SLATE, rank, run


class ContextRanker:
    """A ranker that runs one context in this process. Use one for each thread."""

    def __init__(self, context: Context) -> None:
        load_kernels()
        self.context, self.algorithm = context, context.algorithm

    def rank(self, request: RawRequest) -> Response:
        """The response to a request. It raises `InvalidMessage`, and is `degraded` if the request cannot be scored."""
        return self.rank_many([request])[0]

    def rank_many(self, requests: Sequence[RawRequest]) -> list[Response]:
        """The same responses as `rank` would give to each request, for much less CPU."""
        batch = Batch.of(self.context, map(self.decode, requests))
        return [response for part in rank(batch) for response, _ in results(part)] if requests else []

    def audit(self, request: RawRequest) -> Audit:
        """The request's feature values and scores. It raises `FeatureError`, with the code's traceback."""
        ((_, audit),) = results(run(Batch.of(self.context, [self.decode(request)], is_audited=True), THROUGH_SLATE))
        assert audit
        return audit

    def decode(self, raw: RawRequest) -> AnyRequest:
        """A request in the algorithm's types. Its timestamp is now, unless it has one."""
        decoder = self.context.decoder
        request = decoder.decode(raw) if isinstance(raw, bytes) else decoder.convert(dict(raw))
        if request.timestamp is None:
            request.timestamp = unix_ms()
        return request
