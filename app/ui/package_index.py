"""The packages that the page can rank with, each paired with the code that fits it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.features.runtime.counter_reads import CounterRows
from rankstream.features.runtime.counters import CounterKeys
from rankstream.features.runtime.sources import Sources, from_source
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import Manifest
from rankstream.models.packages.package import Package
from rankstream.models.packages.reader import PackageReader
from rankstream.offline.materialize.log_sources import rebuild_counters, stage_histories
from rankstream.offline.materialize.log_tables import RebuiltCounters
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.goldens.replay import verified
from rankstream.ranking.pipeline.binding import BoundProgram, load_package, rebind
from rankstream.stream.live.sources import redis_sources
from rankstream.stream.stores.package_store import PackageStore
from rankstream.stream.stores.stores import Stores
from rankstream.ui.log_source import LogSource

_LOADED = 4
"""Each may hold its tables whole."""
_NO_COUNTERS = "Live counters that a request did not log are empty here. They need --live, or --data with times."


class Choice(NamedTuple):
    """A package with the code to run it."""

    key: str
    """The package's id, followed by the code's name where several files have its version."""
    package_id: str
    manifest: Manifest
    code: str | None


class Loaded(NamedTuple):
    """A package's program, with warnings on how it was loaded."""

    bound: BoundProgram
    warnings: list[str]
    choice: Choice


class PackageIndex:
    """The packages by id: the files, and then those of `package_stores` in turn.

    `algorithms` are by their files' names, and `folder` is for scratch files.
    """

    def __init__(
        self,
        algorithms: Mapping[str, Algorithm],
        files: Sequence[Path],
        package_stores: Sequence[PackageStore],
        log: LogSource,
        live: Stores | None,
        folder: Path,
    ) -> None:
        self.algorithms = algorithms
        self._first_opened = {path: Package(path) for path in files}
        self.files = {package.id: package for package in self._first_opened.values()}
        self._package_stores, self._log, self._folder = package_stores, log, folder
        self._live = live
        self.load = lru_cache(_LOADED)(self._load)
        self._is_accepted = lru_cache(256)(self._accepts)
        self.manifest = lru_cache(256)(lambda package_id: self._open(package_id).manifest)
        for package in self.files.values():
            self._code_for(package.id, package.manifest)

    def reopen_files(self) -> list[str]:
        """Put the packages of files that were written again in front, and return a notice for each."""
        notices = []
        for path, first in self._first_opened.items():
            try:
                package = Package(path)
            except PackageError as error:
                notices.append(f"Package {first.id} stays open, although {error}.")
                continue
            if package.id != first.id:
                self.files = {package.id: package} | self.files
                notices.append(f"{path} was written again. It is now package {package.id}, and was {first.id}.")
        return notices

    def choices(self, package_id: str) -> list[Choice]:
        """The package with each code of its version, with the code that a worker would accept first."""
        try:
            names = self._code_for(package_id, manifest := self.manifest(package_id))
        except RankstreamError:
            return []
        if len(names) == 1:
            return [Choice(package_id, package_id, manifest, None)]
        names.sort(key=lambda name: not self._is_accepted(package_id, name))
        return [Choice(f"{package_id}@{name}", package_id, manifest, name) for name in names]

    def _accepts(self, package_id: str, code: str) -> bool:
        with suppress(RankstreamError):
            return bool(verified(load_package(self.algorithms[code], self._open(package_id))))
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

    def _code_for(self, package_id: str, manifest: Manifest) -> list[str]:
        name, version = manifest.algorithm, manifest.version
        found = [code for code, given in self.algorithms.items() if (given.name, given.version) == (name, version)]
        if found:
            return found
        known = ", ".join(map(str, self.algorithms.values())) or "none"
        raise PackageError(f"package {package_id} needs the code of {name} version {version} as ALGO; given: {known}")

    def _load(self, key: str, for_log: bool) -> Loaded:
        """Counters that a request did not log are rebuilt `for_log`, and otherwise read from Redis if it is there."""
        package = self._open(key.partition("@")[0])
        first, choices = self._code_for(package.id, package.manifest)[0], self.choices(package.id)
        choice = next((choice for choice in choices if choice.key == key), choices[0])
        algorithm, warnings, redis = self.algorithms[choice.code or first], [], None if for_log else self._live
        bound = load_package(algorithm, package)
        try:
            bound = verified(bound)
        except PackageError as error:
            warnings.append(f"A worker with this code would refuse the package: {error}.")
        live = redis_sources(redis, algorithm) if redis else self._from_log(bound)
        if any(table.name not in live for table in algorithm.counter_tables):
            warnings.append(_NO_COUNTERS)
        return Loaded(rebind(bound, live), warnings, choice)

    def _from_log(self, bound: BoundProgram) -> Sources:
        """The sources of live data as of each request, if there is a log."""
        algorithm = bound.algorithm
        log = self._log.open() if algorithm.live_tables or algorithm.counter_tables else None
        if not log:
            return {}
        folder = Path(mkdtemp(dir=self._folder))
        sources = stage_histories(bound, log, folder, packaged=False).as_sources()
        if log.timed:
            counters = _DeferredCounters(partial(rebuild_counters, rebind(bound, sources), log, folder), folder)
            sources |= from_source(counters, algorithm.counter_tables)
        return sources


class _DeferredCounters(RebuiltCounters):
    """Counters from the log. Rebuilding them reads all of it, so that waits for the first request that needs them."""

    def __init__(self, rebuild: Callable[[], object], folder: Path) -> None:
        super().__init__(folder)
        self._rebuild_once = cache(rebuild)

    def read(self, wanted: CounterKeys, deadline: float | None = None) -> Sequence[CounterRows]:
        self._rebuild_once()
        return super().read(wanted, deadline)
