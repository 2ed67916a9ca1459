"""The ranker for callers in this process."""

import os
from collections.abc import Sequence

from rankstream.features.kernels import load_kernels
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.algorithms.loader import load_algorithm
from rankstream.models.clock import unix_ms
from rankstream.models.goldens.replay import verified
from rankstream.models.packages.package import Package
from rankstream.models.packages.reader import PackageReader
from rankstream.models.pipeline.batch import Batch
from rankstream.models.pipeline.context import package_context
from rankstream.models.pipeline.encode import results
from rankstream.models.pipeline.runner import THROUGH_SLATE, rank, run
from rankstream.models.wire.messages import AnyRequest, Audit, RawRequest, Response


class Ranker:
    """A ranker that runs in this process, from a package's file, with no Kafka or Redis. Use one for each thread.

    It raises `PackageError` if the code does not compute what the package was trained on. Live counters are empty.

    >>> from rankstream import Ranker
    >>> ranker = Ranker("algorithm.py", "shop.zip")
    >>> response = ranker.rank({"id": 1, "actions": [{"id": "a", "relevance": 0.1}, {"id": "b", "relevance": 0.9}]})
    >>> response.status, [entry.id for entry in response.ranking]
    ('ok', ['b', 'a'])
    """

    def __init__(
        self, algorithm: Algorithm | str | os.PathLike[str], parameters: PackageReader | str | os.PathLike[str]
    ) -> None:
        self.algorithm = algorithm if isinstance(algorithm, Algorithm) else load_algorithm(algorithm)
        self.parameters = parameters if isinstance(parameters, PackageReader) else Package(parameters)
        load_kernels()
        self.context = verified(package_context(self.algorithm, self.parameters))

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
