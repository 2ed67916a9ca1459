import json

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream import Action, FeatureGraph, InvalidMessage, Struct
from rankstream.ranking.formats.audits import encode_audit, join_audit
from rankstream.ranking.formats.decoder import Decoder, read_envelope
from rankstream.ranking.formats.registry import CODECS
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.messages.requests import Request
from rankstream.ranking.messages.responses import Audit
from tests.features.harness import new_graph

FORMATS = pytest.mark.parametrize("dump", [msgpack.packb, lambda value: json.dumps(value).encode()])
decode = RequestDecoder(Request, new_graph()).decode


@FORMATS
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id": None}, r"\$\.id"),
        ({"id": 1.5}, r"\$\.id"),
        ({"id": "x" * 1001}, "`id` must fit"),
        ({"actions": None}, r"\$\.actions"),
        ({"actions": [{"id": "a"}, {}]}, r"missing required field `id` - at `\$\.actions\[1\]`"),
        ({"actions": [{"id": "a", "relevance": "high"}]}, r"\$\.actions\[0\]\.relevance"),
        ({"actions": [{"id": "a"}, {"id": "a"}]}, r"id 'a' is used twice - at `\$\.actions\[1\]`"),
        ({"actions": [{"id": number} for number in range(10_001)]}, "the limit is 10000"),
        ({"shared": {"clicked": "a"}}, r"\$\.shared\.clicked"),
        ({"timestamp": 1_700_000_000}, "looks like seconds"),
        ({"timestamp": 1_700_000_000_000_000}, "out of range"),
        ({"timestamp": "2026-01-01T00:00:00"}, r"timezone.*\$\.timestamp"),
        ({"top_k": -1}, r"\$\.top_k"),
    ],
)
def test_an_invalid_request_names_its_field(dump, changes, message):
    with pytest.raises(InvalidMessage, match=message):
        decode(dump({"id": 1, "actions": []} | changes))


@FORMATS
@pytest.mark.parametrize("time", [1_767_225_600_000, 1_767_225_600_000.4, "2026-01-01T01:00:00+01:00"])
def test_times_become_milliseconds(dump, time):
    assert decode(dump({"id": 1, "actions": [], "timestamp": time})).timestamp == 1_767_225_600_000


class Page(Struct, frozen=True):
    size: int | None = 20
    kind: str = "home"


class Context(Struct, frozen=True):
    required: int | None
    pages: tuple[Page, ...] = ()


@FORMATS
def test_null_means_the_default_and_unknown_fields_are_ignored(dump):
    decoder = RequestDecoder(Request, FeatureGraph(shared=Context, action=Action))
    shared = {"required": None, "pages": [{"size": None, "kind": None, "new": 1}]}
    request = decoder.decode(dump({"id": 1, "actions": [], "top_k": None, "shared": shared, "new": []}))
    assert request.shared == Context(None, (Page(20, "home"),))
    assert decoder.decode(dump({"id": 1, "actions": [], "shared": {"required": 1, "pages": None}})).shared.pages == ()
    with pytest.raises(InvalidMessage, match=r"`required` - at `\$\.shared`"):
        decoder.decode(dump({"id": 1, "actions": []}))


@pytest.mark.parametrize("value", [b'{"id": 1, "x": ' + b"[" * 100_000, b"\x82\xa2id\x01\xa1x" + b"\x91" * 100_000])
def test_deep_nesting_is_refused(value):
    with pytest.raises(InvalidMessage, match="nested too deeply"):
        decode(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (b'{"id": "a", "actions": [{"id": 1, "relevance": NaN}]}', "a"),
        (msgpack.packb({"id": 2**64 - 1, "actions": 3}), 2**64 - 1),
        (b'{"id": "\\ud800"}', None),
        (b'{"id": true}', None),
        (b'{"x": "ab\\ud83d", "id": 1}', 1),
        (b' {"id": "a\\"b", "actions": []}', 'a"b'),
        (b'{"id": 12', None),
        (msgpack.packb({"id": "a", "actions": [1, 2]})[:-1], None),
        (b"[1]", None),
        (None, None),
    ],
)
def test_the_id_of_a_bad_request_is_saved_where_it_is_readable(value, expected):
    assert read_envelope(value).id == expected


@given(st.binary(max_size=60) | st.binary(max_size=60).map(lambda tail: b"\x82\xa2id\x01\xa7actions\x91" + tail))
def test_any_bytes_give_a_request_or_an_invalid_message(value):
    envelope = read_envelope(value)
    try:
        request = decode(value)
    except InvalidMessage:
        return
    assert request.id == envelope.id


@given(actions=st.integers(0, 300), limit=st.integers(300, 5_000), codec=st.sampled_from(CODECS))
def test_a_split_audit_fits_and_joins_again(actions, limit, codec):
    values = [float(number) for number in range(actions)]
    audit = Audit(1, "a", 5, "x", "1", None, list(range(actions)), {"s": 1}, {"f": values, "g": values}, values)
    encoded = encode_audit(audit, codec, limit)
    assert max(map(len, encoded)) <= limit
    assert join_audit([Decoder(Audit).decode(part) for part in encoded[::-1]]) == audit


@FORMATS
def test_python_s_nan_and_infinity_are_read_in_both_formats(dump):
    request = decode(dump({"id": "NaN", "actions": [{"id": x, "relevance": float(x)} for x in ("nan", "-inf")]}))
    assert (request.id, *(str(one.relevance) for one in request.actions)) == ("NaN", "nan", "-inf")


def test_half_an_emoji_matters_only_in_a_declared_field():
    assert decode(json.dumps({"id": 1, "actions": [], "other": "ab\ud83d"}).encode()).id == 1
    with pytest.raises(InvalidMessage):
        decode(json.dumps({"id": 1, "actions": [], "shared": {"query": "ab\ud83d"}}).encode())


@pytest.mark.parametrize("codec", CODECS)
def test_an_audit_may_be_larger_than_any_request(codec):
    features = {str(name): [1 / 3] * 10_000 for name in range(100)}
    audit = Audit(1, "a", 1, "toy", "1", None, list(range(10_000)), {}, features, [0.5] * 10_000)
    assert join_audit(list(map(Decoder(Audit).decode, encode_audit(audit, codec, 900_000)))) == audit
