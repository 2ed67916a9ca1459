import csv
import gzip
import io
import json
import random
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankstream import RankstreamError
from rankstream.offline.data.column_types import Conventions
from rankstream.offline.importers.roles import Columns
from rankstream.offline.importers.table import import_table

CLEAN = """request_id,item_id,timestamp,click,region,price,code
r1,007,2026-01-13T08:00:00Z,1,north,1234.5,010
r1,8,2026-01-13T08:00:00Z,0,north,,12
r2,8,2026-02-03T14:30:00Z,0,south,2,12
r2,9,2026-02-03T14:30:00Z,1,south,0.25,13
"""
EXPECTED = [
    {
        "id": "r1",
        "timestamp": 1768291200000,
        "shared": {"region": "north"},
        "actions": [{"id": "007", "price": 1234.5, "code": "010"}, {"id": "8", "code": "12"}],
        "outcomes": [{"action": "007", "event": "click"}],
    },
    {
        "id": "r2",
        "timestamp": 1770129000000,
        "shared": {"region": "south"},
        "actions": [{"id": "8", "price": 2, "code": "12"}, {"id": "9", "price": 0.25, "code": "13"}],
        "outcomes": [{"action": "9", "event": "click"}],
    },
]


def examples_in(folder):
    return [json.loads(line) for line in gzip.decompress((folder / "examples.jsonl.gz").read_bytes()).splitlines()]


def imported(folder, text, **columns):
    (folder / "log.csv").write_bytes(text.encode())
    summary = import_table([folder / "log.csv"], folder / "data", Columns(**columns))
    return examples_in(folder / "data"), summary


def dated(first, second):
    return CLEAN.replace("2026-01-13T08:00:00Z", first).replace("2026-02-03T14:30:00Z", second)


HEADER, *ROWS = CLEAN.splitlines(keepends=True)
SAVED = {
    "clean": CLEAN,
    "German": dated("13.01.2026 08:00", "03.02.2026 14:30")
    .replace(",", ";")
    .replace("1234.5", "1.234,5")
    .replace("0.25", "0,25"),
    "Excel": "\ufeffsep=,\r\n" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "American": dated("1/13/2026 8:00 AM", "2/3/2026 2:30 PM"),
    "British": dated("13/01/26 08:00", "03/02/26 14:30"),
    "months": dated("13 Jan 2026 09:00 GMT+1", '"February 3, 2026 14:30"'),
    "seconds": dated("1768291200", "1770129000.0"),
    "nanoseconds": dated("1768291200000000000", "1770129000000000000"),
    "capitals": HEADER.upper() + "".join(ROWS),
    "spaces": HEADER.replace("_", " ").title() + "".join(ROWS).replace(",", " , "),
    "title": "Search log, January\n\nExported today\n" + HEADER + ",,,,,,\n" + "\n".join(ROWS),
    "unsorted": HEADER + ROWS[2] + ROWS[0] + ROWS[3] + ROWS[1],
    "twice": CLEAN + CLEAN,
    "booleans": CLEAN.replace("Z,1,", "Z,TRUE,").replace("Z,0,", "Z,False,").replace("north,,", "north,N/A,"),
    "totals": "```\n" + HEADER + ",,,-,,$,\n" + "".join(ROWS) + "Total,,,2,,1236.75,\n```\n",
    "money": CLEAN.replace("1234.5", '"$1,234.50"').replace(",2,12", ",$2,12").replace("0.25", "$0.25"),
    "stray spelling": CLEAN.replace("0,north", "0,north."),
    "index": "," + HEADER + "".join(f"{number},{row}" for number, row in enumerate(ROWS)),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, way):
    assert imported(tmp_path, SAVED[way])[0] == EXPECTED


