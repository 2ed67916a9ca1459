"""Bytes in, bytes out: routes each message of a batch to its algorithm, and encodes the answers."""

import hashlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence

from rankstream.features.errors import RankstreamError, brief
from rankstream.models import responses
from rankstream.models.algorithm import Algorithm
from rankstream.models.audits import encode_audit
from rankstream.models.codec import RequestDecoder, encode, is_json, read_envelope
from rankstream.models.errors import InvalidMessage
from rankstream.models.messages import Answer, Id, Problem, Record, Request
from rankstream.models.ranker import Ranker
from rankstream.models.responses import AnyRequest, AuditForm, Result
from rankstream.models.tally import Tally

MAX_AUDIT_BYTES = 900_000
"""Under Kafka's default limit of 1 MB a message."""
_ACTIONS_AT_ONCE = 10_000
"""A batch with more is ranked in parts, which bounds its memory."""


class _UnknownAlgorithm(InvalidMessage):
    pass


class Responder:
    def __init__(
        self,
        algorithms: Sequence[Algorithm],
        audit_rate: float = 1.0,
        max_audit_bytes: int = MAX_AUDIT_BYTES,
        timeout_ms: float | None = None,
    ) -> None:
        self.algorithms = {algorithm.name: algorithm for algorithm in algorithms}
        if len(self.algorithms) < len(algorithms):
            raise RankstreamError("two of the algorithms have the same name")
        self._only = algorithms[0] if len(algorithms) == 1 else None
        self._decoders = {a.name: RequestDecoder.for_requests(a.graph) for a in algorithms}
        self._plain_decoder: RequestDecoder[AnyRequest] = RequestDecoder(Request)
        self._fallback_decoders = {a.name: RequestDecoder(Request, action=a.fallback.action_type) for a in algorithms}
        self._timeout_ms = timeout_ms or math.inf
        self._audit_rate = audit_rate
        self._max_audit_bytes = max_audit_bytes

    def answer(
        self, records: Sequence[Record], rankers: Mapping[str, Ranker], tally: Tally | None = None
    ) -> list[Answer]:
        """One answer a record, in order. An algorithm that has no ranker answers `degraded`."""
        tally = tally or Tally()
        answers: dict[int, Answer] = {}
        groups: dict[str, dict[int, AnyRequest]] = {}
        deadlines: dict[int, float] = {}
        for position, (value, arrival_ms) in enumerate(records):
            try:
                algorithm, request = self._decode(value, arrival_ms)
            except InvalidMessage as error:
                answers[position] = self._invalid(value, error)
                continue
            ranker = rankers.get(algorithm.name)
            timeout_ms = min(request.timeout_ms or math.inf, self._timeout_ms)
            deadlines[position] = (arrival_ms + timeout_ms) / 1000 if arrival_ms else math.inf
            if cause := _reason_not_to_score(algorithm, ranker, timeout_ms, deadlines[position]):
                parameters = ranker.parameters.id if ranker else None
                result = responses.degraded(algorithm, parameters, request, self._audit_form(request.id, value), cause)
                answers[position] = self._encoded(result, value)
            else:
                groups.setdefault(algorithm.name, {})[position] = request
        tally.lap("decode")
        for name, group in _parts(groups):
            forms = [self._audit_form(request.id, records[position][0]) for position, request in group.items()]
            # The latest, so that one request's hurry never degrades another.
            deadline = max(map(deadlines.__getitem__, group))
            results = rankers[name].rank_decoded(list(group.values()), forms, tally, deadline)
            for position, result in zip(group, results, strict=True):
                answers[position] = self._encoded(result, records[position][0])
            tally.lap("encode")
        return [answers[position] for position in range(len(records))]

    def give_up(self, record: Record, cause: Problem, parameters: Mapping[str, str]) -> Answer:
        """A degraded answer that runs none of the user's code, for a request that crashes it."""
        value, arrival_ms = record
        try:
            algorithm = self._algorithm(read_envelope(value).algorithm)
            request = self._fallback_decoders[algorithm.name].decode(value)
        except InvalidMessage as error:
            return self._invalid(value, error)
        if request.timestamp is None:
            request.timestamp = arrival_ms
        audited = self._audit_form(request.id, value)
        return self._encoded(
            responses.degraded(algorithm, parameters.get(algorithm.name), request, audited, cause), value
        )

    def _decode(self, value: bytes | None, arrival_ms: int | None) -> tuple[Algorithm, AnyRequest]:
        algorithm = self._only or self._algorithm(self._named_algorithm(value))
        try:
            request = self._decoders[algorithm.name].decode(value)
        except InvalidMessage:
            # A request that is meant for another algorithm has other fields: say that instead.
            self._algorithm(read_envelope(value).algorithm)
            raise
        if request.timestamp is None:
            request.timestamp = arrival_ms
        return self._algorithm(request.algorithm), request

    def _named_algorithm(self, value: bytes | None) -> object:
        """A message that names none may be broken in a way that is more useful to hear of."""
        return read_envelope(value).algorithm or self._plain_decoder.decode(value).algorithm

    def _algorithm(self, name: object) -> Algorithm:
        algorithm = self.algorithms.get(name) if isinstance(name, str) else self._only
        if algorithm is None:
            given = "is missing" if name is None else f"is {brief(name)}"
            raise _UnknownAlgorithm(f"`algorithm` {given}; this worker serves {', '.join(self.algorithms)}")
        return algorithm

    def _invalid(self, value: bytes | None, error: InvalidMessage) -> Answer:
        unknown = isinstance(error, _UnknownAlgorithm)
        cause = responses.problem("unknown_algorithm" if unknown else "invalid_request", error)
        request_id = read_envelope(value).id
        if request_id is None:
            return Answer("error", None, (), cause)
        return self._encoded((responses.invalid(request_id, None if unknown else self._only, cause), None), value)

    def _encoded(self, result: Result, request: bytes | None) -> Answer:
        (response, audit), as_json = result, is_json(request)
        audits = encode_audit(audit, as_json, self._max_audit_bytes) if audit else ()
        return Answer(response.status, encode(response, as_json), audits, response.error, response.algorithm)

    def _audit_form(self, request_id: Id, value: bytes | None) -> AuditForm:
        if not self._audited(request_id):
            return None
        return "plain" if is_json(value) else "packed"

    def _audited(self, request_id: Id) -> bool:
        if self._audit_rate in (0, 1):
            return self._audit_rate == 1
        digest = hashlib.blake2b(str(request_id).encode(), digest_size=8, salt=b"audit").digest()
        return int.from_bytes(digest) < self._audit_rate * 2**64


def _reason_not_to_score(
    algorithm: Algorithm, ranker: Ranker | None, timeout_ms: float, deadline: float
) -> Problem | None:
    if ranker is None:
        return Problem("no_parameters", f"no package is published for {algorithm}")
    if (late_s := time.time() - deadline) > 0:
        return Problem(
            "timeout", f"the request waited {timeout_ms + late_s * 1000:.0f} ms; its timeout is {timeout_ms:g}"
        )
    return None


def _parts(groups: Mapping[str, Mapping[int, AnyRequest]]) -> Iterator[tuple[str, dict[int, AnyRequest]]]:
    for name, group in groups.items():
        part: dict[int, AnyRequest] = {}
        actions = 0
        for position, request in group.items():
            actions += len(request.actions)
            if part and actions > _ACTIONS_AT_ONCE:
                yield name, part
                part, actions = {}, len(request.actions)
            part[position] = request
        yield name, part
