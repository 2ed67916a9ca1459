"""What a package says about itself."""

import hashlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rankstream.models.algorithms.hyperparameters import Hyperparameters
from rankstream.models.backends.info import ModelInfo
from rankstream.models.errors import PackageError

FORMAT = 1
MANIFEST = "manifest.json"
GOLDENS = "goldens.msgpack"


def table_member(name: str) -> str:
    return f"tables/{name}.parquet"


def blob_member(name: str) -> str:
    return f"blobs/{name}"


class Member(Struct, frozen=True):
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    size: int


class TableInfo(Struct, frozen=True):
    """The file has `key_size` columns of text, then `columns`."""

    key_size: Annotated[int, Meta(ge=1)]
    columns: dict[str, str]
    rows: int


class TrainingInfo(Struct, frozen=True):
    examples: int
    rows: int
    first_timestamp: int | None
    last_timestamp: int | None
    until: int | None


class Origin(Struct, frozen=True):
    """How recent a table or a blob is, where it came from a file."""

    updated: int
    """The file's own time for `train`, and the time of the command for `pack`."""
    trained_with: str | None = None
    """After `pack`: the SHA-256 of the member as the data directory had it."""


class Manifest(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    algorithm: str
    version: str
    label: str
    created: int
    hyperparameters: Hyperparameters
    models: dict[str, ModelInfo]
    tables: dict[str, TableInfo]
    members: dict[str, Member]
    training: TrainingInfo | None = None
    metrics: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    """By member."""
    trained: int | None = None
    """When the models were made. `pack` keeps it."""
    retrained: bool = False
    """Whether `retrain` made them."""
    revision: int = 0
    """Of the built-ins that they learnt from."""

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self))

    def digest(self, table: str) -> str:
        return self.members[table_member(table)].sha256


def package_id(manifest: bytes) -> str:
    """The manifest holds every member's hash, so its own hash covers the whole package."""
    return hashlib.sha256(manifest).hexdigest()[:16]


class _Format(Struct):
    format: int


def decode_manifest(content: bytes) -> Manifest:
    try:
        version = msgspec.json.decode(content, type=_Format).format
        if version != FORMAT:
            raise PackageError(f"it has format {version}, and this release reads {FORMAT}: upgrade rankstream")
        manifest = msgspec.json.decode(content, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise PackageError(f"its manifest is invalid: {error}") from None
    models = (member for name, info in manifest.models.items() for member in info.members(name))
    for member in (*models, *map(table_member, manifest.tables)):
        if member not in manifest.members:
            raise PackageError(f"its manifest does not list {member}")
    return manifest
