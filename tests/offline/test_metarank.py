import gzip
import json

import pyarrow.parquet
import pytest

from rankstream.offline.data.files import DataError
from rankstream.offline.importers.metarank import import_metarank
from tests.support.toy import START_MS, write_lines


def ranking(name, second, items, user="u"):
    shown = [{"id": item, "fields": [{"name": "relevancy", "value": 1}]} for item in items]
    return {"event": "ranking", "id": name, "timestamp": str(START_MS + second * 1000), "user": user, "items": shown}


def click(name, second, item, kind="click"):
    event = {"event": "interaction", "id": f"{name}-{item}", "ranking": name, "item": item, "type": kind}
    return event | {"timestamp": START_MS + second * 1000, "user": "u"}


def item(key, **fields):
    listed = [{"name": name, "value": value} for name, value in fields.items()]
    return {"event": "item", "item": key, "timestamp": "2020-01-01T00:00:00Z", "fields": listed}


EVENTS = [
    ranking("third", 9, "af"),
    click("first", 5, "a"),
    click("first", 5, "a"),
    click("first", 1, "c", "impression"),
    ranking("first", 0, "abc"),
    ranking("second", 5, "de"),
    ranking("stranger", 9, "a", user="v"),
    click("lost", 6, "z"),
    click("second", 9, "d"),
    item("007", genres=["drama"], year=1999),
    item("b", year=2001.5),
]


def imported(folder, source, **options):
    counts = import_metarank([source], folder, **options)
    with gzip.open(folder / "examples.jsonl.gz") as lines:
        return counts, {example["id"]: example for example in map(json.loads, lines)}


def test_histories_hold_only_what_happened_before_the_request(tmp_path):
    counts, examples = imported(tmp_path, write_lines(tmp_path / "events.jsonl", EVENTS))
    histories = {name: ("".join(e["shared"]["liked"]), "".join(e["shared"]["skipped"])) for name, e in examples.items()}
    assert histories == {"first": ("", ""), "second": ("", "abc"), "third": ("az", "bcde"), "stranger": ("", "")}
    assert examples["second"]["outcomes"] == [{"action": "d", "event": "click", "timestamp": START_MS + 9000}]
    assert examples["second"]["actions"] == [{"id": "d", "relevancy": 1}, {"id": "e", "relevancy": 1}]
    assert sorted(counts.values()) == [2 / 8, 1, 1, 2, 3, 4]
    assert pyarrow.parquet.read_table(tmp_path / "tables/items.parquet").to_pylist() == [
        {"item": "007", "genres": ["drama"], "year": 1999},
        {"item": "b", "genres": None, "year": 2001.5},
    ]


def test_a_json_array_reads_the_same_and_histories_can_be_cut(tmp_path):
    (tmp_path / "events.json").write_text("\ufeff" + json.dumps(EVENTS, indent=1))
    _, examples = imported(tmp_path, tmp_path / "events.json", history=2)
    assert examples["third"]["shared"] == {"user": "u", "liked": ["a", "z"], "skipped": ["d", "e"]}


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ({"event": "purchase"}, "events.jsonl:2: Invalid value 'purchase'"),
        (ranking("x", 0, "a") | {"timestamp": "1700000000"}, "events.jsonl:2: .* looks like seconds"),
        (ranking("x", 0, "a") | {"timestamp": "01/02/2024"}, "events.jsonl:2: `timestamp` is '01/02/2024'"),
        (ranking("x", 0, "aa"), "shows an item twice"),
        (ranking("first", 1, "b"), "another ranking has the id 'first'"),
    ],
)
def test_a_bad_event_is_reported_with_its_line_and_nothing_is_written(tmp_path, event, message):
    with pytest.raises(DataError, match=message):
        imported(tmp_path / "out", write_lines(tmp_path / "events.jsonl", [ranking("first", 0, "a"), event]))
    assert not (tmp_path / "out").exists()
