"""The work of a pool process, which holds verified packages and runs the pipeline with them."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.features.kernels import load_kernels
from rankstream.features.runtime.cached_tables import CachedTables
from rankstream.features.runtime.row_cache import RowCache
from rankstream.features.runtime.sources import Sources
from rankstream.features.runtime.stats import BatchStats
from rankstream.models.backends.catboost import import_library
from rankstream.ranking.formats.schemas.catalog import FORMATS, Catalog, schema_class
from rankstream.ranking.goldens.replay import verified
from rankstream.ranking.pipeline.binding import BoundProgram, load_package, without_package
from rankstream.ranking.pipeline.drift import DriftSampler
from rankstream.ranking.pipeline.routes import Routes
from rankstream.ranking.pipeline.runner import answer, answer_for_shadows
from rankstream.ranking.prediction import predict
from rankstream.stream.live.sources import redis_sources
from rankstream.stream.live.table_reader import RedisLiveTables
from rankstream.stream.pool.protocol import Deployment, ProcessConfig, Refusal, Reply, Work, code_for
from rankstream.stream.stores.stores import Stores
from rankstream.stream.telemetry.logs import facts

log = logging.getLogger(__name__)

_PAUSE_S = 0.001


class Executor:
    """The packages of one process. `prepare` may run on another thread than `execute`, so loading pauses nothing."""

    def __init__(self, config: ProcessConfig) -> None:
        load_kernels()
        stores = Stores(config.settings)
        self._config = config
        self._store = stores.serving if config.from_redis else stores.source
        import_library()
        if config.settings.has_registry:  # Now, so that no request waits for an import.
            list(map(schema_class, FORMATS))
        self._cache = RowCache(config.cache_mb)
        self._algorithms = config.algorithms()
        self._live = {algorithm: redis_sources(stores, algorithm, self._cache) for algorithm in self._algorithms}
        self._unpackaged = {one: without_package(one, live=self._live[one]) for one in self._algorithms}
        self._programs: dict[str, BoundProgram] = {}
        """The program of each loaded package."""
        self._routed: tuple[Deployment, Routes] | None = None
        self._executing = threading.Lock()
        self._sampler, self.schemas = DriftSampler(), Catalog()

    def prepare(self, algorithm: str, package_id: str) -> Refusal | None:
        """Load a package beside those that are serving, replay its goldens, and warm its cache."""
        if package_id in self._programs and self._programs[package_id].algorithm.name == algorithm:
            return None
        log.info("loading package %s", package_id, extra=facts("loading", algorithm=algorithm, parameters=package_id))
        try:
            package = self._store.open(package_id)
            code = code_for(self._algorithms, algorithm, package.manifest.version)
            bound = load_package(code, package, self._live[code], cache=self._cache)
            verified(bound, self._between_batches)
            self._warm(bound)
            for tables in _cached_tables([self._live[code]]):
                if isinstance(tables, RedisLiveTables):
                    tables.wait_for_indexes()
        except RankstreamError as error:
            return Refusal.because(package_id, error, isinstance(error, Unavailable))
        except Exception as error:
            log.exception("loading package %s", package_id)
            return Refusal.because(package_id, f"{type(error).__name__}: {error}")
        self._programs = self._programs | {package_id: bound}
        return None

    def retain(self, package_ids: Collection[str]) -> None:
        """Unload all other packages."""
        self._programs = {key: bound for key, bound in self._programs.items() if key in package_ids}
        routed = self._routed
        if routed and not set(routed[0].ids) <= set(package_ids):
            self._routed = None

    def execute(self, work: Work, send: Callable[[Reply], None] = lambda reply: None) -> Reply:
        """The answers to a batch. The deployment comes with it, so no batch mixes two packages.

        `send` gets them first, so that no response waits for the drift metrics.
        """
        if work.schemas:
            self.schemas.add(work.schemas)
        routes, records, task = self._routes(work.deployment), work.records, work.task
        with self._executing:
            stats = BatchStats()
            started = stats.since
            if task.kind == "predict":
                answers = [predict(routes.programs[task.algorithm], task.model, record) for record in records]
                stats.lap("score")
            elif task.kind == "shadow":
                answers = answer_for_shadows(records, routes)
            else:
                answers = answer(records, routes, stats, sampler=self._sampler)
            reply = Reply(answers, stats, self._sampler.take() if task.kind == "rank" else ())
            send(reply)
            self._sampler.observe(stats.since - started)
            return reply

    def _warm(self, bound: BoundProgram) -> None:
        """Fetch the rows of a new package's changed tables that the serving package has used lately."""
        if self._routed is None:
            return
        serving = self._routed[1].programs[bound.algorithm.name]
        for tables in _cached_tables([bound.sources]):
            for _ in tables.warm_from(serving.sources):
                with self._between_batches():
                    pass

    def _routes(self, deployment: Deployment) -> Routes:
        routed = self._routed
        if routed is None or routed[0] != deployment:
            programs = self._programs
            routes = self._config.routes(
                deployment,
                self._algorithms,
                lambda code, package_id: programs[package_id] if package_id else self._unpackaged[code],
                lambda package_id: programs[package_id].algorithm.version,
                self.schemas,
            )
            routed = self._routed = deployment, routes
            sources = [programs[package_id].sources for package_id in deployment.ids] + list(self._live.values())
            self._cache.retain(key for tables in _cached_tables(sources) for key in tables.cache_keys.values())
        return routed[1]

    @contextmanager
    def _between_batches(self) -> Iterator[None]:
        """Serving goes first: this leaves it some CPU, and waits for a batch in progress."""
        time.sleep(_PAUSE_S)
        with self._executing:
            yield


def _cached_tables(sources: Iterable[Sources]) -> set[CachedTables]:
    return {source for of_program in sources for source in of_program.values() if isinstance(source, CachedTables)}
