"""Everything that touches redis-py: one server, one that Sentinel names, or a cluster."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from rankstream.features.errors import Late, Locked, RankstreamError, Unavailable

ROW_TIMEOUT_S = 1.0
"""How long a batch waits for rows. Later batches then fail at once, until Redis answers again."""
_TIMEOUT_S = 10.0
_LOCK_TTL_S = 10.0
_ERRORS = (redis.RedisError, redis.exceptions.RedisClusterException)

_PUT = "redis.call('DEL', KEYS[1]) redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])"
"""A full Redis lets a script go on once that has made a write that needs no memory."""

FIELDS_A_COMMAND = 500
"""A small command lets other workers' reads in between, and ElastiCache Serverless refuses 4,000 arguments."""

Command = tuple[Any, ...]
T = TypeVar("T")


def in_commands(fields: Sequence[T]) -> list[Sequence[T]]:
    """Some fields of a hash, in parts that are small enough for one command each."""
    return [fields[start : start + FIELDS_A_COMMAND] for start in range(0, len(fields), FIELDS_A_COMMAND)]


def put_command(key: str, value: bytes, ttl_s: float) -> Command:
    """A command that sets a small value that expires, even if Redis is full."""
    return "EVAL", _PUT, 1, key, value, max(1, round(ttl_s * 1000))


class _Address:
    """A URL, taken apart. It raises `RankstreamError` if that is not valid."""

    def __init__(self, url: str) -> None:
        scheme, _, rest = url.partition("://")
        scheme, _, self.kind = scheme.partition("+")
        try:
            parts = urlsplit(f"{scheme}://{rest}")
            # With a bare / ? or # in it, part of the password would pass for the address, which messages show.
            if (scheme != "unix" and url.count("@") != parts.netloc.count("@")) or self.kind not in (
                "",
                "cluster",
                "sentinel",
            ):
                raise ValueError
            login, at, hosts = parts.netloc.rpartition("@")
            self.nodes = [urlsplit(f"//{host}") for host in hosts.split(",")] if self.kind else []
            self.service, _, database = parts.path[1:].partition("/") if self.kind == "sentinel" else ("", "", "")
            if self.kind:
                parts = parts._replace(netloc=login + at + hosts.partition(",")[0], path=f"/{database}")
            self.url = url if not self.kind else parts.geturl()
            self.options = options = dict(redis.connection.parse_url(self.url))  # type: ignore[no-untyped-call]
            names = [name for name in ("username", "password") if self.service and f"sentinel_{name}" in options]
            self.sentinel_login = {name: options.pop(f"sentinel_{name}") for name in names}
            pool = redis.ConnectionPool(**options)
            pool.connection_class(**pool.connection_kwargs)  # Checks the options.
            if not all(node.hostname and node.port for node in self.nodes) or (
                self.kind == "sentinel" and not self.service
            ):
                raise ValueError
        except (ValueError, TypeError, redis.RedisError):
            raise RankstreamError(
                "--redis must be none, or a redis://, rediss://, unix://, redis+cluster://HOST:PORT or "
                "redis+sentinel://HOST:PORT/SERVICE URL with valid options and a percent-encoded password"
            ) from None
        self.name = hosts if self.kind else options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"

    def connect(self, timeout_s: float) -> Any:
        """A client. That of a cluster asks for its nodes at once."""
        # One retry replaces a connection that was closed while idle, or leads to a former primary. A timeout gets none.
        retry = Retry(NoBackoff(), 1, (redis.ConnectionError, redis.ReadOnlyError))
        options: dict[str, Any] = {
            "socket_timeout": timeout_s,
            "socket_connect_timeout": timeout_s,
            "retry": retry,
            "protocol": 2,
        }
        if not self.kind:
            return redis.Redis.from_url(self.url, **options)
        given = {
            name: value for name, value in self.options.items() if name not in ("host", "port", "connection_class")
        }
        options |= given | ({"ssl": True} if "connection_class" in self.options else {})
        nodes: list[Any] = [(node.hostname, node.port) for node in self.nodes]
        if self.kind == "cluster":
            # The nodes that were named stay known, so that a cluster that has moved is found again.
            startup = [redis.cluster.ClusterNode(*node) for node in nodes]  # type: ignore[no-untyped-call]
            return redis.RedisCluster(startup_nodes=startup, dynamic_startup_nodes=False, **options)
        of_sentinels = {
            name: value for name, value in options.items() if name.startswith(("socket_", "ssl", "protocol"))
        }
        of_sentinels |= {"retry": Retry(NoBackoff(), 0)} | self.sentinel_login
        return redis.Sentinel(nodes, sentinel_kwargs=of_sentinels, **options).master_for(unquote(self.service))


