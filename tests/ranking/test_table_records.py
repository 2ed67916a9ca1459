"""The keys and the values of a live table's records, in every spelling."""

import json

import msgpack
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rankstream import Action, FeatureGraph, InvalidMessage
from rankstream.ranking.formats.connect_types import UNAVAILABLE
from rankstream.ranking.formats.feedback import read_feedback
from rankstream.ranking.formats.row_keys import read_key, spelt_like, write_key
from rankstream.ranking.formats.rows import Cells, RowDecoder, read_row
from rankstream.ranking.formats.schemas.catalog import Catalog
from rankstream.stream.live.table_view import Change, with_change
from tests.support.schemas import definition

COLUMNS = {"price": float, "until": int, "size_x": float, "line1": str, "tags": tuple[str, ...]}
DECODER = RowDecoder(FeatureGraph(action=Action).table("t", COLUMNS, live=True))
INTEGER = {"type": "struct", "fields": [{"type": "int32", "field": "id"}]}
EMBEDDED = json.dumps({"schema": INTEGER, "payload": {"id": 1}}, separators=(",", ":"))
KEYS = ['{"id":1}', '"1"', "Struct{id=1}", "1", EMBEDDED, '{"id": "1"}']
PAIRS = ['["u","2"]', '["u", 2]', '{"user":"u","brand":2}', '{"brand":2,"user":"u"}', "Struct{user=u,brand=2}"]


def cells(**row):
    return dict(zip(DECODER.names, DECODER.cells(read_row(json.dumps(row).encode())).values, strict=True))


@pytest.mark.parametrize("spelling", KEYS)
def test_a_key_of_one_part(spelling):
    assert read_key(spelling.encode()) == "1"
    assert spelt_like(spelling.encode(), "1") == spelling.encode()
    assert spelt_like(spelling.encode(), "70") == spelling.replace("1", "70").encode()


@pytest.mark.parametrize("spelling", PAIRS)
def test_a_key_of_several_parts(spelling):
    assert read_key(spelling.encode(), ("user", "brand")) == ("u", "2")
    assert spelt_like(spelling.encode(), ("u", "2"), ("user", "brand")) == spelling.encode()


@given(st.text() | st.sampled_from([*KEYS, *PAIRS, "\0\0\0\0\1x", "a,b=c"]), st.sampled_from(KEYS))
def test_any_text_is_a_key_that_comes_back_as_it_was(key, example):
    assert read_key(write_key(key)) == read_key(spelt_like(example.encode(), key)) == key


@pytest.mark.parametrize(
    ("spelling", "message"),
    [(b"\0\0\0\7", "is binary"), (b'{"a":1,"b":2}', "not one id"), (b'{"id":null}', "a string or an integer")],
)
def test_a_key_that_cannot_be_read_is_refused(spelling, message):
    with pytest.raises(InvalidMessage, match=message):
        read_key(spelling)


@pytest.mark.parametrize(
    "value",
    [
        {"price": 1, "__deleted": "true"},
        {"price": 1, "__op": "d"},
        {"op": "d", "source": {}, "before": {"price": 1}, "after": None},
        {"schema": INTEGER, "payload": None},
    ],
)
def test_deletes(value):
    assert read_row(json.dumps(value).encode()) is None


def test_numbers_and_dates_may_be_text():
    assert cells(price="9.50", until="2026-12-01")["price"] == 9.5
    assert cells(until="2026-12-01T11:00:00+01:00")["until"] == 1_796_119_200_000


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"price": "A7Y="}, "decimal.handling.mode=string"),
        ({"price": {"scale": 2, "value": "A7Y="}}, "decimal.handling.mode=string"),
        ({"price": "free"}, r"expected a number, got 'free' - at `\$.price`"),
        ({"Price": 1, "until": 1}, "has 'Price' and not the column 'price'"),
        ({"price": 1, "untill": 1}, "has 'untill' and not the column 'until'"),
        ({"price": 1, "sizeX": 1}, "has 'sizeX' and not the column 'size_x'"),
        ({"op": "t", "source": {}, "after": None}, "the operation 't'"),
        (
            {"schema": {"fields": [{"field": "until", "name": "io.debezium.time.Date"}]}, "payload": {"until": "x"}},
            "own",
        ),
    ],
)
def test_a_row_that_would_lose_a_value_is_refused(row, message):
    with pytest.raises(InvalidMessage, match=message):
        cells(**row)


