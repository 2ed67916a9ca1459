"""What a pool process does: holds verified packages, and answers batches with them."""

import logging
import sys
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.features.runtime.row_cache import RowCache
from rankstream.models import frozen_code
from rankstream.models.algorithms.loader import load_algorithm
from rankstream.models.errors import Unavailable
from rankstream.models.experiments import assigner_of
from rankstream.models.pipeline.stats import BatchStats
from rankstream.models.prediction import predict
from rankstream.models.ranker import Ranker
from rankstream.models.responder import MAX_AUDIT_BYTES, Responder, Trial
from rankstream.models.wire.messages import Answer, Experiment, Record
from rankstream.models.wire.responses import problem
from rankstream.stream.settings import Settings
from rankstream.stream.stores import Stores
from rankstream.stream.telemetry.logs import LogFormat

log = logging.getLogger(__name__)

_PAUSE_S = 0.001


class ProcessConfig(msgspec.Struct, frozen=True):
    """All that a process needs in order to start."""

    algorithms: tuple[str, ...]
    settings: Settings
    audit_rate: float = 1.0
    cache_mb: float = 256
    timeout_ms: float | None = None
    log_format: LogFormat = "text"
    max_audit_bytes: int = MAX_AUDIT_BYTES
    sources: dict[str, bytes] = {}
    from_redis: bool = True
    """Whether packages are read from Redis, where there is one."""

    def frozen(self) -> tuple["ProcessConfig", Responder]:
        """With the user's source files as they are now, for the processes that start later."""
        loaded, responder = set(sys.modules), self.responder()
        sources = frozen_code.capture(sys.modules[name] for name in sys.modules.keys() - loaded)
        return msgspec.structs.replace(self, sources=sources), responder

    def responder(self) -> Responder:
        return Responder(
            list(map(load_algorithm, self.algorithms)), self.audit_rate, self.max_audit_bytes, self.timeout_ms
        )


class Refusal(msgspec.Struct, frozen=True):
    parameters: str
    reason: str
    passing: bool = False
    """The cause is an outage, so it is worth trying again."""

    @staticmethod
    def because(parameters: str, cause: object, passing: bool = False) -> "Refusal":
        return Refusal(parameters, problem("refused", cause).message, passing)


class Task(msgspec.Struct, frozen=True, array_like=True):
    """What to do with a batch."""

    kind: Literal["rank", "shadow", "predict"] = "rank"
    algorithm: str = ""
    model: str = ""


RANK = Task()


class Reply(msgspec.Struct, array_like=True):
    answers: list[Answer]
    stats: BatchStats


class Executor:
    """`prepare` may run on another thread than `answer`, so that loading never pauses serving."""

    def __init__(self, config: ProcessConfig) -> None:
        self._responder = config.responder()
        stores = Stores(config.settings)
        self._store = stores.serving if config.from_redis else stores.source
        self._counters = stores.counters.read if stores.counters else None
        self._cache = RowCache(config.cache_mb)
        self._rankers: dict[tuple[str, str], Ranker] = {}
        self._cached_for: tuple[Mapping[str, str], Mapping[str, Experiment]] = ({}, {})
        self._answering = threading.Lock()

    def prepare(self, algorithm: str, package_id: str) -> Refusal | None:
        """Load a package beside those that are serving, replay its goldens, and warm its cache."""
        if (algorithm, package_id) in self._rankers:
            return None
        try:
            if algorithm not in self._responder.algorithms:
                raise RankstreamError(f"it is for {algorithm}, which this worker does not serve")
            parameters = self._store.open(package_id)
            ranker = Ranker(
                self._responder.algorithms[algorithm],
                parameters,
                cache=self._cache,
                turn=self._turn,
                counters=self._counters,
            )
            if serving := self._rankers.get((algorithm, self._cached_for[0].get(algorithm, ""))):
                for _ in ranker.scoring.lookups.warm_from(serving.scoring.lookups):
                    with self._turn():
                        pass
        except RankstreamError as error:
            return Refusal.because(package_id, error, isinstance(error, Unavailable))
        except Exception as error:
            log.exception("loading package %s", package_id)
            return Refusal.because(package_id, f"{type(error).__name__}: {error}")
        self._rankers = self._rankers | {(algorithm, package_id): ranker}
        return None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Serving goes first: this leaves it some CPU, and waits for a batch in progress."""
        time.sleep(_PAUSE_S)
        with self._answering:
            yield

    def retain(self, packages: Collection[str]) -> None:
        self._rankers = {key: ranker for key, ranker in self._rankers.items() if key[1] in packages}

    def answer(
        self,
        records: Sequence[Record],
        active: Mapping[str, str],
        experiments: Mapping[str, Experiment] | None = None,
        task: Task = RANK,
    ) -> Reply:
        """`active` names each algorithm's package. It comes with the batch, so no batch mixes two."""
        rankers = {algorithm: self._rankers[algorithm, package] for algorithm, package in active.items()}
        trials = {
            name: Trial(
                assigner_of(own), {one.name: self._rankers[one.algorithm, one.parameters] for one in own.variants}
            )
            for name, own in (experiments or {}).items()
        }
        if (active, experiments or {}) != self._cached_for:
            used = [*rankers.values(), *(ranker for trial in trials.values() for ranker in trial.rankers.values())]
            self._cache.retain(key for ranker in used for key in ranker.scoring.lookups.cache_keys.values())
            self._cached_for = (dict(active), dict(experiments or {}))
        with self._answering:
            stats = BatchStats()
            if task.kind == "predict":
                answers = [predict(rankers[task.algorithm], task.model, record) for record in records]
                stats.lap("score")
                return Reply(answers, stats)
            if task.kind == "shadow":
                return Reply(self._responder.shadow(records, trials), stats)
            return Reply(self._responder.answer(records, rankers, stats, trials), stats)
