"""Packages, heartbeats and notes in Redis.

    PREFIX:package:ID     hash: the manifest, models, blobs and goldens
    PREFIX:table:SHA256   hash: a MessagePack row for each key, and the seal
    PREFIX:packages, PREFIX:tables, PREFIX:workers   sets that list those keys, since KEYS may be denied
    PREFIX:worker:NAME    a heartbeat, which expires
    PREFIX:notes:KIND     hash: a copy of each desired state, and each worker's unrecorded HTTP requests
    PREFIX:lock

A table gets its name only when it is complete, and each read also asks for its seal and its size. So an
absent field in a table that is whole is an unknown key, and never a lost row.
"""

import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgpack
import numpy as np

from rankstream.features.columns.keys import Key
from rankstream.features.errors import Unavailable
from rankstream.features.runtime.cached_tables import FetchedRows, WantedRows
from rankstream.models.packages.manifest import MANIFEST, Manifest, TableInfo, table_member
from rankstream.models.packages.package import Package
from rankstream.models.packages.reader import PackageReader
from rankstream.models.packages.table_file import keys_of, row_groups
from rankstream.stream.stores.package_store import ServingStore, checked
from rankstream.stream.stores.redis_client import Command, RedisClient, in_commands, put_command

_STAGING_TTL_S = 300
_ROWS_PER_WRITE = 500
"""Redis runs one command at a time, so a small write lets workers' reads in between."""
_SEAL = b""
"""No key is encoded as this."""


_PUBLISH = "redis.call('RENAME', KEYS[1], KEYS[2]) redis.call('PERSIST', KEYS[2])"
_ENLIST = "redis.call('SREM', KEYS[1], ARGV[1]) redis.call('SADD', KEYS[1], ARGV[1])"
"""The first write lets the second pass if Redis is full."""


