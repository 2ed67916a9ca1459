"""The joining of one request's messages into an example."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from rankstream.features.graph.counters import IMPRESSION
from rankstream.features.runtime.versions import TableReading
from rankstream.ranking.counters.event_join import read_joinable
from rankstream.ranking.formats.audits import join_audit
from rankstream.ranking.formats.decoder import Decoder
from rankstream.ranking.formats.feedback import read_feedback
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.feedback import CLOCK_SKEW_MS, Feedback, Windows
from rankstream.ranking.messages.requests import Example, Id, Timestamp, to_milliseconds
from rankstream.ranking.messages.responses import Audit, Response


class HeldMessage(NamedTuple):
    """A message that waits for the others of its request."""

    kind: str
    time_ms: int
    value: bytes


class _Request(msgspec.Struct, omit_defaults=True):
    """What an example keeps of it."""

    id: Id
    actions: list[dict[str, Any]] | None = None
    shared: dict[str, Any] | None = None
    timestamp: Timestamp = None
    algorithm: str | None = None
    top_k: int | None = None
    slots: list[dict[str, Any]] | None = None


class Joined(NamedTuple):
    """An example, as a record and as a line of the log, with its audit."""

    example: dict[str, Any]
    line: bytes
    audit: Audit | None
    addressed_to: str | None
    """The algorithm, if that is known."""


responses, audits, _requests = Decoder(Response), Decoder(Audit), Decoder(_Request)
_examples: RequestDecoder[Example[Any, Any, Any]] = RequestDecoder(Example)


def join(
    messages: Sequence[HeldMessage],
    windows: Windows,
    spelt: Callable[[str], str],
    lost_rows: Callable[[Mapping[str, TableReading]], list[str]],
    counts: Counter[str],
) -> Joined | None:
    """The example of one request's messages, which are in order of time. Whatever is left out is counted, by reason.

    `spelt` gives an event's name as the log spells it, and `lost_rows` the tables whose history lacks what was read.
    """
    by_kind = {
        kind: [message for message in messages if message.kind == kind]
        for kind in ("requests", "responses", "audits", "feedback", "events")
    }
    events = [(message.time_ms, read_feedback(message.value, message.time_ms)) for message in by_kind["feedback"]]
    answers = [(message.time_ms, responses.decode(message.value)) for message in by_kind["responses"]]
    # The first response counts, unless the client says that it showed another.
    named = {event.attempt for _, event in events}
    answers.sort(key=lambda answer: (answer[1].status == "error", answer[1].attempt not in named))
    found = _request_of(answers, by_kind["requests"]) if answers else None
    if not found or answers[0][1].status == "error":
        counts["feedback for an unknown request"] += len(events)
        if answers or by_kind["requests"]:
            reason = (
                "with no response" if not answers else "that were invalid" if answers[0][1].error else "that are gone"
            )
            counts[f"requests {reason}"] += 1
        return None
    (answered_ms, response), (asked_ms, request) = answers[0], found
    if (request.timestamp or 0) > asked_ms + CLOCK_SKEW_MS:
        counts["requests dated over an hour after their arrival"] += 1
        return None
    counts["repeated responses"] += len(answers) - 1
    outcomes = _outcomes(events, response, asked_ms, answered_ms, windows, counts)
    kept = {id(outcome) for outcome in outcomes}
    counts["outcomes that came before their request"] += sum(
        at < asked_ms and id(event) in kept for at, event in events
    )
    impressions = any(outcome.event.casefold() == IMPRESSION for outcome in outcomes)
    touched, audit = {str(outcome.action) for outcome in outcomes}, _audit_of(response, by_kind["audits"])
    addressed_to = request.algorithm or response.algorithm
    optional = {
        "degraded": response.error and response.error.code,
        "degraded_message": response.error and response.error.message,
        "variant": response.variant,
        "experiment": response.experiment,
        "counters": audit and audit.counters,
        "tables": audit and audit.tables,
        "lost_rows": lost_rows(audit.tables) if audit and audit.tables else None,
        "addressed_to": response.variant and addressed_to,
        "events_logged": True,
        "actions_found": request.actions is None,
    }
    if request.actions is None:
        found_ids = audit.actions if audit else [entry.id for entry in response.ranking]
        request.actions = [{"id": action} for action in found_ids]
    served = read_joinable(by_kind["events"][0].value) if by_kind["events"] else None
    example = msgspec.to_builtins(request) | {
        "timestamp": request.timestamp or asked_ms,
        **{name: getattr(response, name) for name in ("attempt", "status", "algorithm", "version", "parameters")},
        **{name: value for name, value in optional.items() if value},
        **({"keys": served.keys} if served else {}),
        "ranking": [
            msgspec.to_builtins(entry) | ({"seen": False} if impressions and str(entry.id) not in touched else {})
            for entry in response.ranking
        ],
        "outcomes": [
            {
                "action": outcome.action,
                "event": spelt(outcome.event),
                "value": outcome.value,
                "timestamp": outcome.timestamp,
                "keys": outcome.keys,
            }
            for outcome in outcomes
        ],
    }
    try:
        line = _line(example)
        _examples.decode(line)
    except InvalidMessage:
        counts["requests past a limit of the log"] += 1
        return None
    counts["degraded examples"] += response.status == "degraded"
    counts["examples whose live rows are lost"] += bool(optional["lost_rows"])
    return Joined(example, line, audit, addressed_to)


def _line(example: dict[str, Any]) -> bytes:
    """NaN stays NaN. As null it would become a field's default, or make the example unreadable."""
    line = msgspec.json.encode(example)
    return json.dumps(msgspec.to_builtins(example), separators=(",", ":")).encode() if b"null" in line else line


