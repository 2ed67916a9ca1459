"""The requests that the page can show: from a log, from the topics, or as the user has edited them."""

import json
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from rankstream.features.errors import RankstreamError, Unavailable, brief
from rankstream.offline.data.log import Entry
from rankstream.offline.learning import joiner
from rankstream.offline.learning.replay import logged_audit
from rankstream.ranking.formats.decoder import decode_map, read_envelope
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.feedback import Windows
from rankstream.ranking.messages.requests import Request
from rankstream.ranking.messages.responses import Audit
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.tools import search
from rankstream.ui.log_source import LogSource
from rankstream.ui.recorded_rows import RecordedRows

_LISTED, _SAMPLED, _DRAFTS = 50, 200, 20
_EDITABLE = (*Request.__struct_fields__, "counters")


class NotFound(RankstreamError):
    """The error of a request or a draft that is not there."""


class RequestRecord(NamedTuple):
    """A request, with whatever is known of its answer: the fields of an example."""

    record: dict[str, Any]
    entry: Entry
    audit: Audit | None = None
    from_log: bool = False
    notes: Sequence[str] = ()
    others: Mapping[str, dict[str, str]] = {}
    """The queries that open the other requests and answers with its id, by where those are."""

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
    cause: str | None
    """The message of a response that was degraded or refused."""
    query: dict[str, str]
    """The query that opens this very request."""


class Sampled(NamedTuple):
    """A request to measure features on."""

    record: bytes | dict[str, Any]
    query: dict[str, str]


class RequestSource:
    """The requests of a log and of the topics, and the user's drafts. `connect` gives a connection to Kafka."""

    def __init__(self, log: LogSource, connect: Callable[[], Kafka] | None) -> None:
        self._log, self._connect = log, connect
        self._drafts: dict[str, str] = {}

    def answered(self) -> list[Listed]:
        """The latest responses on the topics."""
        listed = []
        for arrival in search.latest(self._connect(), "responses", _LISTED) if self._connect else ():
            with suppress(InvalidMessage):
                response = joiner.responses.decode(arrival.value)
                listed.append(
                    Listed(
                        response.id,
                        arrival.time_ms,
                        f"{response.status}: {response.error.code}" if response.error else response.status,
                        response.parameters,
                        response.variant,
                        len(response.ranking),
                        response.error.message if response.error else None,
                        {"id": str(response.id), "attempt": response.attempt},
                    )
                )
        return listed

    def logged(self) -> list[Listed]:
        """The latest requests in the log."""
        return [
            Listed(
                fields["id"],
                entry.clock if fields.get("timestamp") is not None else None,
                ": ".join(filter(None, (fields.get("status"), fields.get("degraded")))) or None,
                fields.get("parameters"),
                fields.get("variant"),
                len(fields.get("actions") or ()),
                fields.get("degraded_message"),
                _query_of(entry),
            )
            for entry in self._log.latest(_LISTED)
            for fields in [RequestRecord.of(entry.place, entry.record).record]
        ]

    def sample(self) -> tuple[list[Sampled], bool]:
        """The latest requests on the topics, or with none in the log; and whether they are the log's."""
        with suppress(Unavailable):
            latest = search.latest(self._connect(), "requests", _SAMPLED) if self._connect else ()
            if latest:
                return [Sampled(a.value or b"", {"id": str(read_envelope(a.value).id)}) for a in latest], False
        return [Sampled(entry.record, _query_of(entry)) for entry in self._log.latest(_SAMPLED)], True

    def find(self, query: Mapping[str, str]) -> RequestRecord:
        """The request that a query names. An id that was pasted with spaces is found too. It raises `NotFound`."""
        asked, searched, log = query.get("id", ""), [], self._log.open()
        spellings = list(dict.fromkeys([asked.strip(), asked][:: -1 if query.keys() & {"attempt", "log"} else 1]))
        if self._connect and "log" not in query:
            try:
                recalls = (search.recall(self._connect(), spelt, query.get("attempt")) for spelt in spellings)
                recalled = next(filter(None, recalls), None)
                if recalled:
                    return _from_topics(recalled)
                searched.append(f"among the latest responses (the search reads back for {search.SEARCH_S:g} s)")
            except Unavailable as error:
                searched.append(f"on the topics, which cannot be read ({error})")
        if log:
            found = [entry for entry in log.entries(failures=True) if str(entry.id) in spellings]
            entry = next((e for e in found if e.place == query.get("log")), next(iter(found), None))
            if entry:
                others = {other.place: _query_of(other) for other in found[:_LISTED] if other is not entry}
                case = RequestRecord.of(entry.place, entry.record, logged_audit(log, entry))
                return case._replace(from_log=True, others=others)
            searched.append(f"in {self._log.path}")
        where = " or ".join(searched) or "here: give --live, or --data with a log"
        raise NotFound(f"there is no request {brief(asked.strip())} {where}")

    def recorded_rows(self, case: RequestRecord, bound: BoundProgram) -> RecordedRows | None:
        """The live rows that a request from the topics has read, if it is one and reads any."""
        tables = bound.algorithm.live_tables
        has_sources = bool(tables) and all(table.name in bound.sources for table in tables)
        if not (self._connect and has_sources and case.record.get("attempt") and not case.from_log):
            return None
        readings = (case.audit and case.audit.tables) or {}
        return RecordedRows(self._connect(), tables, readings, bound.sources)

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


def _query_of(entry: Entry) -> dict[str, str]:
    return {"id": str(entry.id), "log": entry.place}


def _from_topics(recalled: search.Recalled) -> RequestRecord:
    arrivals, answers = recalled
    notes = [f"It was answered {len(answers)} times. The first answer is the one that counts."] * (len(answers) > 1)
    attempts = (joiner.responses.decode(answer.value).attempt for answer in answers)
    request_id = str(read_envelope(arrivals[0].value).id)
    queries = {f"answer {number}": {"id": request_id, "attempt": attempt} for number, attempt in enumerate(attempts, 1)}
    place = f"answer {answers.index(arrivals[0]) + 1}"
    del queries[place]
    held = [joiner.HeldMessage(arrival.kind, arrival.time_ms or 0, arrival.value or b"") for arrival in arrivals]
    joined = joiner.join(held, Windows(0), str, lambda readings: [], Counter())
    if joined:
        return RequestRecord.of(place, joined.line, joined.audit)._replace(notes=notes, others=queries)
    response = joiner.responses.decode(arrivals[0].value)
    cause = response.error.message if response.error else "its request is no longer on the topic"
    for request in (arrival for arrival in arrivals if arrival.kind == "requests" and response.error):
        with suppress(InvalidMessage):
            case = RequestRecord.of(request.topic, request.value or b"")
            return case._replace(record=case.record | {"status": response.status, "degraded_message": cause})
    raise NotFound(f"request {brief(response.id)} was answered as {response.status}: {cause}")