class RedisStore(RedisClient, ServingStore):
    """A package store in Redis, which holds each table row by row."""

    def put(self, package: Package) -> None:
        manifest = package.manifest
        with self.reaching():
            # Listed before they are written, so that clean-up finds what a killed publish left.
            self.client.sadd(self.key("packages"), package.id)
            for name in manifest.tables:
                self.client.sadd(self.key("tables"), manifest.digest(name))
                if not self._has_table(manifest, name):
                    self._fill(package, name)
            members = manifest.members.keys() - map(table_member, manifest.tables)
            with self._staged(self.key("package", package.id), len(members) + 1) as write:
                write({MANIFEST: package.manifest_bytes})
                for member in members:
                    write({member: package.read(member)})

    def has(self, package_id: str) -> bool:
        with self.reaching():
            if not self.client.exists(self.key("package", package_id)):
                return False
            manifest = self.open(package_id).manifest
            return all(self._has_table(manifest, name) for name in manifest.tables)

    def _has_table(self, manifest: Manifest, name: str) -> bool:
        return bool(self.client.hlen(self.key("table", manifest.digest(name))) == manifest.tables[name].rows + 1)

    def open(self, package_id: str) -> PackageReader:
        return checked(_RedisPackage(self, self.read_member(package_id, MANIFEST)), package_id, self)

    def ids(self) -> set[str]:
        """The ids of its packages."""
        with self.reaching():
            return {member.decode() for member in self.client.smembers(self.key("packages"))}

    def retain(self, package_ids: Collection[str]) -> None:
        """Delete all other packages, the tables that only they use, and dead workers' names. Hold the lock."""
        digests = set()
        with self.reaching():
            for package_id in package_ids:
                if self.client.exists(self.key("package", package_id)):
                    manifest = self.open(package_id).manifest
                    digests |= set(map(manifest.digest, manifest.tables))
            for kind, kept in (("table", digests), ("package", package_ids)):
                for member in self.client.smembers(self.key(f"{kind}s")):
                    if member.decode() not in kept:
                        self.client.unlink(self.key(kind, member.decode()))
                        self.client.srem(self.key(f"{kind}s"), member)
            for worker in self.client.smembers(self.key("workers")):
                if not self.client.exists(self.key("worker", worker.decode())):
                    self.client.srem(self.key("workers"), worker)

    def write_note(self, kind: str, name: str, content: bytes | None) -> None:
        key = self.key("notes", kind)
        self.run([("HDEL", key, name) if content is None else ("HSET", key, name, content)])

    def notes(self, kind: str) -> list[bytes]:
        return list(self.run([("HVALS", self.key("notes", kind))])[0])

    def announce(self, worker: str, heartbeat: bytes, ttl_s: float) -> None:
        key, workers = self.key("worker", worker), self.key("workers")
        self.run(
            [put_command(key, heartbeat, ttl_s), ("EVAL", _ENLIST, 1, workers, worker)]
            if ttl_s
            else [("UNLINK", key), ("SREM", workers, worker)]
        )

    def heartbeats(self) -> list[bytes]:
        (workers,) = self.run([("SMEMBERS", self.key("workers"))])
        return list(filter(None, self.run([("GET", self.key("worker", worker.decode())) for worker in workers])))

    def read_member(self, package_id: str, member: str) -> bytes:
        """One member of a package. It raises `Unavailable` if Redis has lost it."""
        with self.reaching():
            content: bytes | None = self.client.hget(self.key("package", package_id), member)
        if content is None:
            self.reconnect()
            raise Unavailable(f"package {package_id} is not in {self}")
        return content

    def read_rows(
        self, manifest: Manifest, wanted: Mapping[str, Sequence[Key]], deadline: float | None
    ) -> list[list[bytes | None] | None]:
        """The rows of each table, or `None` for one that Redis has lost, in one round trip."""
        pack, commands = msgpack.Packer().pack, list[Command]()
        for name, keys in wanted.items():
            key, fields = self.key("table", manifest.digest(name)), list(map(pack, keys))
            commands += [("HMGET", key, _SEAL, *part) for part in in_commands(fields)]
            commands.append(("HLEN", key))
        replies = iter(self.ask(commands, deadline))
        tables: list[list[bytes | None] | None] = []
        for name, keys in wanted.items():
            parts = [next(replies) for _ in in_commands(keys)]
            size = next(replies)
            is_whole = size == manifest.tables[name].rows + 1 and all(seal for seal, *_ in parts)
            tables.append([row for _, *rows in parts for row in rows] if is_whole else None)
        return tables

    def _fill(self, package: Package, name: str) -> None:
        info, pack = package.manifest.tables[name], msgpack.Packer().pack
        key = self.key("table", package.manifest.digest(name))
        member = table_member(name)
        with self._staged(key, info.rows + 1) as write, package.reading(member), package.open(member) as file:
            write({_SEAL: b"1"})
            for group in row_groups(file, info):
                for start in range(0, len(group), _ROWS_PER_WRITE):
                    rows = group.slice(start, _ROWS_PER_WRITE)
                    write(dict(zip(map(pack, keys_of(rows, info)), map(pack, _stored(rows, info)), strict=True)))

    @contextmanager
    def _staged(self, key: str, fields: int) -> Iterator[Any]:
        """Write a hash under another name, which expires if this is killed, and rename it when whole."""
        staging = self.key(
            "staging", uuid.uuid4().hex, f"{{{key}}}"
        )  # The braces put it on the same node of a cluster.

        def write(mapping: Mapping[Any, bytes]) -> None:
            with self.client.pipeline(transaction=False) as pipeline:
                pipeline.hset(staging, mapping=mapping).expire(staging, _STAGING_TTL_S).execute()

        try:
            yield write
            if self.client.hlen(staging) != fields:
                raise Unavailable(f"{self} dropped {key} while it was written; is it short of memory?")
            self.client.eval(_PUBLISH, 2, staging, key)
        finally:
            with suppress(Unavailable), self.reaching():
                self.client.unlink(staging)


def _stored(rows: Any, info: TableInfo) -> Iterator[Sequence[Any]]:
    """Each row as a list in the manifest's order. An embedding is its little-endian float32 bytes."""
    columns = []
    for name, kind in info.columns.items():
        if kind.startswith("embedding"):
            vectors = rows.column(name).to_numpy()
            columns.append([None if vector is None else vector.astype("<f4").tobytes() for vector in vectors])
        else:
            columns.append(rows.column(name).to_pylist())
    return zip(*columns, strict=True) if columns else iter([()] * len(rows))


class _RedisPackage(PackageReader):
    def __init__(self, store: RedisStore, manifest: bytes) -> None:
        super().__init__(manifest)
        self._store = store

    def _read(self, member: str) -> bytes:
        return self._store.read_member(self.id, member)

    def fetch(self, wanted: WantedRows, deadline: float | None = None) -> FetchedRows:
        replies = self._store.read_rows(self.manifest, wanted, deadline)
        tables = {}
        for name, rows in zip(wanted, replies, strict=True):
            if rows is None:
                self._store.reconnect()
                raise Unavailable(f"{self._store} has lost table {name!r} of package {self.id}")
            columns = self.manifest.tables[name].columns
            tables[name] = [
                None if row is None else dict(zip(columns, msgpack.unpackb(row), strict=True)) for row in rows
            ]
            for column in (column for column, kind in columns.items() if kind.startswith("embedding")):
                for row in filter(None, tables[name]):
                    row[column] = row[column] and np.frombuffer(row[column], "<f4")
        return tables
