"""JSON, with the NaN, Infinity and lone surrogates that common encoders write."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgpack
import msgspec

from rankstream.ranking.formats.codec import Codec, Document, from_numpy
from rankstream.ranking.formats.msgpack_codec import MSGPACK
from rankstream.ranking.formats.writers import JsonWriter
from rankstream.ranking.messages.limits import MAX_MESSAGE_BYTES

_encoder = msgspec.json.Encoder(enc_hook=from_numpy)
_decoder = lru_cache(1024)(msgspec.json.Decoder)
_N, _I, _BACKSLASH = b"NI\\"


class JsonCodec(Codec):
    """The `Codec` of JSON."""

    content_type = "application/json"
    writer = JsonWriter()

    def encode(self, record: Any) -> bytes:
        return _encoder.encode(record)

    def recognises(self, value: bytes) -> bool:
        return value.startswith((b"{", b" ", b"\t", b"\r", b"\n"))

    def load(self, value: bytes) -> Document:
        if _may_be_lax(value) and len(value) <= MAX_MESSAGE_BYTES and not _is_strict(value):
            # Python's own parser reads what strict JSON lacks, and MessagePack can carry it.
            with suppress(ValueError, OverflowError):
                return MSGPACK.load(msgpack.packb(json.loads(value), unicode_errors="surrogatepass"))
        return Document(value, _read, msgspec.Raw)


def _may_be_lax(value: bytes) -> bool:
    """The search for one byte is many times quicker than that for a word, so it comes first."""
    has_nan = _N in value and b"NaN" in value
    has_infinity = _I in value and b"Infinity" in value
    return has_nan or has_infinity or (_BACKSLASH in value and b"\\u" in value)


def _is_strict(value: bytes) -> bool:
    try:
        _read(value, msgspec.Raw)
    except msgspec.DecodeError:
        return False
    return True


def _read(content: Any, record_type: Any) -> Any:
    return _decoder(record_type).decode(content)


JSON: Codec = JsonCodec()
