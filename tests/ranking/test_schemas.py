"""What is particular to Avro and to Protobuf, with schemas as other teams write them."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from rankstream import InvalidMessage, RankstreamError
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.formats.decoder import decode_map
from rankstream.ranking.formats.schemas.catalog import Catalog
from rankstream.ranking.pipeline.binding import without_package
from tests.support import toy
from tests.support.schemas import definition


def loaded(kind, text, imports=()):
    (catalog := Catalog()).add([definition(1, kind, text, imports=imports)])
    return catalog


def record(name="R", **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


def test_avro_s_logical_types_and_references():
    types = {
        "at": {"type": "long", "logicalType": "timestamp-micros"},
        "day": {"type": "int", "logicalType": "date"},
        "price": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
        "brand": "shop.Brand",
    }
    imports = [("shop.Brand", json.dumps(record("shop.Brand", label="string")))]
    catalog = loaded("AVRO", json.dumps(record(**types)), imports)
    row = {"at": datetime(2026, 1, 1, 0, 0, 0, 5_000, UTC), "day": date(2026, 1, 2), "price": Decimal("9.50")}
    message = catalog.get(1).write(row | {"brand": {"label": "b"}})
    expected = {"at": 1_767_225_600_005, "day": "2026-01-02", "price": 9.5, "brand": {"label": "b"}}
    assert decode_map(catalog.plain(message, "")) == expected


@pytest.mark.parametrize(
    "schema",
    [
        record(next=["null", "R"]),
        record(items={"type": "array", "items": "null"}),
        record(items={"type": "array", "items": record("Empty", nothing="null")}),
    ],
)
def test_an_avro_schema_under_which_a_short_message_can_run_for_ever_is_refused(schema):
    with pytest.raises(RankstreamError, match="has no limit"):
        loaded("AVRO", json.dumps(schema))


def test_a_key_of_kafka_connect_is_its_fields_in_order():
    catalog = loaded("AVRO", json.dumps(record(shop="int", item="string")))
    assert catalog.plain_key(catalog.get(1).write({"shop": 7, "item": "a"})) == b'{"shop":7,"item":"a"}'
    catalog = loaded("AVRO", json.dumps(record(id="long")))
    assert catalog.plain_key(catalog.get(1).write({"id": 7})) == b'{"id":7}'


PROTO = """
syntax = "proto3";
package shop;
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
import "shop/visit.proto";
message Request {
  int64 id = 1; repeated Item actions = 2; Visit shared = 3; int32 top_k = 4; string algorithm = 5;
  google.protobuf.Timestamp timestamp = 6;
  message Item { string id = 1; google.protobuf.DoubleValue relevance = 2; int32 units = 3; }
}
"""
VISIT = 'syntax = "proto3"; package shop; message Visit { Region region = 1; enum Region { north = 0; south = 1; } }'


def test_protobuf_s_zero_is_a_value_apart_from_in_our_own_optional_fields():
    catalog = loaded("PROTOBUF", PROTO, [("shop/visit.proto", VISIT)])
    given = {
        "id": 0,
        "actions": [{"id": "a", "relevance": 0}, {"id": "b"}],
        "shared": {},
        "timestamp": toy.START_MS + 5,
    }
    plain = catalog.plain(catalog.get(1).write(given), "requests")
    assert decode_map(plain)["actions"][0]["units"] == 0
    request = without_package(load_algorithm(toy.SOURCE)).program.decoder.decode(plain)
    assert (request.id, request.top_k, request.algorithm, request.timestamp) == (0, None, None, toy.START_MS + 5)
    assert ([action.relevance for action in request.actions], request.shared.region) == ([0, None], "north")


def test_protobuf_s_indexes_choose_the_message():
    catalog, header = loaded("PROTOBUF", PROTO, [("shop/visit.proto", VISIT)]), (1).to_bytes(5)
    assert decode_map(catalog.plain(header + b"\x04\0\0" + b"\x0a\x01a", ""))["id"] == "a"
    with pytest.raises(InvalidMessage, match="no message at the indexes"):
        catalog.plain(header + b"\x02\x08" + b"\x0a\x01a", "")


def test_a_proto_file_cannot_import_a_file_of_the_machine(tmp_path):
    (tmp_path / "secret.proto").write_text('syntax = "proto3"; message Secret {}')
    for path in (tmp_path / "secret.proto", f"../..{tmp_path}/secret.proto"):
        with pytest.raises(RankstreamError, match="protoc refuses"):
            loaded("PROTOBUF", f'syntax = "proto3"; import "{path}"; message R {{ Secret s = 1; }}')
