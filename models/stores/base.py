from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import TypeVar

from rankstream.models.errors import PackageError
from rankstream.models.packages.package import Package
from rankstream.models.packages.parameters import Parameters

P = TypeVar("P", bound=Parameters)


class Shelf(ABC):
    """Holds packages by id. Any method raises Unavailable if it is out of reach."""

    @abstractmethod
    def put(self, package: Package) -> None:
        """Store whatever of the package is not here yet. Readers see all of it or none."""

    @abstractmethod
    def has(self, package_id: str) -> bool:
        """Whether all of the package is here."""

    @abstractmethod
    def open(self, package_id: str) -> Parameters: ...

    def _checked(self, found: P, package_id: str) -> P:
        if found.id != package_id:
            raise PackageError(f"package {package_id} is damaged in {self}: its manifest was changed")
        return found


class Store(Shelf):
    """A shelf that workers serve from. Publishers share it, so it has their lock and the heartbeats too."""

    @abstractmethod
    def lock(self, wait_s: float) -> AbstractContextManager[None]:
        """Serialises changes. A holder that is killed loses it."""

    @abstractmethod
    def announce(self, worker: str, heartbeat: bytes, ttl_s: float) -> None:
        """Replace a worker's heartbeat. With no time to live, remove it."""

    @abstractmethod
    def heartbeats(self) -> list[bytes]:
        """Those that have not expired."""
