"""The requests that the page can show: from a log, from the topics, or as the user has edited them."""

import heapq
import json
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rankstream.features.errors import RankstreamError, brief
from rankstream.models.errors import InvalidMessage
from rankstream.models.wire.decoder import decode_map
from rankstream.models.wire.messages import Audit, Request
from rankstream.offline.data.log import Entry, Log, example_files
from rankstream.offline.learning import joiner
from rankstream.offline.learning.replay import logged_audit
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.tools import search

_LISTED, _SAMPLED, _DRAFTS, _LOGGED = 50, 200, 20, 32
_EDITABLE = (*Request.__struct_fields__, "counters")


class NotFound(RankstreamError):
    """The error of a request or a draft that is not there."""


class RequestRecord(NamedTuple):
    """A request, with whatever is known of its answer: the fields of an example."""

    record: dict[str, Any]
    entry: Entry
    audit: Audit | None = None
    from_log: bool = False

    @staticmethod
    def of(place: str, record: bytes | dict[str, Any], audit: Audit | None = None) -> "RequestRecord":
        """The record of a request as a log or a topic has it."""
        fields = decode_map(record) if isinstance(record, bytes) else record
        return RequestRecord(fields, Entry(place, 0, fields.get("id", ""), 0, record), audit)

    @staticmethod
    def edited(text: str) -> "RequestRecord":
        """The record of a request that the user has typed."""
        try:
            record = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidMessage(f"this is not JSON: {error}") from None
        if not isinstance(record, dict):
            raise InvalidMessage("a request is a JSON object")
        return RequestRecord.of("the edited request", text.strip().encode())

    @property
    def text(self) -> str:
        """The request as JSON for editing, with a line for each action and each shared field."""

        def dump(value: Any) -> str:
            try:
                return json.dumps(value, ensure_ascii=False, default=msgspec.to_builtins)
            except (TypeError, RecursionError):  # MessagePack can hold what JSON cannot.
                return brief(value)

        def spread(value: Any) -> str:
            if not (value and isinstance(value, dict | list)):
                return dump(value)
            if isinstance(value, list):
                return "[\n  " + ",\n  ".join(map(dump, value)) + "\n ]"
            return "{\n  " + ",\n  ".join(f"{dump(key)}: {dump(item)}" for key, item in value.items()) + "\n }"

        names = sorted((name for name in _EDITABLE if self.record.get(name) is not None), key="actions".__eq__)
        return "{\n " + ",\n ".join(f'"{name}": {spread(self.record[name])}' for name in names) + "\n}"


class Listed(NamedTuple):
    """One row of the list of requests."""

    id: Any
    time_ms: int | None
    status: str | None
    parameters: str | None
    variant: str | None
    actions: int


def log_in(data: Path | None) -> Log | None:
    """The log in a data directory, if it has one. A collector's folder has none at first."""
    return Log(data) if data and (data.is_file() or example_files(data)) else None


class RequestSource:
    """The requests of a log and of the topics, and the user's drafts."""

    def __init__(self, data: Path | None, kafka: Kafka | None) -> None:
        self._data, self._kafka = data, kafka
        self._drafts: dict[str, str] = {}
        self._find_logged = lru_cache(_LOGGED)(self._search_log)

    def answered(self) -> list[Listed]:
        """The latest requests on the topics."""
        listed = []
        for arrival in search.latest(self._kafka, "responses", _LISTED) if self._kafka else ():
            with suppress(InvalidMessage):
                response = joiner.responses.decode(arrival.value)
                status = f"{response.status}: {response.error.code}" if response.error else response.status
                listed.append(
                    Listed(
                        response.id,
                        arrival.time_ms,
                        status,
                        response.parameters,
                        response.variant,
                        len(response.ranking),
                    )
                )
        return listed

    def logged(self) -> list[Listed]:
        """The latest requests in the log."""
        return [
            Listed(
                fields["id"],
                entry.clock if fields.get("timestamp") is not None else None,
                fields.get("status"),
                fields.get("parameters"),
                fields.get("variant"),
                len(fields["actions"]),
            )
            for entry in self._latest_logged(_LISTED)
            for fields in [RequestRecord.of(entry.place, entry.record).record]
        ]

    def sample(self) -> tuple[list[bytes | dict[str, Any]], bool]:
        """The latest requests on the topics, or with none in the log; and whether they are the log's."""
        if latest := search.latest(self._kafka, "requests", _SAMPLED) if self._kafka else ():
            return [arrival.value or b"" for arrival in latest], False
        return [entry.record for entry in self._latest_logged(_SAMPLED)], True

    def find(self, request_id: str, in_log: bool = False) -> RequestRecord:
        """The request with this id. It raises `NotFound`."""
        searched = []
        if self._kafka and not in_log:
            if case := self._recall(self._kafka, request_id):
                return case
            searched.append(f"among the latest responses (the search goes back for {search.SEARCH_S:g} s of reading)")
        if log_in(self._data):
            with suppress(NotFound):
                return self._find_logged(self._data, request_id)
            searched.append(f"in {self._data}")
        where = " or ".join(searched) or "here: give --live, or --data with a log"
        raise NotFound(f"there is no request {brief(request_id)} {where}")

    def keep_draft(self, text: str) -> str:
        """Keep an edited request in memory, and return its name."""
        self._drafts[name := secrets.token_hex(8)] = text
        self._drafts = dict(list(self._drafts.items())[-_DRAFTS:])
        return name

    def draft(self, name: str) -> str:
        """The text of an edited request. It raises `NotFound`."""
        if name not in self._drafts:
            raise NotFound(f"this edit is gone: the page keeps the last {_DRAFTS}, until it stops")
        return self._drafts[name]

    def _recall(self, kafka: Kafka, request_id: str) -> RequestRecord | None:
        arrivals = search.recall(kafka, request_id)
        if not arrivals:
            return None
        held = [joiner.HeldMessage(arrival.kind, arrival.time_ms or 0, arrival.value or b"") for arrival in arrivals]
        if joined := joiner.join(held, joiner.Windows(0), str, Counter()):
            return RequestRecord.of(arrivals[0].topic, joined.line, joined.audit)
        response = joiner.responses.decode(arrivals[0].value)
        cause = response.error.message if response.error else "its request is no longer on the topic"
        for request in (arrival for arrival in arrivals if arrival.kind == "requests" and response.error):
            with suppress(InvalidMessage):
                case = RequestRecord.of(request.topic, request.value or b"")
                return case._replace(record=case.record | {"status": response.status, "degraded": cause})
        raise NotFound(f"request {brief(request_id)} was answered as {response.status}: {cause}")

    def _search_log(self, data: Path, request_id: str) -> RequestRecord:
        log = Log(data)
        for entry in log.entries(failures=True):
            if str(entry.id) == request_id:
                return RequestRecord.of(entry.place, entry.record, logged_audit(log, entry))._replace(from_log=True)
        raise NotFound

    def _latest_logged(self, count: int) -> Iterator[Entry]:
        """Of the log's last files."""
        files = (example_files(self._data) if self._data.is_dir() else [self._data]) if self._data else []
        return islice((listed for file in files[::-1] for listed in _latest_in(file, file.stat().st_mtime)), count)


@lru_cache(_LISTED)
def _latest_in(file: Path, changed: float) -> list[Entry]:
    return heapq.nlargest(_SAMPLED, Log(file).entries(failures=True), key=lambda entry: entry.clock)
