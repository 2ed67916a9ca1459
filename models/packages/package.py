"""A package's file: a zip of a manifest and the members that it lists."""

import hashlib
import os
import shutil
import zipfile
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from rankstream.features.runtime.cached_tables import FetchedRows, WantedRows
from rankstream.models.errors import PackageError
from rankstream.models.files import replacement_for
from rankstream.models.packages.limits import MAX_MANIFEST_BYTES, MAX_MEMBER_BYTES
from rankstream.models.packages.manifest import MANIFEST, Manifest, Member, table_member
from rankstream.models.packages.reader import PackageReader
from rankstream.models.packages.table_file import TABLE_ERRORS, LoadedTable, open_table

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, NotImplementedError, *TABLE_ERRORS)


class LocalPackage(PackageReader):
    """A package whose members are in files. A table is read into memory when its first row is asked for."""

    def __init__(self, manifest: bytes) -> None:
        super().__init__(manifest)
        self._tables: dict[str, LoadedTable] = {}
        tables = set(map(table_member, self.manifest.tables))
        for name, member in self.manifest.members.items():
            if name not in tables and member.size > MAX_MEMBER_BYTES:
                raise PackageError(f"{name} has {member.size} bytes; the limit is {MAX_MEMBER_BYTES}")

    @abstractmethod
    def open(self, member: str) -> IO[bytes]:
        """One member, for reading."""

    def _read(self, member: str) -> bytes:
        with self.reading(member), self.open(member) as file:
            return file.read()

    def fetch(self, wanted: WantedRows, deadline: float | None = None) -> FetchedRows:
        for name in wanted.keys() - self._tables.keys():
            content = self.read(table_member(name))
            with self.reading(table_member(name)):
                self._tables[name] = LoadedTable(content, self.manifest.tables[name])
        return {name: self._tables[name].rows(keys) for name, keys in wanted.items()}

    def check_members(self) -> None:
        """Raise `PackageError` unless every member has its checksum, and every table fits the manifest."""
        for member in self.manifest.members:
            with self.reading(member), self.open(member) as file:
                self._check(member, describe(file).sha256)
        for name, info in self.manifest.tables.items():
            with self.reading(table_member(name)), self.open(table_member(name)) as file:
                open_table(file, info)

    def save(self, path: Path) -> None:
        """Write the package as one file."""
        with replacement_for(path) as partial, zipfile.ZipFile(partial, "w") as archive:
            archive.writestr(MANIFEST, self.manifest_bytes)
            for member in self.manifest.members:
                with self.open(member) as source, archive.open(member, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)

    @contextmanager
    def reading(self, member: str) -> Iterator[None]:
        """Turns a failure to read this member into a PackageError."""
        try:
            yield
        except _ZIP_ERRORS as error:
            raise PackageError(f"package {self.id} is damaged: cannot read {member}: {error}") from None


class Package(LocalPackage):
    """A package's file. Its members are not compressed, so it unpacks to no more than its own size."""

    def __init__(self, path: str | os.PathLike[str], content: IO[bytes] | None = None) -> None:
        """With `content`, `path` only names it in messages."""
        try:
            self._archive = zipfile.ZipFile(content or path)
            if self._archive.getinfo(MANIFEST).compress_type:
                raise PackageError("it was zipped again; use the file as `train` or `pack` wrote it")
            with self._archive.open(MANIFEST) as file:
                super().__init__(file.read(MAX_MANIFEST_BYTES))
        except FileNotFoundError:
            raise PackageError(f"there is no package at {path}; `rankstream train` writes one") from None
        except (PackageError, RuntimeError, *_ZIP_ERRORS) as error:
            raise PackageError(f"{path} cannot be read as a package: {error}") from None

    def open(self, member: str) -> IO[bytes]:
        entry = self._archive.getinfo(member)
        if entry.file_size != self.manifest.members[member].size or entry.compress_type or entry.flag_bits & 1:
            raise PackageError(f"package {self.id} is damaged: {member} was changed or compressed")
        return self._archive.open(entry)


class Draft(LocalPackage):
    """A package that is being built, from files on disk."""

    def __init__(self, manifest: Manifest, files: Mapping[str, Path]) -> None:
        super().__init__(manifest.encode())
        self._files = files

    def open(self, member: str) -> IO[bytes]:
        return self._files[member].open("rb")


def describe(file: IO[bytes]) -> Member:
    """The checksum and the size of a file."""
    digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    return Member(digest.hexdigest(), file.tell())
