"""What every `Codec` must do."""

import dataclasses
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream import Action, FeatureGraph, InvalidMessage, Ranker, Struct
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.formats.decoder import Decoder, decode_map, load
from rankstream.ranking.formats.feedback import read_feedback
from rankstream.ranking.formats.registry import CODECS, codec_of
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.messages.requests import Request
from rankstream.ranking.messages.responses import Audit, Response
from rankstream.ranking.pipeline.binding import without_package
from tests.support import pipeline, toy

pytestmark = pytest.mark.parametrize("codec", CODECS, ids=lambda codec: codec.content_type)

scalars = (
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False, allow_infinity=False)
)
values = st.recursive(
    scalars | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


@given(record=st.dictionaries(st.text(), values, max_size=4))
def test_a_record_comes_back_and_no_other_format_claims_it(codec, record):
    assert codec_of(message := codec.encode(record)) is codec
    assert decode_map(message) == record


@given(
    rows=st.lists(st.tuples(st.integers(0, 2**53), st.integers(0, 70_000)), max_size=20),
    weight=st.sampled_from([1, 0.3]),
)
def test_a_writer_s_counts_come_back_as_they_were(codec, rows, weight):
    matrix = np.array(rows, np.int64).reshape(-1, 2) * weight
    written = decode_map(codec.encode({"rows": codec.writer.counts(matrix)}))["rows"]
    assert repr(written) == repr(matrix.tolist())


def test_numpy_s_values_are_python_s(codec):
    assert decode_map(codec.encode({"a": np.arange(2), "b": np.float32(0.5)})) == {"a": [0, 1], "b": 0.5}


@given(data=st.data())
def test_a_damaged_message_is_read_or_is_invalid(codec, data):
    message = bytearray(codec.encode(toy.request(1, actions=1)))
    message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    (answer,) = pipeline.answers(
        without_package(load_algorithm(toy.SOURCE)), bytes(message[: data.draw(st.integers(0, 300))])
    )
    assert answer.problem.code in ("invalid_request", "no_parameters")


class Page(Struct, frozen=True):
    size: int | None = 20
    kind: str = "home"
    children: "tuple[Page, ...]" = ()


@dataclasses.dataclass(frozen=True)
class Device:
    width: int = 1
    tags: frozenset[str] = dataclasses.field(default_factory=frozenset)


class Visit(Struct, frozen=True, rename="camel"):
    required: int | None
    pages: tuple[Page, ...] = ()
    user_device: Device = Device()


class Plain(Action, frozen=True):
    rank: int = 7


def test_null_is_a_field_s_default_at_any_depth_and_a_whole_float_is_an_integer(codec):
    decode = RequestDecoder(Request, FeatureGraph(shared=Visit, action=Plain)).decode
    pages = [{"size": None, "kind": None, "children": [{"size": 3.0, "children": [{"size": None}]}]}]
    shared = {"required": None, "pages": pages, "userDevice": {"width": None, "tags": None}}
    request = decode(codec.encode({"id": 1.0, "top_k": None, "actions": [{"id": "a", "rank": None}], "shared": shared}))
    assert request.shared == Visit(None, (Page(20, "home", (Page(3, children=(Page(),)),)),), Device())
    assert (request.id, type(request.id), request.actions) == (1, int, (Plain("a", 7),))


def test_null_is_the_default_where_no_field_is_optional_and_in_feedback(codec):
    request = RequestDecoder(Request, FeatureGraph(action=Plain)).decode(
        codec.encode({"id": 1, "actions": [{"id": "a", "rank": None}]})
    )
    event = read_feedback(codec.encode({"request": 1, "action": "a", "event": "click", "value": None, "keys": None}), 1)
    assert (request.actions[0].rank, event.value, event.keys) == (7, 1, {})


@pytest.mark.parametrize("rank", ["3", 3.5, 2.0**60, True, [3]])
def test_a_null_elsewhere_lets_no_wrong_value_through(codec, rank):
    decode = RequestDecoder(Request, FeatureGraph(action=Plain)).decode
    with pytest.raises(InvalidMessage, match=r"\$\.actions\[1\]\.rank"):
        decode(codec.encode({"id": 1, "actions": [{"id": "a", "rank": None}, {"id": "b", "rank": rank}]}))


def test_mending_a_request_runs_no_python_for_each_action(codec):
    decode = RequestDecoder(Request, FeatureGraph(shared=Page, action=Plain)).decode

    def calls(size):
        message, events = codec.encode({"id": 1, "actions": [{"id": n, "rank": None} for n in range(size)]}), []
        decode(message)
        sys.setprofile(lambda *event: events.append(event))
        decode(message)
        sys.setprofile(None)
        return len(events)

    assert calls(1000) < calls(1) + 100  # The garbage collector's callbacks count too.


def test_unknown_fields_are_named_at_any_depth(codec):
    decoder = RequestDecoder(Request, FeatureGraph(shared=Visit, action=Plain))
    shared = {"required": 1, "pages": [{}, {"sise": 1}], "userDevice": {"hight": 1}, "user_device": {"x": 1}}
    request = {"id": 1, "topk": 3, "shared": shared, "actions": [{"id": 1}, {"id": 2, "rnak": 1}], "slots": None}
    assert decoder.unknown_fields(load(codec.encode(request))) == [
        "actions.rnak",
        "shared.pages.sise",
        "shared.userDevice.hight",
        "shared.user_device",
        "topk",
    ]
    assert len(decoder.unknown_fields(load(codec.encode(request | {str(n): 1 for n in range(999)})))) == 16


def test_a_request_is_answered_and_audited_in_its_format(codec, toy_package):
    ranker, request = Ranker(toy.SOURCE, toy_package), toy.request(1) | {"timestamp": toy.START_MS}
    answer, refusal = pipeline.answers(ranker.bound, codec.encode(request), codec.encode({"id": 2, "actions": 0}))
    assert {codec_of(message) for message in (answer.response, *answer.audits, refusal.response)} == {codec}
    assert Decoder(Response).decode(answer.response).ranking == ranker.rank(request).ranking
    assert Decoder(Audit).decode(*answer.audits).features == ranker.audit(request).features
    assert (Decoder(Response).decode(refusal.response).id, refusal.problem.code) == (2, "invalid_request")
