"""What every `Schema` must do."""

import enum
from functools import cache
from typing import Literal

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream import Action, Algorithm, FeatureGraph, Ranker, Struct
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.formats.audits import join_audit
from rankstream.ranking.formats.decoder import Decoder
from rankstream.ranking.formats.feedback import read_feedback
from rankstream.ranking.formats.rows import RowDecoder, read_row
from rankstream.ranking.formats.schemas.catalog import FORMATS, Catalog
from rankstream.ranking.formats.schemas.message_types import schema_text
from rankstream.ranking.messages.responses import Audit, Response
from rankstream.ranking.pipeline.binding import without_package
from rankstream.stream.kafka.routing import Output, OutputRouter
from rankstream.stream.settings import Settings
from tests.support import pipeline, stock, toy
from tests.support.schemas import catalog_for, definition

pytestmark = pytest.mark.parametrize("kind", FORMATS)

TOY = load_algorithm(toy.SOURCE)
catalog_of = cache(catalog_for)


def answered(kind, bound, request, **options):
    catalog = catalog_of(kind, bound.algorithm)
    message = request if isinstance(request, bytes) else catalog.get(1).write(request)
    (answer,) = pipeline.answers(bound, message, schemas=catalog, **options)
    response = answer.response and Decoder(Response).decode(catalog.plain(answer.response, "responses"))
    return answer, response, [Decoder(Audit).decode(catalog.plain(audit, "audits")) for audit in answer.audits]


def test_the_ranking_and_the_audit_are_those_of_a_plain_request(kind, toy_package):
    ranker, request = Ranker(TOY, toy_package), toy.request("r", actions=40)
    answer, response, parts = answered(kind, ranker.bound, request, max_audit_bytes=4_000)
    assert answer.response[:5] == (2).to_bytes(5)
    assert not answer.unknown_fields
    assert response.ranking == ranker.rank(request).ranking
    assert len(parts) > 1
    assert all(part[:5] == (3).to_bytes(5) and len(part) <= 4_000 for part in answer.audits)
    expected, audit = ranker.audit(request), join_audit(parts)
    assert (audit.shared, audit.features, audit.scores) == (expected.shared, expected.features, expected.scores)


def test_an_invalid_request_is_answered_in_its_format(kind):
    _, response, _ = answered(kind, without_package(TOY), {"id": "r", "actions": [{"id": "a"}, {"id": "a"}]})
    assert (response.id, response.error.code) == ("r", "invalid_request")


def test_a_response_is_cut_in_its_format(kind, toy_package):
    answer, whole, _ = answered(kind, Ranker(TOY, toy_package).bound, toy.request("r", actions=60))
    router = OutputRouter(Settings.resolve(), 10**6, catalog := catalog_of(kind, TOY))
    cut = router.cut_to_fit(Output("response", "t", None, answer.response, []), 700).value
    response = Decoder(Response).decode(catalog.plain(cut, "responses"))
    assert (cut[:5], response.ranking, response.cut > 0) == (answer.response[:5], whole.ranking[: -response.cut], True)


@given(data=st.data())
def test_a_damaged_message_is_read_or_is_invalid(kind, data):
    message = bytearray(catalog_of(kind, TOY).get(1).write(toy.request("r", actions=2)))
    message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    answer, *_ = answered(kind, BARE, bytes(message[: data.draw(st.integers(0, 400))]))
    assert answer.problem.code in ("invalid_request", "no_parameters", "unknown_algorithm")


BARE = without_package(TOY)


class Size(enum.Enum):
    SMALL = "s"


class Device(Struct, frozen=True):
    width: int = 1
    kind: Literal["phone", "desk"] = "phone"


class Visit(Struct, frozen=True, rename="camel"):
    required: int | None
    is_member: bool = True
    size: Size | None = None
    devices: tuple[Device, ...] = ()
    main_device: Device = Device()
    baskets: tuple[tuple[str, ...], ...] = ()
    gaps: tuple[float | None, ...] = ()
    tags: frozenset[str] = frozenset()
    pair: tuple[str, int] | None = None


graph = FeatureGraph(shared=Visit, action=Action)
graph.numerical("required", graph.shared.required)
RICH = Algorithm("rich", version="1", features=graph)
numbers, words = st.integers(-(2**63), 2**63 - 1), st.text(max_size=3)
devices = st.builds(Device, numbers, st.sampled_from(["phone", "desk"]))
visits = st.builds(
    Visit,
    st.none() | numbers,
    st.booleans(),
    st.none() | st.just(Size.SMALL),
    st.lists(devices, max_size=2).map(tuple),
    devices,
    st.lists(st.lists(words, max_size=2).map(tuple), max_size=2).map(tuple),
    st.lists(st.none() | st.floats(-1e9, 1e9), max_size=3).map(tuple),
    st.frozensets(words, max_size=2),
    st.none() | st.tuples(words, st.integers(0, 99)),
)


@given(visit=visits)
def test_a_value_of_the_algorithm_s_types_comes_back(kind, visit):
    catalog = catalog_of(kind, RICH, ())
    message = catalog.get(1).framed(msgspec.json.encode({"id": "r", "actions": [], "shared": visit}))
    request = without_package(RICH).program.decoder.decode(catalog.plain(message, "requests"))
    assert (request.shared, request.top_k, request.slots) == (visit, None, None)


offers = st.fixed_dictionaries({"id": words | numbers, "relevance": st.sampled_from([None, 0.0, 0.5])})


@given(actions=st.lists(offers, max_size=4, unique_by=lambda action: str(action["id"])))
def test_a_blank_field_of_an_action_is_told_from_a_missing_one(kind, actions):
    catalog = catalog_of(kind, TOY)
    message = catalog.get(1).write({"id": "r", "actions": actions})
    read = BARE.program.decoder.decode(catalog.plain(message, "requests")).actions
    expected = BARE.program.decoder.convert({"id": "r", "actions": actions}).actions
    assert [(str(one.id), one.relevance) for one in read] == [(str(one.id), one.relevance) for one in expected]


def test_a_field_that_is_left_out_has_its_default(kind):
    catalog = catalog_of(kind, RICH, ())
    message = catalog.get(1).write({"id": "r", "actions": [], "shared": {"required": 0}, "slots": [{"id": "top"}]})
    request = without_package(RICH).program.decoder.decode(catalog.plain(message, "requests"))
    assert (request.shared, request.slots[0].allowed) == (Visit(0), None)


def test_feedback_and_rows(kind):
    catalog = Catalog()
    roles = ("feedback", "tables.stock")
    catalog.add(definition(at, kind, schema_text(kind, role, stock.ALGORITHM)) for at, role in enumerate(roles, 1))
    click = {"request": "r", "action": "a", "event": "click"}
    for event in (click, click | {"value": 0.0, "keys": {"user": "ann", "shop": 7, "new": True}}):
        plain = catalog.plain(catalog.get(1).write(event), "feedback")
        assert read_feedback(plain, 1) == read_feedback(msgspec.json.encode(event), 1)
    row = catalog.plain(catalog.get(2).write({"units": 0, "price": 2.5}), "tables.stock")
    assert RowDecoder(stock.ALGORITHM.live_tables[0]).cells(read_row(row)).values == [None, 2.5, 0]
