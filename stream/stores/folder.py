"""Packages as `ID.zip` in a folder. Nothing is ever deleted from it."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import filelock

from rankstream.features.errors import Unavailable
from rankstream.models.errors import PackageError
from rankstream.models.files import replacement_for
from rankstream.models.packages.package import Package
from rankstream.stream.stores.package_store import ServingStore, checked


class FolderStore(ServingStore):
    """A package store in a folder, which workers can also serve from."""

    def __init__(self, folder: Path, namespace: str) -> None:
        self.folder = folder
        self._workers = folder / "workers" / quote(namespace, safe="")

    def __str__(self) -> str:
        return f"the package store {self.folder}"

    def put(self, package: Package) -> None:
        try:
            self.open(package.id).check_members()
        except (Unavailable, PackageError):
            package.save(self._path(package.id))

    def has(self, package_id: str) -> bool:
        return self._path(package_id).is_file()

    def open(self, package_id: str) -> Package:
        if not self.has(package_id):
            raise Unavailable(f"package {package_id} is not in {self}")
        return checked(Package(self._path(package_id)), package_id, self)

    @contextmanager
    def lock(self, wait_s: float) -> Iterator[Callable[[], None]]:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.folder / "publish.lock").acquire(wait_s)
        except filelock.Timeout:
            raise Unavailable(f"another publish holds the lock in {self}") from None
        with held:
            yield lambda: None  # The system keeps a paused process's lock.

    def write_note(self, kind: str, name: str, content: bytes | None) -> None:
        path = self._workers / kind / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.note"
        if content is None:
            path.unlink(missing_ok=True)
        else:
            with replacement_for(path) as partial:
                partial.write_bytes(content)

    def notes(self, kind: str) -> list[bytes]:
        found = []
        for path in (self._workers / kind).glob("[!.]*.note"):
            with suppress(FileNotFoundError):
                found.append(path.read_bytes())
        return found

    def announce(self, worker: str, heartbeat: bytes, ttl_s: float) -> None:
        path = self._workers / f"{quote(worker, safe='')}.heartbeat"
        if not ttl_s:
            path.unlink(missing_ok=True)
            return
        self._workers.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(heartbeat)
        # The file's time is when it expires.
        os.utime(partial, (time.time(), time.time() + ttl_s))
        partial.replace(path)

    def heartbeats(self) -> list[bytes]:
        alive = []
        for path in self._workers.glob("*.heartbeat"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime > time.time():
                    alive.append(path.read_bytes())
        return alive

    def _path(self, package_id: str) -> Path:
        return self.folder / f"{quote(package_id, safe='')}.zip"
