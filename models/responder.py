"""Bytes in, bytes out: routes each message of a batch to its algorithm, and encodes the answers."""

import hashlib
import time
from collections.abc import Mapping, Sequence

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


class _UnknownAlgorithm(InvalidMessage):
    pass


class Responder:
    def __init__(
        self, algorithms: Sequence[Algorithm], audit_rate: float = 1.0, max_audit_bytes: int = MAX_AUDIT_BYTES
    ) -> None:
        self.algorithms = {algorithm.name: algorithm for algorithm in algorithms}
        if len(self.algorithms) < len(algorithms):
            raise RankstreamError("two of the algorithms have the same name")
        self._only = algorithms[0] if len(algorithms) == 1 else None
        self._decoders = {a.name: RequestDecoder.for_requests(a.graph) for a in algorithms}
        self._plain_decoder: RequestDecoder[AnyRequest] = RequestDecoder(Request)
        self._audit_rate = audit_rate
        self._max_audit_bytes = max_audit_bytes

    def answer(
        self, records: Sequence[Record], rankers: Mapping[str, Ranker], tally: Tally | None = None
    ) -> list[Answer]:
        """One answer a record, in order. An algorithm that has no ranker answers `degraded`."""
        tally = tally or Tally()
        answers: dict[int, Answer] = {}
        groups: dict[str, dict[int, AnyRequest]] = {}
        for position, (value, arrival_ms) in enumerate(records):
            try:
                algorithm, request = self._decode(value, arrival_ms)
            except InvalidMessage as error:
                answers[position] = self._invalid(value, error)
                continue
            ranker = rankers.get(algorithm.name)
            if cause := _reason_not_to_score(algorithm, ranker, request, arrival_ms):
                parameters = ranker.parameters.id if ranker else None
                result = responses.degraded(algorithm, parameters, request, self._audit_form(request.id, value), cause)
                answers[position] = self._encoded(result, value)
            else:
                groups.setdefault(algorithm.name, {})[position] = request
        tally.lap("decode")
        for name, group in groups.items():
            forms = [self._audit_form(request.id, records[position][0]) for position, request in group.items()]
            results = rankers[name].rank_decoded(list(group.values()), forms, tally)
            for position, result in zip(group, results, strict=True):
                answers[position] = self._encoded(result, records[position][0])
            tally.lap("encode")
        return [answers[position] for position in range(len(records))]

    def give_up(self, record: Record, cause: Problem, parameters: Mapping[str, str]) -> Answer:
        """A degraded answer that runs none of the user's code, for a request that crashes it."""
        value, arrival_ms = record
        try:
            request = self._plain_decoder.decode(value)
            algorithm = self._algorithm(request.algorithm)
        except InvalidMessage as error:
            return self._invalid(value, error)
        if request.timestamp is None:
            request.timestamp = arrival_ms
        audited = self._audit_form(request.id, value)
        return self._encoded(
            responses.degraded(algorithm, parameters.get(algorithm.name), request, audited, cause), value
        )

    def _decode(self, value: bytes | None, arrival_ms: int | None) -> tuple[Algorithm, AnyRequest]:
        algorithm = self._only or self._algorithm(self._plain_decoder.decode(value).algorithm)
        try:
            request = self._decoders[algorithm.name].decode(value)
        except InvalidMessage:
            # A request that is meant for another algorithm has other fields: say that instead.
            self._algorithm(read_envelope(value).algorithm)
            raise
        if request.timestamp is None:
            request.timestamp = arrival_ms
        return self._algorithm(request.algorithm), request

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
        return Answer(response.status, encode(response, as_json), audits, response.error)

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
    algorithm: Algorithm, ranker: Ranker | None, request: AnyRequest, arrival_ms: int | None
) -> Problem | None:
    if ranker is None:
        return Problem("no_parameters", f"no package is published for {algorithm}")
    if request.timeout_ms and arrival_ms and (waited_ms := time.time() * 1000 - arrival_ms) > request.timeout_ms:
        return Problem("timeout", f"the request waited {waited_ms:.0f} ms, past its timeout")
    return None
