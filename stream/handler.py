"""What a pool process does: holds verified packages, and answers batches with them."""

import logging
import threading
from collections.abc import Collection, Mapping, Sequence

import msgspec

from rankstream.features.cache import RowCache
from rankstream.features.errors import RankstreamError
from rankstream.models.errors import Unavailable
from rankstream.models.loading import load_algorithm
from rankstream.models.messages import Answer, Record
from rankstream.models.ranker import Ranker
from rankstream.models.responder import Responder
from rankstream.models.stores.base import Store
from rankstream.stream.settings import Settings
from rankstream.stream.stores import Stores

log = logging.getLogger(__name__)


class Job(msgspec.Struct, frozen=True):
    """All that a process needs in order to start."""

    algorithms: tuple[str, ...]
    settings: Settings
    audit_rate: float = 1.0
    cache_mb: float = 256

    def responder(self) -> Responder:
        return Responder(list(map(load_algorithm, self.algorithms)), self.audit_rate)


class Refusal(msgspec.Struct, frozen=True):
    parameters: str
    reason: str
    passing: bool = False
    """The cause is an outage, so it is worth trying again."""


class Handler:
    """`prepare` may run on another thread than `answer`, so that loading never pauses serving."""

    def __init__(self, job: Job) -> None:
        self._responder = job.responder()
        self._store: Store = Stores(job.settings).serving
        self._cache = RowCache(job.cache_mb)
        self._rankers: dict[tuple[str, str], Ranker] = {}
        self._cached_for: Mapping[str, str] = {}
        self._answering = threading.Lock()

    def prepare(self, algorithm: str, package_id: str) -> Refusal | None:
        """Load a package beside those that are serving, replay its goldens, and warm its cache."""
        try:
            parameters = self._store.open(package_id)
            ranker = Ranker(self._responder.algorithms[algorithm], parameters, cache=self._cache)
            if serving := self._rankers.get((algorithm, self._cached_for.get(algorithm, ""))):
                for _ in ranker.scoring.lookups.warm_from(serving.scoring.lookups):
                    with self._answering:  # A batch in progress goes first.
                        pass
        except RankstreamError as error:
            return Refusal(package_id, str(error), isinstance(error, Unavailable))
        except Exception as error:
            log.exception("loading package %s", package_id)
            return Refusal(package_id, f"{type(error).__name__}: {error}")
        self._rankers = self._rankers | {(algorithm, package_id): ranker}
        return None

    def retain(self, packages: Collection[str]) -> None:
        self._rankers = {key: ranker for key, ranker in self._rankers.items() if key[1] in packages}

    def answer(self, records: Sequence[Record], active: Mapping[str, str]) -> list[Answer]:
        """`active` names each algorithm's package. It comes with the batch, so no batch mixes two."""
        rankers = {algorithm: self._rankers[algorithm, package] for algorithm, package in active.items()}
        if active != self._cached_for:
            self._cache.retain(key for r in rankers.values() for key in r.scoring.lookups.cache_keys.values())
            self._cached_for = dict(active)
        with self._answering:
            return self._responder.answer(records, rankers)
