"""The packages that the page can rank with, each paired with the code that fits it."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace
from typing import Any, NamedTuple

from rankstream.features.errors import RankstreamError
from rankstream.features.runtime.counters import CounterStore
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.errors import PackageError, Unavailable
from rankstream.models.goldens.replay import verified
from rankstream.models.packages.manifest import Manifest
from rankstream.models.packages.package import Package
from rankstream.models.packages.reader import PackageReader
from rankstream.models.pipeline.context import Context, package_context
from rankstream.models.stores.package_store import PackageStore
from rankstream.offline.materialize.log_sources import rebuild_counters, with_histories
from rankstream.stream.stores import Stores
from rankstream.ui.request_source import log_in

_NOW = "Live tables have their rows of now here. With --data, a collected request gets those of its time."
_LOADED = 4
"""Each may hold its tables whole."""
_NO_COUNTERS = "Live counters that a request did not log are empty here. They need --live, or --data with times."


class Loaded(NamedTuple):
    """A package's context, with warnings on how it was loaded."""

    context: Context
    warnings: list[str]


class PackageIndex:
    """The packages by id: the files, and then those of `package_stores` in turn. `folder` is for scratch files."""

    def __init__(
        self,
        algorithms: Sequence[Algorithm],
        files: Sequence[Path],
        package_stores: Sequence[PackageStore],
        data: Path | None,
        live: Stores | None,
        folder: Path,
    ) -> None:
        self.algorithms = algorithms
        self.files = {package.id: package for package in map(Package, files)}
        self._package_stores, self._data, self._folder = package_stores, data, folder
        self._live = live
        self.load = lru_cache(_LOADED)(self._load)
        self.manifest = lru_cache(256)(lambda package_id: self._open(package_id).manifest)
        for package in self.files.values():
            self._code_for(package.id, package.manifest)

    def has(self, package_id: str) -> bool:
        """Whether it is there, and the code of its version too."""
        with suppress(RankstreamError):
            return bool(self._code_for(package_id, self.manifest(package_id)))
        return False

    def _open(self, package_id: str) -> PackageReader:
        if package_id in self.files:
            return self.files[package_id]
        causes = []
        for store in self._package_stores:
            try:
                return store.open(package_id)
            except Unavailable as error:
                causes.append(str(error))
        raise Unavailable("; ".join(causes))

    def _code_for(self, package_id: str, manifest: Manifest) -> list[Algorithm]:
        name, version = manifest.algorithm, manifest.version
        if found := [
            algorithm for algorithm in self.algorithms if (algorithm.name, algorithm.version) == (name, version)
        ]:
            return found
        given = ", ".join(map(str, self.algorithms)) or "none"
        raise PackageError(f"package {package_id} needs the code of {name} version {version} as ALGO; given: {given}")

    def _load(self, package_id: str, for_log: bool) -> Loaded:
        """Counters that a request did not log are rebuilt `for_log`, and otherwise read from Redis if it is there."""
        package, refusals = self._open(package_id), []
        algorithms = self._code_for(package.id, package.manifest)

        def loaded(algorithm: Algorithm, *warnings: str) -> Loaded:
            context = package_context(algorithm, package)
            context, redis = context if warnings else verified(context), None if for_log else self._live
            if redis and algorithm.live_tables:
                context, warnings = dataclasses.replace(context, live=redis.live_tables(algorithm)), (*warnings, _NOW)
            elif algorithm.live_tables and (log := log_in(self._data)):
                context = with_histories(context, log, Path(mkdtemp(dir=self._folder)), packaged=False)
            counters = (redis and redis.counters) or self._rebuilding(context)
            context = dataclasses.replace(context, counters=counters)
            return Loaded(context, [*warnings, *([_NO_COUNTERS] if algorithm.counter_tables and not counters else [])])

        for algorithm in algorithms:
            try:
                return loaded(algorithm)
            except PackageError as error:
                refusals.append(str(error))
        return loaded(algorithms[0], f"A worker with this code would refuse the package: {refusals[0]}.")

    def _rebuilding(self, context: Context) -> CounterStore | None:
        """Counters from the log. That reads all of it, so it waits for the first request that needs them."""
        if not (context.reads_counters and (log := log_in(self._data)) and log.timed):
            return None
        rebuilt: Any = cache(lambda: rebuild_counters(context, log, Path(mkdtemp(dir=self._folder))))
        return SimpleNamespace(read=lambda *arguments: rebuilt().read(*arguments))
