"""Files that other systems write: no row is dropped on a guess, and each marker is followed or refused by name."""

import gzip

import pandas
import pyarrow
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet
import pytest

from rankstream import Ranker, RankstreamError, import_log, train
from rankstream.offline.data.files import DataError
from rankstream.offline.data.table_history import file_versions
from rankstream.offline.data.table_writer import convert_table
from tests.features.harness import new_graph
from tests.offline.test_import_table import examples_in
from tests.offline.test_tables import converted, csv_file
from tests.support import toy

DAY_MS = 86_400_000
JANUARY_1 = 1767225600000
PRICES = new_graph().table("t", price=float)


@pytest.mark.parametrize("last", ["Total,4.4", "Sum,0", "total,8.1", "Total,"])
def test_a_last_row_that_does_not_add_up_is_a_row(tmp_path, last):
    rows = converted(csv_file(tmp_path, f"brand,rating\nShell,4.1\nEsso,3.9\n{last}\n"), rating=float)
    assert [brand for brand, _ in rows] == ["Shell", "Esso", last.split(",")[0]]


@pytest.mark.parametrize("text", ["brand,n\na,4.1\nb,3.9\nTotal,8\n", "brand;n\na;1.000,5\nb;2,5\nSum:;1.003,0\n"])
def test_a_row_of_totals_is_dropped_and_reported(tmp_path, caplog, text):
    assert [brand for brand, _ in converted(csv_file(tmp_path, text), n=float)] == ["a", "b"]
    assert "left out the row of totals in line 4" in caplog.text


def test_a_row_that_adds_up_only_in_part_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"t\.csv:4: only some numbers of the row 'Total' are the sums"):
        converted(csv_file(tmp_path, "brand,n,rating\na,1,4\nb,2,3\nTotal,3,5\n"), n=float)


def test_a_sum_of_one_number_may_be_a_row(tmp_path):
    with pytest.raises(DataError, match="may be a sum of one number"):
        converted(csv_file(tmp_path, "brand,premium\nShell,1\nEsso,0\nTotal,1\n"), premium=float)


def test_a_header_that_starts_like_a_binary_format_is_text(tmp_path):
    assert converted(csv_file(tmp_path, "PARENT_ID,price\na,1\n"), price=float) == [("a", 1)]


def test_a_title_units_and_a_repeated_header_are_reported(tmp_path, caplog):
    assert len(converted(csv_file(tmp_path, "Prices\nid,price\n,$\na,1\nid,price\nb,2\n"), price=float)) == 2
    for what in ("above the header in line 2", "a row of units", "repeats the header"):
        assert what in caplog.text


@pytest.mark.parametrize(
    ("column", "last", "total", "largest"), [("clicks", 35, 75, 40), ("clicks", 40, 80, 40), ("dwell", 35, 75, 40)]
)
def test_values_of_one_action_in_several_rows_are_not_merged_on_a_guess(tmp_path, column, last, total, largest):
    log = csv_file(tmp_path, f"query_id,doc_id,{column}\nq,a,40\nq,b,3\nq,a,{last}\n")
    with pytest.raises(DataError, match=r"action 'a' of request 'q' has .* in several rows.*repeats=.add"):
        import_log(log, outcome=column)
    for repeats, value in (("add", total), ("largest", largest)):
        imported = import_log(log, tmp_path / repeats, outcome=column, repeats=repeats)
        assert examples_in(imported.path)[0]["outcomes"][0]["value"] == value


