"""The wire formats that rankstream reads and writes."""

from collections.abc import Sequence

from rankstream.ranking.formats.codec import Codec
from rankstream.ranking.formats.json_codec import JSON
from rankstream.ranking.formats.msgpack_codec import MSGPACK

CODECS: Sequence[Codec] = (JSON, MSGPACK)
"""The formats, in the order in which they are tried. MessagePack takes any message, so it stays last."""


def codec_of(value: bytes | None) -> Codec:
    """The format that a message is in."""
    for codec in CODECS[:-1]:
        if codec.recognises(value or b""):
            return codec
    return CODECS[-1]
