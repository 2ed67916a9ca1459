"""The decoding and checking of requests and examples, with one algorithm's types."""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from rankstream.features.columns.actions import LEFT_OUT, Actions, id_texts
from rankstream.features.errors import brief
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.ranking.formats.action_scanner import ActionScanner
from rankstream.ranking.formats.codec import Document
from rankstream.ranking.formats.decoder import Decoder
from rankstream.ranking.formats.mirrors import mirror
from rankstream.ranking.formats.unknown_fields import UnknownFields
from rankstream.ranking.messages.errors import Contradiction, InvalidMessage
from rankstream.ranking.messages.limits import (
    MAX_ACTIONS,
    MAX_ID_LENGTH,
    MAX_LENGTH,
    MAX_PAIRS,
    MAX_SLOTS,
    check_lengths,
)
from rankstream.ranking.messages.requests import (
    Action,
    Example,
    Id,
    NoShared,
    OpenExample,
    OpenRequest,
    RankedRequest,
    Request,
    Slot,
    is_id,
    to_milliseconds,
)

R = TypeVar("R", bound=Request[Any, Any, Any])
_OPEN_TYPES: dict[Any, Any] = {Request: OpenRequest, Example: OpenExample}


class RequestDecoder(Decoder[R]):
    """A decoder that also holds a request to the limits. With no `graph`, `shared` is a dict and an action an id.

    With `mirrored`, it builds mirrors of the user's types, and so runs none of the user's code.
    """

    def __init__(self, record: type[R], graph: FeatureGraph | None = None, *, mirrored: bool = False) -> None:
        types: list[Any] = [dict[str, Any], Action, Slot]
        if graph:
            types = [graph.shared_type or NoShared, graph.action_type, graph.slot_type or Slot]
        types = [mirror(part, lenient=False) for part in types] if mirrored else types
        self._shared = types[0]
        if graph is None or graph.declared_candidates:
            record = _OPEN_TYPES[record]
        super().__init__(record[*types])  # type: ignore[index]
        self.unknown_fields = UnknownFields(self._type).find
        self._scanner = ActionScanner.of(types[1])

    def read_for_ranking(self, document: Document) -> tuple[RankedRequest, Document]:
        """The request with its actions as columns, and the part of the message that may have unknown fields."""
        request: Any
        is_scannable = 0 < len(document.packed) <= MAX_LENGTH
        scanned = self._scanner.scan(document.packed) if self._scanner and is_scannable else None
        if scanned is None:
            request = self.read(document)
            request.actions = Actions.of(request.actions)
            return request, document
        rest = Document(scanned.rest, document.convert, document.part_type, len(scanned.rest), scanned.rest)
        request = self._checked(Decoder.read(self, rest), scanned.actions.size)
        request.actions = scanned.actions
        return request, document if scanned.has_unknown_fields else rest

    def read(self, document: Document) -> R:
        request = super().read(document)
        self._checked(request, len(request.actions or ()))
        _check_ids([action.id for action in request.actions or ()])
        if document.size > MAX_LENGTH:
            check_lengths(msgspec.to_builtins(request, builtin_types=[bytes]))
        if request.actions is None:
            request.actions = LEFT_OUT
        return request

    def _checked(self, request: R, actions: int) -> R:
        if not is_id(request.id):
            raise InvalidMessage(f"`id` must fit 64 bits, or {MAX_ID_LENGTH} characters")
        if actions > MAX_ACTIONS:
            raise InvalidMessage(f"`actions` has {actions} entries; the limit is {MAX_ACTIONS}")
        if request.slots:
            _check_slots(request.slots, actions)
        if request.shared is None:
            try:
                request.shared = msgspec.convert({}, self._shared)
            except msgspec.ValidationError as error:
                raise InvalidMessage(f"{error} - at `$.shared`") from None
        request.timestamp = to_milliseconds(request.timestamp)
        return request


def _check_ids(ids: list[Id]) -> None:
    """Ids are compared as text, like the keys of tables."""
    if len(set(ids if len(set(map(type, ids))) == 1 else id_texts(ids))) < len(ids):
        seen = set()
        for position, text in enumerate(id_texts(ids)):
            if text in seen:
                raise Contradiction(f"id {brief(ids[position])} is used twice - at `$.actions[{position}]`")
            seen.add(text)


def _check_slots(slots: Sequence[Slot], actions: int) -> None:
    if len(slots) > MAX_SLOTS or len(slots) * actions > MAX_PAIRS:
        raise InvalidMessage(
            f"{len(slots)} `slots` for {actions} actions; the limits are {MAX_SLOTS} slots, and {MAX_PAIRS} pairs"
        )
    if len({str(position if slot.id is None else slot.id) for position, slot in enumerate(slots)}) < len(slots):
        raise Contradiction("two `slots` have the same id")