@pytest.mark.parametrize("name", ["log.parquet", "log.jsonl", "log.tsv.gz"])
def test_the_other_formats_give_the_same(tmp_path, name):
    frame = pandas.read_csv(io.StringIO(CLEAN), dtype={"item_id": str, "code": str}, parse_dates=["timestamp"])
    writers = {
        "log.parquet": frame.set_index("request_id").to_parquet,
        "log.jsonl": lambda path: frame.to_json(path, orient="records", lines=True, date_format="iso"),
        "log.tsv.gz": lambda path: frame.to_csv(path, sep="\t"),
    }
    writers[name](tmp_path / name)
    import_table([tmp_path / name], tmp_path, Columns())
    assert examples_in(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (dated("01/02/2026", "03/02/2026"), {}, r"log.csv:2: '01/02/2026' could have the day or the month first"),
        (dated("13/01/2026", "02/13/2026"), {}, r"log.csv:2: .* has the day first, but .*log.csv:4: .* the month"),
        (dated("2026-01-13", "46000.5"), {}, r"log.csv:4: '46000.5' in column 'timestamp' is not a valid time"),
        (dated("2026-01-13 08:00 CEST", "2026-01-14"), {}, r"log.csv:2: .* is not a valid time"),
        (dated("2026-01-13", ""), {}, r"log.csv:4: column 'timestamp' is empty"),
        (CLEAN.replace("1234.5", '"1,234"').replace("0.25", "3"), {}, r"log.csv:2: '1,234' could have decimals or"),
        (CLEAN.replace("0.25", "free"), {}, r"log.csv:5: 'free' in column 'price' is not a number.*text="),
        (CLEAN.replace("1234.5", "$5").replace("0.25", "1 €"), {}, r"log.csv:5: '1 €' in column 'price' has a unit"),
        (CLEAN.replace("1234.5", "5%"), {}, r"log.csv:2: '5%' in column 'price' has a unit"),
        (
            CLEAN.replace(",010", ',"010').replace(",13\n", ',13"\n'),
            {},
            r"log.csv:2: a quote opens a cell that swallows",
        ),
        (
            CLEAN.replace("r1,8,", "r1,7,2026-01-13T08:00:00Z,0,nort,,1\nr1,8,"),
            {},
            r"log.csv:3: .*'nort' here and 'north'",
        ),
        (CLEAN + "r3,9\n", {}, r"log.csv:6: 2 cells, but the header has 7"),
        (
            CLEAN + ROWS[0].replace("1234.5", "1"),
            {},
            r"log.csv:6: column 'price' .* 1.0 here and 1234.5 at .*log.csv:2",
        ),
        (CLEAN, {"shared": ["code"]}, r"log.csv:3: column 'code' is shared in request 'r1'"),
        (CLEAN, {"outcomes": ["clik"]}, r"no column 'clik'; did you mean 'click'"),
        (CLEAN, {"outcomes": ["item_id"]}, r"'item_id' is given two roles"),
        (CLEAN.replace("request_id", "visit"), {}, r"say which column is the request, with `request=`"),
        (CLEAN.replace("code", "sku"), {}, r"the action could be 'item_id' or 'sku'; add `action=`"),
        (HEADER, {}, r"has no rows"),
        ("request,item,click\n1,7.0,1\n1,8.0,0\n", {}, r"log.csv:2: '7.0' in column 'item' would not match 7"),
    ],
)
def test_an_ambiguity_or_a_bad_row_is_named_and_the_old_import_stays(tmp_path, text, columns, message):
    imported(tmp_path, CLEAN)
    with pytest.raises(RankstreamError, match=message):
        imported(tmp_path, text, **columns)
    assert examples_in(tmp_path / "data") == EXPECTED
    assert {path.name for path in (tmp_path / "data").iterdir()} == {"examples.jsonl.gz", "tables"}


def test_options_settle_the_order_of_a_date_and_its_zone(tmp_path):
    conventions = Conventions(day_first=True, zone=ZoneInfo("Europe/Berlin"))
    (first, _), _ = imported(tmp_path, dated("01/02/2026 01:00", "03/02/2026"), conventions=conventions)
    assert first["timestamp"] == datetime(2026, 2, 1, tzinfo=UTC).timestamp() * 1000


def test_a_log_with_no_times_keeps_its_order_and_positions_order_the_actions(tmp_path):
    text = "qid,doc_id,position,spent,userId\nz,a,2,0,5\ny,a,1,0,6\nz,b,1,9.5,5\n"
    (first, second), summary = imported(tmp_path, text, outcomes=["order=spent"])
    assert (first["id"], second["id"], first["shared"]) == ("z", "y", {"userId": "5"})
    assert first["actions"] == [{"id": "b"}, {"id": "a"}]
    assert first["outcomes"] == [{"action": "b", "event": "order", "value": 9.5}]
    assert summary["columns"]["userId"] == "shared.userId (text)"


def test_a_later_row_is_an_event_and_a_later_list_is_another_request(tmp_path):
    rows = [
        "1,a,00,impression",
        "1,b,00,impression",
        "1,b,09,Click",
        *(f"2,{a},{t},click" for t in (10, 20) for a in "ab"),
    ]
    text = "request,item,time,event\n" + "".join("{},{},17682912{},{}\n".format(*row.split(",")) for row in rows)
    examples, summary = imported(tmp_path, text)
    assert [(one["id"], one["timestamp"] % 100_000) for one in examples] == [("1", 0), ("2", 10_000), ("2", 20_000)]
    assert {"action": "b", "event": "click", "timestamp": 1768291209000} in examples[0]["outcomes"]
    assert summary["requests that use an earlier one's id, kept apart"] == 1
    assert summary["rows that repeat a request and action, merged"] == 1


names = st.text('0123456789ab,;" é', min_size=1, max_size=4).map(str.strip).filter(bool)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.dictionaries(st.tuples(names, names), st.booleans(), min_size=1, max_size=12), st.sampled_from(",;\t"))
def test_every_row_arrives_once_with_its_ids_as_they_were(rows, separator):
    lines = [(*pair, int(clicked)) for pair, clicked in rows.items()] * 2
    random.Random(0).shuffle(lines)
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("request", "item", "click"), *lines])
    with tempfile.TemporaryDirectory() as folder:
        examples, _ = imported(Path(folder), text.getvalue())
    assert sorted((one["id"], action["id"]) for one in examples for action in one["actions"]) == sorted(rows)
    assert {(one["id"], o["action"]) for one in examples for o in one["outcomes"]} == {k for k in rows if rows[k]}
