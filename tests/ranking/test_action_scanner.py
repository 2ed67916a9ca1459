"""The scanner of actions against msgspec."""

import math
from typing import Annotated

import msgpack
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankstream import Action, FeatureGraph, InvalidMessage
from rankstream.features.columns.actions import ActionRows
from rankstream.features.columns.keys import encode_keys
from rankstream.features.columns.layouts import Objects
from rankstream.features.columns.packed_values import PackedValues
from rankstream.ranking.formats.action_scanner import ActionScanner
from rankstream.ranking.formats.decoder import load
from rankstream.ranking.formats.request_decoder import RequestDecoder
from rankstream.ranking.messages.requests import Request


class Offer(Action, frozen=True, rename={"in_stock": "inStock"}):
    price: float | None = None
    size: int | None = 5
    weight: float = 1
    brand: str = "none"
    in_stock: bool = True


DECODER = RequestDecoder(Request, FeatureGraph(action=Offer))
integers = st.integers(-3, 3) | st.integers(-(2**63), 2**64 - 1)
texts = st.text("ab1-", max_size=2) | st.sampled_from(["x" * 40, "x" * 300])
odd = st.none() | integers | st.floats() | st.booleans() | st.text("é\0", max_size=1) | st.just([1, {"a": b"b"}])
usual = {"price": st.none() | integers | st.floats(), "size": integers, "brand": texts, "inStock": st.booleans()}
actions = st.fixed_dictionaries({"id": integers | texts}, optional=usual | {"other": odd})
odd_actions = st.dictionaries(st.sampled_from(["id", *usual, "weight", 1]), odd | texts, max_size=3) | odd


def outcome(read):
    try:
        request, unknown = read()
    except InvalidMessage as error:
        return str(error)
    return repr((msgspec.structs.replace(request, actions=tuple(request.actions)), unknown))


def read_for_ranking(document):
    request, unchecked = DECODER.read_for_ranking(document)
    return request, DECODER.unknown_fields(unchecked)


def check(message):
    """Whether it was scanned, once its columns are known to be those of msgspec's records."""
    document = load(message)
    expected = outcome(lambda: (DECODER.read(document), DECODER.unknown_fields(document)))
    found = outcome(lambda: read_for_ranking(document))
    assert found == expected or not (found.startswith("(Request") or expected.startswith("(Request"))
    if not found.startswith("(Request"):
        return False
    scanned = read_for_ranking(document)[0].actions
    if not isinstance(scanned.column("id"), PackedValues):
        return False
    ours, theirs = ActionRows([scanned, scanned]), Objects([*scanned, *scanned])
    for name in ("id", "size", "brand", "in_stock"):
        assert repr(ours.field(name).objects()) == repr(theirs.field(name).objects())
    for name in ("price", "size", "weight", "in_stock"):
        assert repr(ours.field(name).floats().tolist()) == repr(theirs.field(name).floats().tolist())
    assert ours.field("id").encoded_keys() == encode_keys(theirs.field("id").texts())
    return True


@settings(max_examples=400)
@given(st.lists(actions, max_size=4), st.lists(odd_actions, max_size=1), st.booleans())
def test_a_scanned_request_is_what_msgspec_reads(good, bad, single):
    good = [action | {"price": 1.5} if single and type(action.get("price")) is float else action for action in good]
    check(
        msgpack.packb(
            {"shared": {}, "actions": good + bad, "id": 1},
            use_single_float=single and not bad and "other" not in str(good),
        )
    )


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, 200), st.binary(max_size=2), st.integers(0, 2)), min_size=1, max_size=2))
def test_a_damaged_request_is_what_msgspec_reads(changes):
    message = msgpack.packb({"id": 1, "actions": [{"id": "ab", "price": 1.5}, {"id": -200, "x": [1]}], "top_k": 1})
    for at, inserted, removed in changes:
        at %= len(message)
        message = message[:at] + inserted + message[at + removed :]
    if message and message[0] >= 0x80 and not message.startswith(b"\xef\xbb\xbf"):
        check(message)


def test_usual_actions_are_scanned_and_doubtful_ones_are_not():
    def is_scanned(*actions):
        return check(msgpack.packb({"id": 1, "actions": actions}))

    assert is_scanned({"id": "a", "price": math.nan}, {"id": -(2**63), "inStock": False, "other": {"a": [1]}})
    assert is_scanned()
    assert not is_scanned({"id": 7}, {"id": "7"})
    assert not is_scanned({"id": "é"})
    assert not is_scanned({"id": 1, "size": None})
    twice = b"\x83" + b"".join(map(msgpack.packb, ["id", 1, "actions", [{"id": 1}], "actions", []]))
    assert not check(twice)


@pytest.mark.parametrize(
    "declared",
    [
        {"fields": [("tags", tuple[str, ...], ())]},
        {"fields": [("price", Annotated[float, msgspec.Meta(ge=0)], 0.0)]},
        {"fields": [], "namespace": {"__post_init__": lambda self: None}},
        {"fields": [], "forbid_unknown_fields": True},
        {"fields": [], "array_like": True},
    ],
)
def test_a_type_with_checks_of_its_own_is_left_to_msgspec(declared):
    assert ActionScanner.of(msgspec.defstruct("Plain", [], bases=(Action,), frozen=True))
    assert not ActionScanner.of(msgspec.defstruct("Checked", bases=(Action,), frozen=True, **declared))


@pytest.mark.parametrize("ignored", [b"\xc1", b"\x91\xc1", b"\x91" * 5_000 + b"\xc0"])
def test_the_scanner_refuses_in_an_ignored_field_what_msgspec_refuses(ignored):
    message = msgpack.packb({"id": 1, "actions": [{"id": "a", "other": "HERE"}]}).replace(b"\xa4HERE", ignored)
    with pytest.raises(InvalidMessage):
        DECODER.read_for_ranking(load(message))
