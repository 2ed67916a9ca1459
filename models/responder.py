"""Bytes in, bytes out: routes each message of a batch to its algorithm and variant, and encodes the answers."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from rankstream.features.errors import RankstreamError, brief
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.errors import Contradiction, InvalidMessage
from rankstream.models.experiments import Assigner, assigner_of
from rankstream.models.pipeline.stats import BatchStats
from rankstream.models.ranker import Ranker
from rankstream.models.slate.exploration import Exploration
from rankstream.models.slate.policy import place
from rankstream.models.unscored import Unscored, fallback_builder
from rankstream.models.wire import responses
from rankstream.models.wire.audits import encode_audit
from rankstream.models.wire.codec import RequestDecoder, encode, is_json, read_envelope
from rankstream.models.wire.messages import Answer, AnyRequest, Experiment, Id, Problem, Record, Request, Split
from rankstream.models.wire.responses import AuditForm, Result

K = TypeVar("K")

MAX_AUDIT_BYTES = 900_000
"""Under Kafka's default limit of 1 MB a message."""
_ACTIONS_AT_ONCE = 10_000
"""A batch with more is ranked in parts, which bounds its memory."""


class _UnknownAlgorithm(InvalidMessage):
    pass


class Trial(NamedTuple):
    """An algorithm's experiment, with each variant's ranker by its name."""

    assigner: Assigner
    rankers: Mapping[str, Ranker]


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
        self._unscored = {a.name: Unscored(a, a.hyperparameters()) for a in algorithms}
        self._timeout_ms = timeout_ms or math.inf
        self._audit_rate = audit_rate
        self._max_audit_bytes = max_audit_bytes

    def answer(
        self,
        records: Sequence[Record],
        rankers: Mapping[str, Ranker],
        stats: BatchStats | None = None,
        trials: Mapping[str, Trial] | None = None,
    ) -> list[Answer]:
        """One answer a record, in order. An algorithm that has no ranker answers `degraded`."""
        stats = stats or BatchStats()
        answers: dict[int, Answer] = {}
        groups: dict[Ranker, dict[int, AnyRequest]] = defaultdict(dict)
        deadlines: dict[int, float] = {}
        marks: dict[int, tuple[str, Split]] = {}
        for position, record in enumerate(records):
            value, arrival_ms = record
            try:
                algorithm, request = self._decode(record)
                ranker = rankers.get(algorithm.name)
            except InvalidMessage as error:
                answers[position] = self._invalid(value, error)
                continue
            timeout_ms = min(request.timeout_ms or math.inf, self._timeout_ms)
            deadlines[position] = (arrival_ms + timeout_ms) / 1000 if arrival_ms else math.inf
            cause = _lateness(timeout_ms, deadlines[position])
            if trials and (trial := trials.get(algorithm.name)) and (mark := trial.assigner.mark(value)):
                marks[position], chosen = mark, trial.rankers.get(mark[0], ranker)
                try:
                    if chosen and chosen.algorithm is not algorithm:
                        request = self._decode_as(chosen.algorithm, record)
                    ranker = chosen
                except InvalidMessage as error:
                    cause = responses.problem("variant_failed", error)
            if ranker and not cause:
                groups[ranker][position] = request
            else:
                result = self._not_scored(algorithm, ranker, request, self._audit_form(request.id, value), cause)
                answers[position] = self._encoded(result, value, marks.get(position))
        stats.lap("decode")
        for ranker, group in _parts(groups):
            forms = [self._audit_form(request.id, records[position][0]) for position, request in group.items()]
            # The latest, so that one request's hurry never degrades another.
            deadline = max(map(deadlines.__getitem__, group))
            results = ranker.rank_decoded(list(group.values()), forms, stats, deadline)
            for position, result in zip(group, results, strict=True):
                answers[position] = self._encoded(result, records[position][0], marks.get(position))
            stats.lap("encode")
        return [answers[position] for position in range(len(records))]

    def shadow(self, records: Sequence[Record], trials: Mapping[str, Trial]) -> list[Answer]:
        """Only audits, from each shadow variant that a request is in. The audit rate does not apply."""
        groups: dict[tuple[str, Ranker], dict[int, AnyRequest]] = defaultdict(dict)
        for position, record in enumerate(records):
            with suppress(InvalidMessage):
                if trial := trials.get(self._algorithm(read_envelope(record[0]).algorithm).name):
                    for name in (one.name for one in trial.assigner.variants_of(record[0]) or () if one.shadow):
                        ranker = trial.rankers[name]
                        groups[name, ranker][position] = self._decode_as(ranker.algorithm, record)
        audits: list[list[bytes]] = [[] for _ in records]
        for (name, ranker), group in _parts(groups):
            forms: list[AuditForm] = ["plain" if is_json(records[position][0]) else "packed" for position in group]
            for position, form, (_, audit) in zip(
                group, forms, ranker.rank_decoded(list(group.values()), forms), strict=True
            ):
                assert audit
                marked = replace(audit, variant=name, shadow=True)
                audits[position] += encode_audit(marked, form == "plain", self._max_audit_bytes)
        return [Answer("shadow", None, own, None) for own in audits]

    def give_up(
        self,
        record: Record,
        cause: Problem,
        parameters: Mapping[str, str],
        experiments: Mapping[str, Experiment] | None = None,
    ) -> Answer:
        """A degraded answer that runs none of the user's code, for a request that crashes it."""
        value, arrival_ms = record
        try:
            algorithm = self._algorithm(read_envelope(value).algorithm)
            request = self._fallback_decoders[algorithm.name].decode(value)
        except InvalidMessage as error:
            return self._invalid(value, error)
        if request.timestamp is None:
            request.timestamp = arrival_ms
        slate = place(fallback_builder(algorithm, request), Exploration(), request.id)
        audited = self._audit_form(request.id, value)
        result, mark = (
            responses.degraded(algorithm, parameters.get(algorithm.name), request, audited, cause, slate),
            None,
        )
        if experiment := (experiments or {}).get(algorithm.name):
            mark = assigner_of(experiment).mark(value)
        return self._encoded(result, value, mark)

    def _not_scored(
        self, algorithm: Algorithm, ranker: Ranker | None, request: AnyRequest, form: AuditForm, cause: Problem | None
    ) -> Result:
        if ranker and cause:
            return ranker.degraded(request, form, cause)
        # It explores, so that the log can train a first model.
        slate = self._unscored[algorithm.name].place(request, explore=True)
        cause = Problem("no_parameters", f"no package is published for {algorithm}")
        return responses.degraded(algorithm, None, request, form, cause, slate)

    def _decode(self, record: Record) -> tuple[Algorithm, AnyRequest]:
        algorithm = self._only or self._algorithm(self._named_algorithm(record[0]))
        try:
            request = self._decode_as(algorithm, record)
        except InvalidMessage:
            # A request that is meant for another algorithm has other fields: say that instead.
            self._algorithm(read_envelope(record[0]).algorithm)
            raise
        return self._algorithm(request.algorithm), request

    def _decode_as(self, algorithm: Algorithm, record: Record) -> AnyRequest:
        request = self._decoders[algorithm.name].decode(record[0])
        if request.timestamp is None:
            request.timestamp = record[1]
        return request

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
        answer = self._encoded((responses.invalid(request_id, None if unknown else self._only, cause), None), value)
        return answer._replace(contradicts=isinstance(error, Contradiction))

    def _encoded(self, result: Result, request: bytes | None, mark: tuple[str, Split] | None = None) -> Answer:
        (response, audit), as_json = result, is_json(request)
        if mark:
            response = replace(response, variant=mark[0], experiment=mark[1])
            audit = audit and replace(audit, variant=mark[0])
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


def _lateness(timeout_ms: float, deadline: float) -> Problem | None:
    if (late_s := time.time() - deadline) > 0:
        return Problem(
            "timeout", f"the request waited {timeout_ms + late_s * 1000:.0f} ms; its timeout is {timeout_ms:g}"
        )
    return None


def _parts(groups: Mapping[K, Mapping[int, AnyRequest]]) -> Iterator[tuple[K, dict[int, AnyRequest]]]:
    for name, group in groups.items():
        part: dict[int, AnyRequest] = {}
        actions = 0
        for position, request in group.items():
            actions += (own := len(request.actions) * (len(request.slots or ()) or 1))
            if part and actions > _ACTIONS_AT_ONCE:
                yield name, part
                part, actions = {}, own
            part[position] = request
        yield name, part
