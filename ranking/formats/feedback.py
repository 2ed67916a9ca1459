"""The reading of feedback. Counters and the collected log both read it through here, so they agree."""

import msgspec

from rankstream.features.errors import brief
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.formats.decoder import Decoder, decode_map
from rankstream.ranking.messages.errors import Contradiction, InvalidMessage
from rankstream.ranking.messages.feedback import CLOCK_SKEW_MS, Feedback
from rankstream.ranking.messages.limits import MAX_ID_LENGTH
from rankstream.ranking.messages.requests import is_id, to_milliseconds

_decoder = Decoder(Feedback)


def read_feedback(value: bytes | None, arrival_ms: int | None) -> Feedback:
    """The event in a message, with a timestamp. It raises `InvalidMessage`."""
    feedback, now_ms = _decoder.decode(value), unix_ms()
    if feedback.request is None and not _says_it_has_no_request(value):
        raise InvalidMessage("Object missing required field `request`; an event that has none needs `keys`")
    for name in ("request", "action", "id"):
        given = getattr(feedback, name)
        if given is not None and not is_id(given):
            raise InvalidMessage(f"`{name}` must fit 64 bits, or {MAX_ID_LENGTH} characters")
    for name, key in feedback.keys.items():
        if type(key) is int and not is_id(key):
            raise InvalidMessage(f"the key {brief(name)} must fit 64 bits, or be text")
    timestamp = to_milliseconds(feedback.timestamp) or arrival_ms or now_ms
    if timestamp > now_ms + CLOCK_SKEW_MS:
        raise Contradiction(f"its time, {timestamp}, is more than an hour in the future")
    return msgspec.structs.replace(feedback, event=feedback.event.strip(), timestamp=timestamp)


def _says_it_has_no_request(value: bytes | None) -> bool:
    """An event with neither field may have misspelt `request`, and would then label nothing."""
    fields = decode_map(value)
    return "keys" in fields or "request" in fields