class RedisClient:
    """The keys of one namespace in Redis. Every method raises `Unavailable` if Redis cannot be used."""

    def __init__(self, url: str, namespace: str) -> None:
        self._address, self._namespace = _Address(url), namespace
        self._clients: dict[float, Any] = {}
        self._outage: str | None = None
        self._answering = threading.Event()
        self._answering.set()
        self._cluster_thread = ThreadPoolExecutor(1)

    def __str__(self) -> str:
        return f"Redis at {self._address.name}"

    def key(self, *parts: str) -> str:
        """The name of a key in this namespace."""
        return ":".join((self._namespace, *parts))

    @property
    def client(self) -> Any:
        """The library's client, for use inside `reaching`."""
        return self._client(_TIMEOUT_S)

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """The replies to some commands, in one round trip to each node, for work that no request waits for."""
        with self.reaching():
            return _pipelined(self.client, commands)

    def ask(self, commands: Sequence[Command], deadline: float | None) -> list[Any]:
        """The replies to some commands, in one round trip, for a batch that waits. In an outage it fails at once."""
        timeout_s = min(ROW_TIMEOUT_S, (deadline or math.inf) - time.time())
        if not commands:
            return []
        outage = self._outage
        if outage:
            raise Unavailable(outage)
        if timeout_s <= 0 or not self._answering.wait(timeout_s):
            raise self._late() if timeout_s < ROW_TIMEOUT_S else Unavailable(f"cannot use {self}: no answer")
        try:
            return self._exchange(commands, timeout_s)
        except _ERRORS as error:
            # One request's short deadline does not show an outage, so the probe has to decide that.
            hurried = isinstance(error, redis.TimeoutError) and timeout_s < ROW_TIMEOUT_S
            self._outage = None if hurried else self._cause(error)
            self._answering.clear()
            threading.Thread(target=self._probe, args=({command[1] for command in commands},), daemon=True).start()
            raise (self._late() if hurried else Unavailable(self._cause(error))) from None

    @contextmanager
    def lock(self, wait_s: float, *name: str) -> Iterator[Callable[[], None]]:
        """A lock that its holder loses if it is killed. It gives a function that raises if the lock is lost."""
        with self.reaching():
            lock = self.client.lock(self.key("lock", *name), _LOCK_TTL_S, thread_local=False)
            if not lock.acquire(blocking=wait_s > 0, blocking_timeout=wait_s):
                raise Locked(f"another publish holds the lock in {self}")
        released = threading.Event()

        def renew() -> None:
            while not released.wait(_LOCK_TTL_S / 4):
                with suppress(*_ERRORS):
                    lock.reacquire()

        def confirm() -> None:
            with self.reaching():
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
            with suppress(*_ERRORS):
                lock.release()

    @contextmanager
    def subscription(self, channels: Sequence[str]) -> Iterator[Callable[[float], bytes | None]]:
        """A function that gives the next message on these channels, or `None` after a timeout. It may miss some."""
        with self.reaching():
            subscriber = self._client(ROW_TIMEOUT_S).pubsub()
            try:
                subscriber.subscribe(*channels)
                if not all(subscriber.get_message(timeout=ROW_TIMEOUT_S) for _ in channels):
                    raise redis.TimeoutError("no answer")

                def receive(timeout_s: float) -> bytes | None:
                    message = subscriber.get_message(timeout=timeout_s)
                    return message["data"] if message and message["type"] == "message" else None

                yield receive
            finally:
                subscriber.close()

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """A context in which the library's errors become `Unavailable`."""
        try:
            yield
        except _ERRORS as error:
            self.reconnect()
            raise Unavailable(self._cause(error)) from None

    def reconnect(self) -> None:
        """Drop the idle connections. After a failover they lead to a replica, which takes no writes and may lag."""
        for client in () if self._address.kind == "cluster" else list(self._clients.values()):
            client.connection_pool.disconnect(inuse_connections=False)

    def _client(self, timeout_s: float) -> Any:
        return self._clients.get(timeout_s) or self._clients.setdefault(timeout_s, self._address.connect(timeout_s))

    def _late(self) -> Late:
        return Late(f"the request's time ran out while it waited for {self}")

    def _exchange(self, commands: Sequence[Command], timeout_s: float) -> list[Any]:
        if self._address.kind == "cluster":
            return self._exchange_with_cluster(commands, timeout_s)
        pool = self._client(ROW_TIMEOUT_S).connection_pool
        connection = pool.get_connection()

        def attempt() -> list[Any]:
            try:
                connection.send_packed_command([b"".join(map(hiredis.pack_command, commands))])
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

    def _exchange_with_cluster(self, commands: Sequence[Command], timeout_s: float) -> list[Any]:
        """The library follows a key that has moved, but takes no deadline, and retries each command that times out."""
        replies = self._cluster_thread.submit(lambda: _pipelined(self._client(ROW_TIMEOUT_S), commands))
        try:
            return replies.result(timeout_s)
        except TimeoutError:
            replies.cancel()
            raise redis.TimeoutError("no answer") from None

    def _probe(self, keys: Iterable[str]) -> None:
        """Wait until the nodes that hold these keys answer."""
        while not self._answering.is_set():
            try:
                for key in keys:
                    self._client(ROW_TIMEOUT_S).exists(key)
                self._outage = None
                self._answering.set()
            except _ERRORS as error:
                self._outage = self._cause(error)
                self.reconnect()
                time.sleep(0.2)

    def _cause(self, error: Exception) -> str:
        if isinstance(error, redis.exceptions.MovedError) and not self._address.kind:
            return f"{self} is part of a cluster; name it with redis+cluster://"
        # A failed pipeline quotes its command, which may hold hundreds of rows.
        return f"cannot use {self}: {str(error).rpartition('caused error: ')[2]}"


def _pipelined(client: Any, commands: Sequence[Command]) -> list[Any]:
    with client.pipeline(transaction=False) as pipeline:
        for command in commands:
            pipeline.execute_command(*command)
        return list(pipeline.execute())
