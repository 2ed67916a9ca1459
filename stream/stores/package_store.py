"""The interfaces of a package store."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Protocol, TypeVar

import msgspec

from rankstream.models.errors import PackageError
from rankstream.models.packages.package import Package
from rankstream.models.packages.reader import PackageReader

T = TypeVar("T")
P = TypeVar("P", bound=PackageReader)


class PackageStore(Protocol):
    """A place that holds packages by id. Any method raises `Unavailable` if it is out of reach."""

    def put(self, package: Package) -> None:
        """Store whatever of the package is not here yet. Readers see all of it or none."""

    def has(self, package_id: str) -> bool:
        """Whether all of the package is here."""

    def open(self, package_id: str) -> PackageReader:
        """The package, which raises `Unavailable` if it is not here and `PackageError` if it is damaged."""


class ServingStore(PackageStore, Protocol):
    """A store that workers serve from. Publishers share it, so it has their lock, heartbeats and notes too."""

    def lock(self, wait_s: float) -> AbstractContextManager[Callable[[], None]]:
        """The lock that serialises changes. A holder that is killed loses it, and one that is paused may.

        It gives a function to call before each write, which raises Unavailable if the lock is lost.
        """

    def write_note(self, kind: str, name: str, content: bytes | None) -> None:
        """Replace a small record that outlives its writer. With no content, remove it."""

    def notes(self, kind: str) -> list[bytes]:
        """The notes of one kind."""

    def announce(self, worker: str, heartbeat: bytes, ttl_s: float) -> None:
        """Replace a worker's heartbeat. With no time to live, remove it."""

    def heartbeats(self) -> list[bytes]:
        """The heartbeats that have not expired."""


def checked(package: P, package_id: str, store: PackageStore) -> P:
    """A package that was opened, once it is known to be the one that was asked for."""
    if package.id != package_id:
        raise PackageError(f"package {package_id} is damaged in {store}: its manifest was changed")
    return package


def read_notes(contents: Iterable[bytes], record_type: type[T]) -> list[T]:
    """Notes or heartbeats as records, without those that cannot be read."""
    records = []
    for content in contents:
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            records.append(msgspec.msgpack.decode(content, type=record_type))
    return records