def versions(path):
    return [(key, (time_ms - JANUARY_1) // DAY_MS, row) for key, time_ms, _, row in file_versions(path, PRICES)]


@pytest.mark.parametrize("names", ["valid_from,valid_to", "DBT_VALID_FROM,DBT_VALID_TO", "__START_AT,__END_AT"])
def test_a_row_ends_at_its_end(tmp_path, names):
    rows = "a,1,2026-01-01,2026-01-03\nb,3,2026-01-02,2026-01-04\na,2,2026-01-03,\n"
    path = csv_file(tmp_path, f"id,price,{names}\n{rows}")
    assert versions(path) == [("a", 0, [1]), ("b", 1, [3]), ("b", 3, None), ("a", 2, [2])]
    assert converted(path, price=float) == [("a", 2)]
    assert convert_table(path, PRICES, tmp_path / "then.parquet", JANUARY_1 + 3 * DAY_MS - 1).rows == 2


def test_an_end_that_is_the_last_valid_day_is_refused(tmp_path):
    rows = "a,1,2026-01-01,2026-01-02\na,2,2026-01-03,2026-01-08\na,3,2026-01-09,9999-12-31\n"
    with pytest.raises(DataError, match="each version ends a day before the next begins"):
        versions(csv_file(tmp_path, f"id,price,valid_from,valid_to\n{rows}"))


@pytest.mark.parametrize("flag", ["is_deleted", "_fivetran_deleted", "__deleted"])
def test_a_row_that_is_marked_as_deleted_is_missing(tmp_path, caplog, flag):
    dated = csv_file(tmp_path, f"id,price,valid_from,{flag}\na,1,2026-01-01,False\na,1,2026-01-02,True\n")
    assert versions(dated) == [("a", 0, [1]), ("a", 1, None)]
    undated = csv_file(tmp_path, f"id,price,{flag}\na,1,true\nb,2,\n")
    assert converted(undated, price=float) == [("b", 2)]
    assert f"left out the rows in which {flag!r} is true (1)" in caplog.text
    assert len(converted(undated, **{flag: bool})) == 2


@pytest.mark.parametrize(
    ("first", "second"), [("1900-01-01", "2026-01-02"), ("1", "46024"), ("0001-01-01", "1767312000")]
)
def test_early_dates_and_serial_numbers_are_read(tmp_path, first, second):
    path = csv_file(tmp_path, f"id,price,valid_from\na,2,{second}\na,1,{first}\n")
    (_, later, _), (_, earlier, _) = versions(path)
    assert (later, earlier < -45_000) == (1, True)
    assert converted(path, price=float) == [("a", 2)]


def write_part(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("delete_delta_2_2/bucket_0", "transactional Hive"),
        ("_temporary/0/task/part", "not finished"),
    ],
)
def test_a_folder_that_holds_dead_rows_is_refused_by_name(tmp_path, marker, name):
    write_part(tmp_path / "t/day=1/part-0.parquet", id=["a"], price=[1])
    (tmp_path / "t" / marker).parent.mkdir(parents=True)
    (tmp_path / "t" / marker).write_text("{}")
    for source in (tmp_path / "t", tmp_path / "t/day=1"):
        with pytest.raises(DataError, match=name):
            converted(source, price=float)


def test_parts_as_athena_hive_and_a_spark_stream_write_them(tmp_path):
    write_part(tmp_path / "t/region=__HIVE_DEFAULT_PARTITION__/20260113_080000_00001_abcde", id=["a"])
    write_part(tmp_path / "t/region=north/part-1", id=["b"])
    (tmp_path / "t/query-manifest.csv").write_text("s3://bucket/part\n")
    assert converted(tmp_path / "t", region=str) == [("a", None), ("b", "north")]
    (tmp_path / "t/_spark_metadata").mkdir()
    (tmp_path / "t/_spark_metadata/0").write_text(
        'v1\n{"path": "s3a://bucket/t/region=north/part-1", "action": "add"}\n'
    )
    assert converted(tmp_path / "t", region=str) == [("b", "north")]


def test_compression_and_hive_s_null_are_told_by_content(tmp_path):
    assert converted(csv_file(tmp_path, gzip.compress(b"id,brand\na,\\N\n")), brand=str) == [("a", None)]


@pytest.mark.parametrize(
    ("write", "name"), [(pyarrow.orc.write_table, "ORC"), (pyarrow.feather.write_feather, "Feather")]
)
def test_another_binary_format_is_named(tmp_path, write, name):
    write(pyarrow.table({"id": ["a"], "price": [1.0]}), str(tmp_path / "t.csv"))
    with pytest.raises(DataError, match=name):
        converted(tmp_path / "t.csv", price=float)


@pytest.mark.parametrize(
    "damage", [lambda content: content[:-9], lambda content: content[:4] + b"\xff" * 60 + content[64:]]
)
def test_train_names_a_corrupt_table(tmp_path, damage):
    data = toy.write_data(tmp_path / "data")
    (file,) = (data / "tables").glob("items.*")
    frame = pandas.read_json(file, lines=True) if file.suffix == ".jsonl" else pandas.read_csv(file)
    file.unlink()
    file.with_suffix(".parquet").write_bytes(damage(frame.to_parquet()))
    with pytest.raises(RankstreamError, match=r"items\.parquet"):
        train(toy.SOURCE, data, tmp_path / "p.zip")


def test_the_columns_that_only_pandas_has(tmp_path):
    frame = pandas.DataFrame({"request_id": [1, 1], "item_id": ["a", "b"], "click": [1, 0]})
    frame["band"] = pandas.cut([5, 50], [0, 10])
    frame["few"] = pandas.arrays.SparseArray([0, 3], fill_value=0)
    frame["month"] = pandas.period_range("2026-01", periods=2, freq="Q")
    frame["wait"] = pandas.to_timedelta([1.5, 60], unit="s")
    (example,) = examples_in(import_log(frame, tmp_path / "data").path)
    assert example["actions"] == [
        {"id": "a", "band": "(0, 10]", "few": 0, "month": "2026Q1", "wait": 1.5},
        {"id": "b", "few": 3, "month": "2026Q2", "wait": 60},
    ]


BRANDS = """
from rankstream import Action, Algorithm, CatBoost, FeatureGraph
class Item(Action, frozen=True):
    brand: str | None = None
graph = FeatureGraph(action=Item)
graph.categorical("brand", graph.action.brand)
algorithm = Algorithm("brands", version="1", features=graph, model=CatBoost(iterations=5))
"""


@pytest.mark.parametrize("spelling", [" Acme ", "Acme\xa0Ltd", "Cafe\u0301"])
def test_a_category_is_the_same_in_a_log_s_file_and_in_a_request(tmp_path, spelling):
    rows = "".join(f"{n},a,{n % 4 > 0:d},{spelling}\n{n},b,{n % 4 == 0:d},Other\n" for n in range(100))
    data = import_log(csv_file(tmp_path, f"request_id,item_id,click,brand\n{rows}"), tmp_path / "data").path
    (tmp_path / "algorithm.py").write_text(BRANDS)
    ranker = Ranker(tmp_path / "algorithm.py", train(tmp_path / "algorithm.py", data, tmp_path / "p.zip"))
    logged = examples_in(data)[0]["actions"]
    served = [logged[0] | {"brand": spelling}, logged[1]]
    audits = [ranker.audit({"id": 1, "actions": actions}) for actions in (logged, served)]
    assert (audits[0].features, audits[0].scores) == (audits[1].features, audits[1].scores)
