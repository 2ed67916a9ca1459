from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from rankstream.models.errors import PackageError
from rankstream.models.packages.package import Package
from rankstream.models.packages.reader import PackageReader

P = TypeVar("P", bound=PackageReader)


class PackageStore(ABC):
    """Holds packages by id. Any method raises Unavailable if it is out of reach."""

    @abstractmethod
    def put(self, package: Package) -> None:
        """Store whatever of the package is not here yet. Readers see all of it or none."""

    @abstractmethod
    def has(self, package_id: str) -> bool:
        """Whether all of the package is here."""

    @abstractmethod
    def open(self, package_id: str) -> PackageReader: ...

    def _checked(self, found: P, package_id: str) -> P:
        if found.id != package_id:
            raise PackageError(f"package {package_id} is damaged in {self}: its manifest was changed")
        return found


class ServingStore(PackageStore):
    """A shelf that workers serve from. Publishers share it, so it has their lock, heartbeats and notes too."""

    @abstractmethod
    def lock(self, wait_s: float) -> AbstractContextManager[Callable[[], None]]:
        """Serialises changes. A holder that is killed loses it, and one that is paused may.

        It gives a function to call before each write, which raises Unavailable if the lock is lost.
        """

    @abstractmethod
    def write_note(self, kind: str, name: str, content: bytes | None) -> None:
        """Replace a small record that outlives its writer. With no content, remove it."""

    @abstractmethod
    def notes(self, kind: str) -> list[bytes]:
        """All of one kind."""

    @abstractmethod
    def announce(self, worker: str, heartbeat: bytes, ttl_s: float) -> None:
        """Replace a worker's heartbeat. With no time to live, remove it."""

    @abstractmethod
    def heartbeats(self) -> list[bytes]:
        """Those that have not expired."""
