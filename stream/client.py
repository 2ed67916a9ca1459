"""The clients, which send a request over Kafka and await its response."""

import asyncio
import itertools
import os
import random
import threading
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

import msgspec

from rankstream.features.errors import RankstreamError, Unavailable, brief
from rankstream.ranking.formats.decoder import Decoder, read_envelope
from rankstream.ranking.formats.feedback import read_feedback
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.formats.row_keys import key_parts, write_key
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.requests import RawRequest
from rankstream.ranking.messages.responses import Response
from rankstream.stream.kafka.cluster import Kafka, KafkaException
from rankstream.stream.kafka.producers import ConfirmedProducer, OutgoingRecord, Producer
from rankstream.stream.kafka.reader import PartitionId, Reader, check_readable
from rankstream.stream.kafka.records import Message, headers_of
from rankstream.stream.kafka.routing import CORRELATION, REPLY_PARTITION, UNKNOWN_FIELDS
from rankstream.stream.live.table_topic import TableTopic
from rankstream.stream.settings import Settings

_responses = Decoder(Response)


class NoResponse(Unavailable, TimeoutError):
    """The error of a request that got no response in time. It may still be answered later."""


class Client:
    """A thread-safe client over Kafka. Settings that are not given come from the `RANKSTREAM_*` variables.

    >>> with Client() as client:
    ...     client.rank({"id": 1, "actions": [{"id": "a"}, {"id": "b"}]}).status
    'ok'

    It asks for its responses on one partition, so it reads only a share of other clients'. With a schema registry, it
    writes each topic that has a registered schema in the latest version of that.
    """

    def __init__(
        self,
        brokers: str | Settings | None = None,
        *,
        prefix: str | None = None,
        kafka: Mapping[str, str] | None = None,
        topics: Mapping[str, str] | None = None,
        schema_registry: str | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        settings = (
            brokers
            if isinstance(brokers, Settings)
            else Settings.resolve(
                brokers, prefix=prefix, kafka=kafka, topic=topics, schema_registry=schema_registry, config=config
            )
        )
        self._cluster = cluster = Kafka(settings)
        self._requests, responses = settings.topic("requests"), settings.topic("responses")
        cluster.require(self._requests)
        partitions = cluster.require(responses)
        check_readable(cluster, responses)
        place = PartitionId(
            responses, random.SystemRandom().choice(cluster.available_partitions(responses) or partitions)
        )
        self._reply_header = (REPLY_PARTITION, place.partition.to_bytes(4))
        self._producer = Producer(cluster)
        self._responses = Reader(cluster, responses)
        # A fixed offset: "latest" is looked up later, and a quick response would be missed.
        self._responses.assign({place: self._responses.span(place).stop})
        self.unknown_fields: set[str] = set()
        """The first hundred fields of this client's requests that a worker has ignored, as its algorithm lacks them."""
        self._failure: RankstreamError | None = None
        self._name = os.urandom(8).hex()
        self._numbers = itertools.count()
        self._waiting: dict[bytes, Future[Response]] = {}
        self._tables: dict[str, TableTopic] = {}
        self._closing = threading.Event()
        self._reader = threading.Thread(target=self._read, name="rankstream-client", daemon=True)
        self._reader.start()

    def rank(self, request: RawRequest, *, timeout_s: float = 10.0, key: str | None = None) -> Response:
        """The response to a request. It raises `NoResponse`, a `TimeoutError`. The Kafka `key` defaults to the id."""
        return self.result(self.submit(request, key=key), timeout_s)

    def submit(self, request: RawRequest, *, key: str | None = None) -> Future[Response]:
        """Send without waiting. Cancel the future if you stop waiting for it."""
        if self._closing.is_set():
            raise Unavailable("the client is closed")
        if self._failure:
            raise self._failure.with_traceback(None)
        value = request if isinstance(request, bytes) else MSGPACK.encode(request)
        request_id = read_envelope(self._cluster.schemas.plain(value, "requests")).id
        if request_id is None:
            raise InvalidMessage("a request is a map with an `id`, which is a string or a 64-bit integer")
        value = self._cluster.schemas.framed(value, self._requests)
        token = f"{self._name}-{next(self._numbers)}".encode()
        future = self._waiting[token] = Future()
        future.add_done_callback(lambda _: self._waiting.pop(token, None))
        try:
            self._producer.produce(
                self._requests,
                value,
                str(request_id) if key is None else key,
                headers=[(CORRELATION, token), self._reply_header],
                on_delivery=partial(self._delivered, future),
            )
        except (BufferError, KafkaException) as error:
            self._delivered(future, error.args[0], None)
        return future

    def feedback(self, *events: RawRequest) -> None:
        """Send events, and wait until the broker has them all. If one is invalid, it raises before it sends any."""
        values = [event if isinstance(event, bytes) else MSGPACK.encode(event) for event in events]
        schemas, topic = self._cluster.schemas, self._cluster.settings.topic("feedback")
        keys = [read_feedback(schemas.plain(value, "feedback"), None).record_key for value in values]
        records = [OutgoingRecord(key, schemas.framed(value, topic)) for key, value in zip(keys, values, strict=True)]
        self._feedback_producer.send(topic, records)

    def upsert(self, table: str, key: Any, row: RawRequest | None) -> None:
        """Replace a live table's whole row, or with `None` delete it, and wait until the broker has that.

        A key of several parts is a tuple. A row that does not fit the table becomes a dead letter.
        """
        if not isinstance(row, Mapping | bytes | None):
            raise InvalidMessage(f"a row is a dict of its columns, or None to delete it, not {brief(row)}")
        parts = key_parts(write_key(key), [""] * (len(key) if isinstance(key, tuple | list) else 1))
        if table not in self._tables:
            topic = TableTopic(self._cluster, table)
            self._cluster.require(topic.topic)
            self._tables[table] = topic
        self._tables[table].upsert(tuple(parts), MSGPACK.encode(row) if isinstance(row, Mapping) else row)

    @cached_property
    def _feedback_producer(self) -> ConfirmedProducer:
        self._cluster.require(self._cluster.settings.topic("feedback"))
        return ConfirmedProducer(self._cluster)

    def result(self, future: Future[Response], timeout_s: float) -> Response:
        """The response of a request that was submitted. It raises `NoResponse`, which is a `TimeoutError`."""
        try:
            return future.result(timeout_s)
        except TimeoutError:
            future.cancel()
            raise no_response(timeout_s) from None

    def close(self) -> None:
        """Stop reading, and fail the requests that still wait."""
        if not self._closing.is_set():
            self._closing.set()
            self._reader.join()
            self._producer.flush(5)
            self._responses.close()
            for future in list(self._waiting.values()):
                _settle(future, Unavailable("the client was closed"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _delivered(self, future: Future[Response], error: Any, message: object) -> None:
        if error is not None:
            cause = error if isinstance(error, str) else error.str()
            _settle(future, Unavailable(f"cannot write to {self._requests}: {cause}"))

    def _read(self) -> None:
        while not self._closing.is_set():
            try:
                for message in self._responses.take(0.1):
                    headers = dict(headers_of(message))
                    future = self._waiting.get(headers.get(CORRELATION, b""))
                    if future:
                        if UNKNOWN_FIELDS in headers and len(self.unknown_fields) < 100:
                            with suppress(msgspec.DecodeError):
                                self.unknown_fields |= msgspec.json.decode(
                                    headers[UNKNOWN_FIELDS] or b"", type=set[str]
                                )
                        _settle(future, self._decoded(message))
            except RankstreamError as error:
                self._failure = error
                for future in list(self._waiting.values()):
                    _settle(future, error)
            self._producer.poll(0)

    def _decoded(self, message: Message) -> Response | RankstreamError:
        try:
            return _responses.decode(self._cluster.schemas.plain(message.value(), "responses"))
        except (InvalidMessage, Unavailable) as error:
            return error


def _settle(future: Future[Response], outcome: Response | Exception) -> None:
    with suppress(InvalidStateError):  # Its caller has stopped waiting.
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def no_response(timeout_s: float) -> NoResponse:
    """The error for a request that has waited this long."""
    return NoResponse(f"no response in {timeout_s:g} s; `rankstream status` shows whether a worker is ready")


class AsyncClient:
    """A client for asyncio. It connects on entry, off the event loop.

    >>> async def ask():
    ...     async with AsyncClient() as client:
    ...         return await client.rank({"id": 1, "actions": [{"id": "a"}, {"id": "b"}]})
    >>> asyncio.run(ask()).status
    'ok'
    """

    def __init__(
        self,
        brokers: str | Settings | None = None,
        *,
        prefix: str | None = None,
        kafka: Mapping[str, str] | None = None,
        topics: Mapping[str, str] | None = None,
        schema_registry: str | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        self._connect = partial(
            Client, brokers, prefix=prefix, kafka=kafka, topics=topics, schema_registry=schema_registry, config=config
        )
        self._client: Client | None = None

    async def __aenter__(self) -> Self:
        self._client = await asyncio.to_thread(self._connect)
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._client:
            await asyncio.to_thread(self._client.close)

    async def rank(self, request: RawRequest, *, timeout_s: float = 10.0, key: str | None = None) -> Response:
        """The response to a request. It raises `NoResponse`, which is a `TimeoutError`."""
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._connected().submit(request, key=key)), timeout_s)
        except TimeoutError:
            raise no_response(timeout_s) from None

    async def feedback(self, *events: RawRequest) -> None:
        """Send events, and wait until the broker has them all."""
        await asyncio.to_thread(self._connected().feedback, *events)

    async def upsert(self, table: str, key: Any, row: RawRequest | None) -> None:
        """Replace a live table's row, or with `None` delete it, and wait until the broker has that."""
        await asyncio.to_thread(self._connected().upsert, table, key, row)

    def _connected(self) -> Client:
        if self._client is None:
            raise Unavailable("the client is not connected: use `async with AsyncClient(...) as client`")
        return self._client
