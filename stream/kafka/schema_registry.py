"""The client of a schema registry. It fetches each schema once, so those that are known outlast an outage."""

import re
import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.models.extras import require
from rankstream.ranking.formats.connect_types import is_plain
from rankstream.ranking.formats.schemas.catalog import Catalog, schema_class
from rankstream.ranking.formats.schemas.message_types import schema_text
from rankstream.ranking.formats.schemas.schema import Definition, Schema, SchemaFile, schema_id
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.stream.settings import Settings

_TIMEOUT_S = 3.0
_REFUSAL_S, _MOST_REFUSALS = 5.0, 1_000
_NO_SUBJECT, _NO_VERSION, _NO_SCHEMA = 40401, 40402, 40403
_MOST_IMPORTS = 200
_LIKELY_IDS = range(1, 2**24)
KEY_SCHEMA_HEADER, _VALUE_SCHEMA_HEADER = "__key_schema_id", "__value_schema_id"


def schema_in_headers(header_names: Container[str]) -> str | None:
    """The reason that a record cannot be read, if its serializer has put its schema's id into a header."""
    for name in (KEY_SCHEMA_HEADER, _VALUE_SCHEMA_HEADER):
        if name in header_names:
            return (
                f"the id of its schema is in the header {name}, which rankstream does not read; have the producer put "
                "the id before the payload, with PrefixSchemaIdSerializer"
            )
    return None