def test_a_field_that_is_plainly_another_thing_is_ignored():
    assert cells(price=1, size_y=2, line2="a", Price=3, id=7)["price"] == 1


def test_an_unchanged_value_is_told_apart_in_a_text_and_in_a_list():
    found = DECODER.cells({"line1": UNAVAILABLE, "tags": [UNAVAILABLE], "price": 1})
    assert [DECODER.names[position] for position in found.unchanged] == ["line1", "tags"]


JSON_SCHEMA = {
    "properties": {
        "day": {
            "oneOf": [{"type": "null"}, {"type": "integer", "title": "io.debezium.time.Date", "connect.type": "int32"}]
        },
        "at": {"type": "integer", "title": "io.debezium.time.MicroTimestamp"},
        "price": {"title": "org.apache.kafka.connect.data.Decimal", "connect.parameters": {"scale": "2"}},
    }
}
PROTO = """syntax = "proto3";
import "confluent/meta.proto"; import "confluent/type/decimal.proto"; import "google/type/date.proto";
message Value {
  google.type.Date day = 1;
  int64 at = 2 [(confluent.field_meta) = {params: [{key: "connect.name", value: "io.debezium.time.MicroTimestamp"}]}];
  confluent.type.Decimal price = 3;
}"""


@pytest.mark.parametrize(
    ("kind", "text", "record"),
    [
        ("JSON", json.dumps(JSON_SCHEMA), {"day": 20788, "at": 5000, "price": "A7Y="}),
        (
            "PROTOBUF",
            PROTO,
            {"day": {"year": 2026, "month": 12, "day": 1}, "at": 5000, "price": {"value": b"\3\xb6", "scale": 2}},
        ),
    ],
)
def test_what_a_registered_schema_says_of_a_value_is_followed(kind, text, record):
    catalog = Catalog()
    catalog.add([definition(1, kind, text)])
    assert read_row(catalog.plain(catalog.get(1).write(record), "tables.")) == {
        "day": "2026-12-01",
        "at": 5,
        "price": 9.5,
    }


records = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 3), st.sampled_from(["row", "delete", "bad"])), min_size=1
)


@given(records, st.randoms())
def test_the_winner_does_not_depend_on_how_the_partitions_are_interleaved(records, generator):
    changes = [
        Change(
            "k",
            b"",
            partition,
            offset,
            time_ms,
            Cells([offset], []) if kind == "row" else None,
            "bad" * (kind == "bad") or None,
        )
        for offset, (partition, time_ms, kind) in enumerate(records)
    ]
    queues = {partition: [change for change in changes if change.partition == partition] for partition in range(3)}
    entries = []
    for partition in generator.sample([change.partition for change in changes], len(changes)):
        entries = with_change(entries, queues[partition].pop(0), ["n"])
    latest = {change.partition: change for change in changes}.values()
    winner = max(latest, key=lambda change: (change.time_ms, not (change.cells or change.rejection), change.partition))
    assert entries[0].rejection == winner.rejection
    assert winner.rejection or (entries[0].cells or [None])[-1] == (winner.cells and winner.offset)


NAMES = st.sampled_from([*COLUMNS, "op", "source", "after", "schema", "payload", "fields", "type", "field", 1, None])
ATOMS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.binary(max_size=3) | NAMES
VALUES = st.recursive(ATOMS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4))


@example({"op": "c", "source": {}, "after": {1: 2}})
@given(
    VALUES
    | st.fixed_dictionaries({"schema": VALUES, "payload": VALUES})
    | st.fixed_dictionaries({"op": st.sampled_from("cud"), "source": st.just({}), "after": VALUES})
)
def test_any_record_is_a_row_a_delete_or_refused(value):
    try:
        row = read_row(msgpack.packb(value))
        assert row is None or len(DECODER.cells(row).values) == len(COLUMNS)
    except InvalidMessage as error:
        assert str(error)  # noqa: PT017


def test_feedback_with_a_key_that_no_record_could_hold_is_refused():
    with pytest.raises(InvalidMessage, match="the key 'user' must fit 64 bits"):
        read_feedback(json.dumps({"request": 1, "action": 1, "event": "e", "keys": {"user": 10**23}}).encode(), 1)
