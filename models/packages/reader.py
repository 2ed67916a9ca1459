"""A package as a ranker reads it, wherever it is kept."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping

from rankstream.features.columns.types import DataType
from rankstream.features.errors import Unavailable
from rankstream.features.runtime.cached_tables import CachedTables, FetchedRows, WantedRows
from rankstream.features.runtime.row_cache import RowCache
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import Manifest, decode_manifest, package_id


class PackageReader(ABC):
    """The base of the packages that a ranker can read: a manifest, members and rows."""

    def __init__(self, manifest: bytes) -> None:
        self.manifest_bytes = manifest
        self.id = package_id(manifest)
        self.manifest: Manifest = decode_manifest(manifest)

    def read(self, member: str) -> bytes:
        """A model, a blob or the goldens, checked against the manifest."""
        if member not in self.manifest.members:
            raise PackageError(f"package {self.id} has no {member}")
        content = self._read(member)
        self._check(member, hashlib.sha256(content).hexdigest())
        return content

    @abstractmethod
    def fetch(self, wanted: WantedRows, deadline: float | None = None) -> FetchedRows:
        """Some rows of its tables, as `CachedTables.fetch` gives them."""

    def _check(self, member: str, sha256: str) -> None:
        if sha256 != self.manifest.members[member].sha256:
            raise PackageError(f"package {self.id} is damaged: the checksum of {member} is wrong")

    @abstractmethod
    def _read(self, member: str) -> bytes: ...


class PackagedTables(CachedTables):
    """The tables of a package. With no package, reading one raises `Unavailable`."""

    def __init__(
        self,
        package: PackageReader | None,
        columns: Mapping[str, Mapping[str, DataType]],
        cache: RowCache | None = None,
    ) -> None:
        super().__init__(columns, cache, package.manifest.digest if package else str)
        self._package = package

    def fetch(self, wanted: WantedRows, deadline: float | None = None) -> FetchedRows:
        if self._package is None:
            raise Unavailable("no package is published")
        return self._package.fetch(wanted, deadline)