class SchemaRegistry:
    """A thread-safe client. Where the settings name no registry, every message passes through it as it is."""

    def __init__(self, settings: Settings) -> None:
        self.catalog, self._settings = Catalog(), settings
        self.is_used = settings.has_registry
        self._name = f"the schema registry at {re.sub(r'[^/,]*@', '', settings.schema_registry or '')}"
        self._refusals: dict[int, tuple[float, str]] = {}
        self._latest: dict[str, Schema | None] = {}
        self._lock = threading.RLock()
        if self.is_used:
            self._client  # noqa: B018  So that a wrong setting shows at the start.

    def fetch(self, number: int) -> Schema:
        """The schema with this id. It raises `InvalidMessage` if there is no usable one, and else `Unavailable`."""
        schema = self.catalog.get(number)
        if schema:
            return schema
        with self._lock:
            until, cause = self._refusals.get(number, (0, ""))
            if time.monotonic() < until:
                raise InvalidMessage(cause)
            try:
                return self.catalog.get(number) or self._load(number)
            except InvalidMessage as error:
                if len(self._refusals) > _MOST_REFUSALS:
                    self._refusals.clear()
                self._refusals[number] = time.monotonic() + _REFUSAL_S, str(error)
                raise

    def is_needed_for(self, message: bytes | None) -> bool:
        """Whether a message seems to have a schema, though the settings neither name a registry nor say `none`."""
        return self._settings.schema_registry is None and (schema_id(message) or 0) in _LIKELY_IDS

    def plain(self, message: bytes | None, role: str) -> bytes | None:
        """A message of a topic with this role, as MessagePack or JSON. It raises what `fetch` does."""
        if self.is_used and (number := schema_id(message)) is not None:
            self.fetch(number)
            return self.catalog.plain(message, role)
        if self.is_needed_for(message):
            raise InvalidMessage(
                f"the message starts like one with the schema {schema_id(message)}; give --schema-registry"
            )
        return message

    def readable(self, message: bytes | None, role: str) -> bytes | None:
        """The same as `plain`, but an invalid message stays as it is."""
        with suppress(InvalidMessage):
            return self.plain(message, role)
        return message

    def plain_key(self, key: bytes | None) -> bytes | None:
        """A row's key with no schema. It raises what `fetch` does."""
        if self.is_used and (number := schema_id(key)) is not None:
            self.fetch(number)
        return self.catalog.plain_key(key)

    def framed(self, message: bytes, topic: str) -> bytes:
        """A message in the latest schema of its topic, if that has one and the message has none."""
        if not self.is_used or schema_id(message) is not None:
            return message
        if topic not in self._latest:
            latest = self._latest_of(f"{topic}-value")
            self._latest[topic] = latest and self.fetch(latest.schema_id)
        schema = self._latest[topic]
        if not schema or not is_plain(schema.connect_schema):  # Only a connector can write its envelope and its types.
            return message
        try:
            return schema.framed(message)
        except Exception as error:
            raise InvalidMessage(f"the message does not fit the schema of {topic}: {error}") from error

    def register(self, format_name: str, role: str) -> None:
        """Find or register the schema with which a worker writes `responses` or `audits` in a format."""
        with self._lock:
            if self.catalog.writer(format_name, role):
                return
            text, topic = schema_text(format_name, role), self._settings.topic(role)
            # A subject holds one format, and a topic may carry several.
            subject, latest = f"{topic}-value", self._latest_of(f"{topic}-value")
            if latest and self._format_of(latest.schema_id) != format_name:
                subject = f"{topic}-{format_name.lower()}-value"
            schema = self._library.Schema(text, format_name)
            with self._asking(f"to register `rankstream schema --role {role}` under {subject}"):
                found = self._unless_absent(self._client.lookup_schema, subject, schema)
                number = found.schema_id if found else self._client.register_schema(subject, schema)
            files = schema_class(format_name).compiled([(f"{role}.proto", text)])
            self.catalog.add([Definition(number, format_name, files, role)])

    def _load(self, number: int) -> Schema:
        with self._asking(f"for the schema {number}"):
            schema = self._unless_absent(self._client.get_schema, number)
            files = dict(self._imports(schema, set())) if schema else {}
        if schema is None:
            raise InvalidMessage(f"{self._name} has no schema with the id {number}")
        format_name = schema.schema_type or "AVRO"
        kind = schema_class(format_name)
        try:
            compiled = kind.compiled([*files.items(), (f"schema-{number}.proto", schema.schema_str)])
            self.catalog.add([Definition(number, format_name, compiled)])
        except OSError as error:
            raise Unavailable(f"cannot compile the schema {number}: {error}") from error
        except Exception as error:
            raise InvalidMessage(f"the schema {number} cannot be used: {error}") from error
        return self.fetch(number)

    def _imports(self, schema: Any, seen: set[str]) -> Iterator[SchemaFile]:
        for reference in schema.references or ():
            if reference.name not in seen and len(seen) < _MOST_IMPORTS:
                seen.add(reference.name)
                imported = self._client.get_version(reference.subject, reference.version, True).schema
                yield from self._imports(imported, seen)
                yield reference.name, imported.schema_str

    def _format_of(self, number: int) -> str:
        with self._asking(f"for the schema {number}"):
            return str(self._client.get_schema(number).schema_type or "AVRO")

    def _latest_of(self, subject: str) -> Any:
        with self._asking(f"for the subject {subject}"):
            return self._unless_absent(self._client.get_latest_version, subject)

    def _unless_absent(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """`None` where the registry says that it has no such thing. A plain 404 is that of a wrong URL."""
        try:
            return call(*arguments, **options)
        except self._library.SchemaRegistryError as error:
            if error.error_code in (_NO_SUBJECT, _NO_VERSION, _NO_SCHEMA):
                return None
            raise

    @contextmanager
    def _asking(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library passes on those of its HTTP client, its OAuth client and its parser.
            raise Unavailable(f"cannot ask {self._name} {purpose}: {str(error)[:300] or repr(error)}") from None

    @cached_property
    def _library(self) -> Any:
        require("fastavro", "schemas")
        return require("confluent_kafka.schema_registry", "schemas")

    @cached_property
    def _client(self) -> Any:
        if not re.match(r"https?://", url := self._settings.schema_registry or ""):
            raise RankstreamError("--schema-registry takes a URL that starts with http:// or https://, or none")
        given: dict[str, Any] = {
            name: float(value)
            if re.fullmatch(r"timeout|(cache|max|retries)\..*", name) and value.isdecimal()
            else value
            for name, value in self._settings.registry.items()
        }
        try:
            return self._library.SchemaRegistryClient({"timeout": _TIMEOUT_S, "max.retries": 0} | given | {"url": url})
        except (ValueError, TypeError) as error:
            raise RankstreamError(f"invalid settings for the schema registry: {error}") from None
