"""MessagePack, the format of any message that is in no other."""

from functools import lru_cache
from typing import Any

import msgspec

from rankstream.ranking.formats.codec import Codec, Document, from_numpy
from rankstream.ranking.formats.writers import PackingWriter
from rankstream.ranking.messages.errors import InvalidMessage

_encoder = msgspec.msgpack.Encoder(enc_hook=from_numpy)
_check = msgspec.msgpack.Decoder(msgspec.Raw).decode
_decoder = lru_cache(1024)(msgspec.msgpack.Decoder)


class MsgpackCodec(Codec):
    """The `Codec` of MessagePack."""

    content_type = "application/msgpack"
    writer = PackingWriter()

    def encode(self, record: Any) -> bytes:
        return _encoder.encode(record)

    def recognises(self, value: bytes) -> bool:
        return True

    def load(self, value: bytes) -> Document:
        if value.startswith((b"[", b"\xef\xbb\xbf")):
            raise InvalidMessage("a JSON message is one object and starts with `{`: no array, no byte order mark")
        if value.startswith(b"\0"):
            raise InvalidMessage("it starts like a message with a schema, which is not known; check --schema-registry")
        return Document(value, _read, msgspec.Raw, len(value), value)


def _read(content: Any, record_type: Any) -> Any:
    # The first pass allocates nothing, so a header that promises more than the message holds gets no memory.
    return _decoder(record_type).decode(_check(content) if type(content) is bytes else content)


MSGPACK: Codec = MsgpackCodec()
