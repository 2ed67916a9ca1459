"""Everything that touches Redis.

    PREFIX:package:ID     hash: the manifest, models, blobs and goldens
    PREFIX:table:SHA256   hash: a MessagePack row for each key, and the seal
    PREFIX:packages, PREFIX:tables, PREFIX:workers   sets that list those keys, since KEYS may be denied
    PREFIX:worker:NAME    a heartbeat, which expires
    PREFIX:notes:KIND     hash: a copy of each desired state, and each worker's unrecorded HTTP requests
    PREFIX:lock

A table gets its name only when it is complete, and each read also asks for its seal and its size. So an
absent field in a table that is whole is an unknown key, and never a lost row.
"""

import math
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import msgpack
import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rankstream.features.columns.keys import Key
from rankstream.features.errors import RankstreamError
from rankstream.features.runtime.row_cache import Row
from rankstream.models.errors import Late, Unavailable
from rankstream.models.packages.manifest import MANIFEST, Manifest, TableInfo, table_member
from rankstream.models.packages.package import Package
from rankstream.models.packages.reader import PackageReader
from rankstream.models.packages.table_file import keys_of, row_groups
from rankstream.models.stores.package_store import ServingStore, checked

ROW_TIMEOUT_S = 1.0
"""How long a batch waits for rows. Later batches then fail at once, until Redis answers again."""

_TIMEOUT_S = 10.0
_LOCK_TTL_S = 10.0
_STAGING_TTL_S = 300
_ROWS_PER_WRITE = 500
"""Redis runs one command at a time, so a small write lets workers' reads in between."""
_SEAL = b""
"""No key is encoded as this."""


Command = tuple[Any, ...]


def _connect(url: str, timeout_s: float) -> Any:
    # One retry replaces a connection that was closed while idle, or leads to a former primary. A timeout gets none.
    retry = Retry(NoBackoff(), 1, (redis.ConnectionError, redis.ReadOnlyError))
    try:
        # With a bare / ? or # in it, part of the password would pass for the address, which messages show.
        if url.startswith("redis") and url.count("@") != urlsplit(url).netloc.count("@"):
            raise ValueError
        client = redis.Redis.from_url(
            url, socket_timeout=timeout_s, socket_connect_timeout=timeout_s, retry=retry, protocol=2
        )
        client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)  # Checks the options.
    except (ValueError, TypeError, redis.RedisError):
        raise RankstreamError(
            "--redis must be none, or a redis://, rediss:// or unix:// URL with valid options "
            "and a percent-encoded password"
        ) from None
    return client


