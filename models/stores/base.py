from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from rankstream.models.package import Package
from rankstream.models.parameters import Parameters


class Store(ABC):
    """Holds packages by id. Publishers and workers share it, so it has their lock and heartbeats too.

    Any method raises Unavailable if the store is out of reach.
    """

    @abstractmethod
    def put(self, package: Package) -> None:
        """Store whatever of the package is not here yet. Readers see all of it or none."""

    @abstractmethod
    def has(self, package_id: str) -> bool:
        """Whether all of the package is here."""

    @abstractmethod
    def open(self, package_id: str) -> Parameters: ...

    @abstractmethod
    def lock(self, wait_s: float) -> AbstractContextManager[None]:
        """Serialises changes. A holder that is killed loses it."""

    @abstractmethod
    def announce(self, worker: str, heartbeat: bytes, ttl_s: float) -> None:
        """Replace a worker's heartbeat. With no time to live, remove it."""

    @abstractmethod
    def heartbeats(self) -> list[bytes]:
        """Those that have not expired."""