def _request_of(
    answers: Sequence[tuple[int, Response]], candidates: Sequence[HeldMessage]
) -> tuple[int, _Request] | None:
    """The first of this id that the first answer can be to. A refused one may have been mended since."""
    answered_ms, response = answers[0]
    refused = sum(answer.status == "error" and at <= answered_ms for at, answer in answers[1:])
    for held in candidates[min(refused, max(0, len(candidates) - 1)) :]:
        try:
            request = _requests.decode(held.value)
            request.timestamp = to_milliseconds(request.timestamp)
            msgspec.json.encode(request)
        except (InvalidMessage, TypeError, ValueError, RecursionError):
            continue
        if request.actions is None or (not request.actions and response.ranking):  # Protobuf cannot leave a list out.
            request.actions = None
            return held.time_ms, request
        ids = {str(action.get("id")) for action in request.actions}
        if len(ids) == len(request.actions) and all(str(entry.id) in ids for entry in response.ranking):
            return held.time_ms, request
    return None


def _outcomes(
    events: Sequence[tuple[int, Feedback]],
    response: Response,
    asked_ms: int,
    answered_ms: int,
    windows: Windows,
    counts: Counter[str],
) -> list[Feedback]:
    shown, kept = {str(entry.id) for entry in response.ranking}, dict[bytes, Feedback]()
    # Of an event's deliveries, the one with the earliest time is the label.
    for arrival_ms, event in sorted(events, key=lambda pair: pair[1].timestamp or 0):
        last_ms = answered_ms + windows.of(event.event)
        if not asked_ms - windows.default_ms <= arrival_ms <= last_ms:
            counts["feedback after the window" if arrival_ms > last_ms else "feedback for an unknown request"] += 1
        elif str(event.action) not in shown:
            counts["feedback for an unknown action"] += 1
        elif kept.setdefault(event.identity, event) is not event:
            counts["repeated feedback"] += 1
        else:
            counts["outcomes"] += 1
    return list(kept.values())


def _audit_of(response: Response, held: Sequence[HeldMessage]) -> Audit | None:
    parts = {
        audit.part: audit
        for audit in (audits.decode(message.value) for message in held)
        if audit.attempt == response.attempt
    }
    if not parts or len(parts) != (next(iter(parts.values())).parts or 1):
        return None
    return join_audit(list(parts.values()))