class RedisStore(ServingStore):
    """A package store in Redis, which holds each table row by row."""

    def __init__(self, url: str, namespace: str) -> None:
        self._client = _connect(url, _TIMEOUT_S)
        self._row_client = _connect(url, ROW_TIMEOUT_S)
        self._namespace = namespace
        self._outage: str | None = None
        self._answering = threading.Event()
        self._answering.set()

    def __str__(self) -> str:
        address = self._client.connection_pool.connection_kwargs
        return "Redis at " + (address.get("path") or f"{address.get('host')}:{address.get('port', 6379)}")

    def put(self, package: Package) -> None:
        manifest = package.manifest
        with self._reaching():
            # Listed before they are written, so that clean-up finds what a killed publish left.
            self._client.sadd(self.key("packages"), package.id)
            for name in manifest.tables:
                self._client.sadd(self.key("tables"), manifest.digest(name))
                if not self._has_table(manifest, name):
                    self._fill(package, name)
            members = manifest.members.keys() - map(table_member, manifest.tables)
            with self._staged(self.key("package", package.id), len(members) + 1) as write:
                write({MANIFEST: package.manifest_bytes})
                for member in members:
                    write({member: package.read(member)})

    def has(self, package_id: str) -> bool:
        with self._reaching():
            if not self._client.exists(self.key("package", package_id)):
                return False
            manifest = self.open(package_id).manifest
            return all(self._has_table(manifest, name) for name in manifest.tables)

    def _has_table(self, manifest: Manifest, name: str) -> bool:
        return bool(self._client.hlen(self.key("table", manifest.digest(name))) == manifest.tables[name].rows + 1)

    def open(self, package_id: str) -> PackageReader:
        return checked(_RedisPackage(self, self.read_member(package_id, MANIFEST)), package_id, self)

    def ids(self) -> set[str]:
        """The ids of its packages."""
        with self._reaching():
            return {member.decode() for member in self._client.smembers(self.key("packages"))}

    def retain(self, package_ids: Collection[str]) -> None:
        """Delete all other packages, the tables that only they use, and dead workers' names. Hold the lock."""
        digests = set()
        with self._reaching():
            for package_id in package_ids:
                if self._client.exists(self.key("package", package_id)):
                    manifest = self.open(package_id).manifest
                    digests |= set(map(manifest.digest, manifest.tables))
            for kind, kept in (("table", digests), ("package", package_ids)):
                for member in self._client.smembers(self.key(f"{kind}s")):
                    if member.decode() not in kept:
                        self._client.unlink(self.key(kind, member.decode()))
                        self._client.srem(self.key(f"{kind}s"), member)
            for worker in self._client.smembers(self.key("workers")):
                if not self._client.exists(self.key("worker", worker.decode())):
                    self._client.srem(self.key("workers"), worker)

    @contextmanager
    def lock(self, wait_s: float) -> Iterator[Callable[[], None]]:
        lock = self._client.lock(self.key("lock"), _LOCK_TTL_S, thread_local=False)
        with self._reaching():
            if not lock.acquire(blocking=wait_s > 0, blocking_timeout=wait_s):
                raise Unavailable(f"another publish holds the lock in {self}")
        released = threading.Event()

        def renew() -> None:
            while not released.wait(_LOCK_TTL_S / 4):
                with suppress(redis.RedisError):
                    lock.reacquire()

        def confirm() -> None:
            with self._reaching():
                try:
                    lock.reacquire()
                except redis.exceptions.LockError:
                    raise Unavailable(
                        f"the lock in {self} was lost, to a long pause or a restart of Redis, so nothing more is "
                        "written; see `rankstream status`"
                    ) from None

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield confirm
        finally:
            released.set()
            with suppress(redis.RedisError):
                lock.release()

    def write_note(self, kind: str, name: str, content: bytes | None) -> None:
        key = self.key("notes", kind)
        self.run([("HDEL", key, name) if content is None else ("HSET", key, name, content)])

    def notes(self, kind: str) -> list[bytes]:
        return list(self.run([("HVALS", self.key("notes", kind))])[0])

    def announce(self, worker: str, heartbeat: bytes, ttl_s: float) -> None:
        with self._reaching(), self._client.pipeline(transaction=False) as pipeline:
            if ttl_s:
                pipeline.set(self.key("worker", worker), heartbeat, px=round(ttl_s * 1000))
                pipeline.sadd(self.key("workers"), worker)
            else:
                pipeline.unlink(self.key("worker", worker)).srem(self.key("workers"), worker)
            pipeline.execute()

    def heartbeats(self) -> list[bytes]:
        with self._reaching():
            workers = [member.decode() for member in self._client.smembers(self.key("workers"))]
            found = self._client.mget([self.key("worker", worker) for worker in workers]) if workers else []
        return [beat for beat in found if beat is not None]

    def read_member(self, package_id: str, member: str) -> bytes:
        """One member of a package. It raises `Unavailable` if Redis has lost it."""
        with self._reaching():
            content: bytes | None = self._client.hget(self.key("package", package_id), member)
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
            key = self.key("table", manifest.digest(name))
            commands += [("HMGET", key, _SEAL, *map(pack, keys)), ("HLEN", key)]
        replies = self.ask(commands, deadline)
        return [
            rows if seal and size == manifest.tables[name].rows + 1 else None
            for name, (seal, *rows), size in zip(wanted, replies[::2], replies[1::2], strict=True)
        ]

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """The replies to some commands, in one round trip, for work that no request waits for."""
        with self._reaching(), self._client.pipeline(transaction=False) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute())

    def ask(self, commands: Sequence[Command], deadline: float | None) -> list[Any]:
        """The replies to some commands, in one round trip, for a batch that waits. In an outage it fails at once."""
        timeout_s = min(ROW_TIMEOUT_S, (deadline or math.inf) - time.time())
        if outage := self._outage:
            raise Unavailable(outage)
        if timeout_s <= 0 or not self._answering.wait(timeout_s):
            raise self._late() if timeout_s < ROW_TIMEOUT_S else Unavailable(f"cannot use {self}: no answer")
        try:
            return self._exchange(commands, timeout_s)
        except redis.RedisError as error:
            # One request's short deadline does not show an outage, so the probe has to decide that.
            hurried = isinstance(error, redis.TimeoutError) and timeout_s < ROW_TIMEOUT_S
            self._outage = None if hurried else self._cause(error)
            self._answering.clear()
            threading.Thread(target=self._probe, daemon=True).start()
            raise (self._late() if hurried else Unavailable(self._cause(error))) from None

    def _late(self) -> Late:
        return Late(f"the request's time ran out while it waited for {self}")

    def _exchange(self, commands: Sequence[Command], timeout_s: float) -> list[Any]:
        pool = self._row_client.connection_pool
        connection = pool.get_connection()

        def attempt() -> list[Any]:
            try:
                connection.send_packed_command([b"".join(connection.pack_commands(commands))])
                if not connection.can_read(timeout_s):
                    raise redis.TimeoutError("no answer")
                return [connection.read_response() for _ in commands]
            except BaseException:
                connection.disconnect()  # Or the reply would reach whoever asks next.
                raise

        try:
            replies: list[Any] = connection.retry.call_with_retry(attempt, lambda error: None)
            return replies
        finally:
            pool.release(connection)

    def _probe(self) -> None:
        while not self._answering.is_set():
            try:
                self._row_client.exists(self.key("packages"))
                self._outage = None
                self._answering.set()
            except redis.RedisError as error:
                self._outage = self._cause(error)
                self.reconnect()
                time.sleep(0.2)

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
        staging = self.key("staging", uuid.uuid4().hex)

        def write(mapping: Mapping[Any, bytes]) -> None:
            with self._client.pipeline(transaction=False) as pipeline:
                pipeline.hset(staging, mapping=mapping).expire(staging, _STAGING_TTL_S).execute()

        try:
            yield write
            if self._client.hlen(staging) != fields:
                raise Unavailable(f"{self} dropped {key} while it was written; is it short of memory?")
            self._client.pipeline().rename(staging, key).persist(key).execute()
        finally:
            with suppress(redis.RedisError):
                self._client.unlink(staging)

    def key(self, *parts: str) -> str:
        """The name of a key in this store's namespace."""
        return ":".join((self._namespace, *parts))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            self.reconnect()
            raise Unavailable(self._cause(error)) from None

    def reconnect(self) -> None:
        """Drop the idle connections. After a failover they lead to a replica, which takes no writes and may lag."""
        for client in (self._client, self._row_client):
            client.connection_pool.disconnect(inuse_connections=False)

    def _cause(self, error: Exception) -> str:
        # A failed pipeline quotes its command, which may hold hundreds of rows.
        return f"cannot use {self}: {str(error).rpartition('caused error: ')[2]}"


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

    def fetch(
        self, wanted: Mapping[str, Sequence[Key]], deadline: float | None = None
    ) -> Mapping[str, Sequence[Row | None]]:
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
