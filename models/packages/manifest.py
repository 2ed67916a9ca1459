"""What a package says about itself."""

import hashlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rankstream.models.backends.info import ModelInfo
from rankstream.models.errors import PackageError
from rankstream.models.packages.distributions import Distributions

FORMAT = 1
MANIFEST = "manifest.json"
GOLDENS = "goldens.msgpack"


def table_member(name: str) -> str:
    """The name of a table's file in a package."""
    return f"tables/{name}.parquet"


def blob_member(name: str) -> str:
    """The name of a blob's file in a package."""
    return f"blobs/{name}"


def backfill_member(counter_id: str) -> str:
    """The name in a package of the rows that a counter had at the end of the training log."""
    return f"counters/{counter_id.replace(':', '-')}.msgpack"


class Member(Struct, frozen=True):
    """The checksum and the size of one file of a package."""

    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    size: int


class TableInfo(Struct, frozen=True):
    """A manifest's record of one table. Its file has `key_size` columns of text, and then `columns`."""

    key_size: Annotated[int, Meta(ge=1)]
    columns: dict[str, str]
    rows: int


class TrainingInfo(Struct, frozen=True):
    """The size and the period of the log that a package's models learnt from."""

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
    """The SHA-256 that the member had in the data directory, once `pack` has replaced it."""


class Coverage(Struct, frozen=True):
    """The events that a counter's backfill holds."""

    since_ms: int
    """The time from which the log has every event."""
    until_ms: int
    """The time by which its last event had arrived."""
    examples_until_ms: int
    """The time by which the log has every request too, from which a key that was not recorded can be computed."""
    is_collected: bool = False
    """Whether `collect` wrote the log, which then has just the events that the topics had."""
    topic_id: str = ""
    offsets: tuple[int, ...] = ()
    """The offsets before which the log has all of the events topic."""


class Manifest(Struct, frozen=True, kw_only=True):
    """A package's description of itself, with the checksum of each member."""

    format: int = FORMAT
    algorithm: str
    version: str
    label: str
    created: int
    hyperparameters: dict[str, Any]
    """The settings of its algorithm, which `Hyperparameters.of` reads."""
    models: dict[str, ModelInfo]
    tables: dict[str, TableInfo]
    members: dict[str, Member]
    training: TrainingInfo | None = None
    metrics: dict[str, Any] = {}
    origins: dict[str, Origin] = {}
    """How recent each table and blob is, by member."""
    trained: int | None = None
    """When the models were made. `pack` keeps it."""
    retrained: bool = False
    """Whether `retrain` made them."""
    revision: int = 0
    """The revision of the built-ins that the models learnt from."""
    live_tables: dict[str, TableInfo] = {}
    """The columns of the live tables that its code declared, and how many rows training had. It holds none of those."""
    backfills: dict[str, Coverage] = {}
    """What each counter's backfill covers, by the counter's id."""
    distributions: Distributions | None = None

    def expects_rows(self, table: str) -> bool:
        """Whether a table that is live now had rows in training."""
        info = self.live_tables.get(table) or self.tables.get(table)
        return bool(info and info.rows)

    def encode(self) -> bytes:
        """The manifest as JSON."""
        return msgspec.json.format(msgspec.json.encode(self))

    def digest(self, table: str) -> str:
        """The checksum of a table, which names it in caches and in Redis."""
        return self.members[table_member(table)].sha256


def package_id(manifest: bytes) -> str:
    """The id of a package. The manifest holds every member's hash, so its own hash covers the whole package."""
    return hashlib.sha256(manifest).hexdigest()[:16]


class _Format(Struct):
    format: int


def decode_manifest(content: bytes) -> Manifest:
    """The manifest in this JSON. It raises `PackageError` if it is invalid or of a later format."""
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
