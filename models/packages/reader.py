"""A package as a ranker reads it, wherever it is kept."""

import hashlib
from abc import abstractmethod

from rankstream.features.runtime.row_cache import RowStore
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import Manifest, decode_manifest, package_id


class PackageReader(RowStore):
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

    def _check(self, member: str, sha256: str) -> None:
        if sha256 != self.manifest.members[member].sha256:
            raise PackageError(f"package {self.id} is damaged: the checksum of {member} is wrong")

    @abstractmethod
    def _read(self, member: str) -> bytes: ...
