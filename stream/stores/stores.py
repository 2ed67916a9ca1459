"""The package store and Redis, used together."""

from collections.abc import Iterable

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.tables import Table
from rankstream.models.errors import PackageError
from rankstream.models.packages.package import Package
from rankstream.models.packages.reader import PackageReader
from rankstream.stream.settings import Settings
from rankstream.stream.stores.folder import FolderStore
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.stores.registry import open_package_store


class PackageLost(Unavailable):
    """A package is in neither Redis nor the package store."""


class Stores:
    """The package store, which is the `source`, and Redis, which is the `cache` of it and holds the live data."""

    def __init__(self, settings: Settings) -> None:
        self.source = open_package_store(settings.packages, settings.prefix)
        self.cache = RedisStore(settings.redis, settings.prefix) if settings.redis else None
        serving = self.cache or self.source
        if not isinstance(serving, RedisStore | FolderStore):
            raise RankstreamError("with --redis none, --packages must be a folder")
        self.serving = serving
        """What workers read, and where the lock and the heartbeats are."""

    def redis_for(self, table: Table) -> RedisStore:
        """The Redis that holds a live table or a counter. It raises if there is none."""
        if not self.cache:
            kind = "counter" if isinstance(table, CounterTable) else "live table"
            raise RankstreamError(f"the {kind} {table.name!r} is kept in Redis, so --redis cannot be none")
        return self.cache

    def put(self, package: Package) -> None:
        """Check a package, and put it into both stores."""
        package.check_members()
        self.source.put(package)
        if self.cache:
            self.cache.put(package)

    def package(self, package_id: str) -> Package:
        """A package's whole file, from the package store."""
        package = self.source.open(package_id)
        assert isinstance(package, Package)
        return package

    def open_anywhere(self, package_id: str) -> PackageReader:
        """A package from whichever store has it. It raises `PackageError` if neither has."""
        for store in (self.serving, self.source):
            if store.has(package_id):
                return store.open(package_id)
        raise PackageError(f"package {package_id} is in no store")

    def refill(self, package_id: str) -> bool:
        """Put back what Redis has lost of a package, and say whether there was any. Hold the lock."""
        if self.serving.has(package_id):
            return False
        if not self.source.has(package_id):
            places = f"{self.cache} or " if self.cache else ""
            raise PackageLost(
                f"package {package_id} is not in {places}{self.source}; run `rankstream publish` on its file"
            )
        package = self.package(package_id)
        package.check_members()
        self.serving.put(package)
        return True

    def why_no_refill(self, package_ids: Iterable[str]) -> str | None:
        """The reason that these packages could not be put back into Redis from here, if there is one."""
        try:
            absent = (
                next((package_id for package_id in package_ids if not self.source.has(package_id)), None)
                if self.cache
                else None
            )
        except (RankstreamError, OSError) as error:
            return str(error)
        return absent and f"package {absent} is not in {self.source}"

    def cached(self) -> set[str]:
        """The ids of the packages in Redis."""
        return self.cache.ids() if self.cache else set()

    def retain(self, needed: Iterable[str]) -> None:
        """Let all other packages leave Redis. The package store keeps them. Hold the lock."""
        if self.cache:
            self.cache.retain(set(needed))
