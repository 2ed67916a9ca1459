"""Packages as `ID.zip` under an fsspec URL, such as `s3://bucket/packages`. Nothing is ever deleted from it."""

import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rankstream.features.errors import Unavailable
from rankstream.models.errors import PackageError
from rankstream.models.files import reaching, without_secrets
from rankstream.models.packages.package import Package
from rankstream.stream.stores.package_store import PackageStore, checked


class UrlStore(PackageStore):
    """A package store at an fsspec URL. It connects when first used, with the protocol's usual credentials."""

    def __init__(self, url: str) -> None:
        self._url = url

    def __str__(self) -> str:
        return f"the package store {without_secrets(self._url)}"

    def put(self, package: Package) -> None:
        try:
            self.open(package.id).check_members()
        except (Unavailable, PackageError):
            with tempfile.TemporaryDirectory() as folder:
                local = Path(folder, "package.zip")
                package.save(local)
                with self._reaching(package.id) as (files, path):
                    make_folder(files, path.rpartition("/")[0])
                    # Not every protocol hides a file until it is whole.
                    files.put_file(str(local), partial := f"{path}.{uuid.uuid4().hex}")
                    files.mv(partial, path)

    def has(self, package_id: str) -> bool:
        with self._reaching(package_id) as (files, path):
            try:
                files.info(path)  # `exists` would hide a refused login.
            except FileNotFoundError:
                return False
        return True

    def open(self, package_id: str) -> Package:
        """A local copy of the package, so that a broken connection never looks like a damaged package."""
        if not self.has(package_id):
            raise Unavailable(f"package {package_id} is not in {self}")
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with self._reaching(package_id) as (files, path), files.open(path, "rb") as file:
            shutil.copyfileobj(file, copy)
        package = Package(f"{package_id}.zip in {self}", copy)
        weakref.finalize(package, copy.close)
        return checked(package, package_id, self)

    @contextmanager
    def _reaching(self, package_id: str) -> Iterator[tuple[Any, str]]:
        with reaching(self._url, str(self)) as (files, root):
            yield files, f"{root.rstrip('/')}/{quote(package_id, safe='')}.zip"


def make_folder(files: Any, path: str) -> None:
    """Create a folder. An object store needs none, and `makedirs` would create the bucket, so that is checked."""
    if path.startswith("/"):
        files.makedirs(path, exist_ok=True)
    else:
        with suppress(PermissionError):  # One may have the right to write, and not to list.
            try:
                bucket = path.partition("/")[0]
                files.info(bucket)
            except FileNotFoundError:
                raise OSError(f"there is no bucket {bucket}") from None
