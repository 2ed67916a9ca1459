import uuid
from datetime import datetime
from decimal import Decimal

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from rankstream import Embedding
from rankstream.offline.data.files import DataError
from rankstream.offline.data.table_writer import convert_table
from rankstream.offline.data.tables import find_table
from tests.features.harness import new_graph

CLEAN = [("007", "Acme, Inc", 1234.5, 3), ("7", None, 0.25, None)]


def converted(source, key=None, **columns):
    table = new_graph().table("t", columns or {"brand": str, "unit_price": float, "stock": int}, key=key)
    convert_table(source, table, source.with_name("out.parquet"))
    return [tuple(row.values()) for row in pyarrow.parquet.read_table(source.with_name("out.parquet")).to_pylist()]


def csv_file(folder, content):
    (folder / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / "t.csv"


@pytest.mark.parametrize(
    "content",
    [
        'id,brand,unit_price,stock\n007,"Acme, Inc",1234.5,3\n7,,0.25,\n',
        "\ufeffID;Brand;Unit Price;STOCK\r\n007;Acme, Inc;1.234,5;3\r\n;;;\r\n7;;0,25;N/A\r\n",
        "Prices, and stock\n\nid\tstock\tnote\tunit_price\tbrand\n007\t3.0\tx\t1,234.50\tAcme, Inc\n7\t\t\t.25\t\n\n",
        'unit_price,id,brand,stock\n1234.5,007,"Acme, Inc",3\n0.25,7,,\n',
        'title,sku,brand,unit_price,stock\nA hat,007,"Acme, Inc",1234.5,3\nA pen,7,,0.25,\n',
        'Unnamed: 0,id,brand,unit_price,stock\n0,007,"Acme, Inc",1234.5,3\n1,7,,0.25,\n',
        '{"id": "007", "brand": "Acme, Inc", "unit_price": 1234.5, "stock": 3}\n{"id": 7, "unit_price": 0.25}\n',
        '[{"id": "007", "brand": "Acme, Inc", "unit_price": "1234.5", "stock": 3.0},\n{"id": "7", "unit_price": 0.25}]',
        ',id, brand, unit_price, stock,\n,007, "Acme, Inc", 1.2345e3, 3,\n,7, , 0.25, ,\n',
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, content):
    assert converted(csv_file(tmp_path, content)) == CLEAN


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a;x;1,234;1", r"t.csv:2: '1,234' could have decimals or thousands"),
        ("a;x;1,5;1\nb;x;2.5;1", r"t.csv:3: '2.5' in column 'unit_price' is not a valid float"),
        ("a;x;cheap;1", "'cheap' in column 'unit_price'"),
        ("a;x;1;1,5", "'1,5' in column 'stock' is not a valid int"),
        ("a;x;1", "t.csv:2: 3 cells, but the header has 4"),
        ('a;"x;1;1\nb;y;2;2', "t.csv:3: unexpected end of data"),
        ("a;x;1;1\na;y;2;2", "the key 'a' is in several rows"),
        ("a;x;1;1\n;y;2;2", "t.csv:3: column 'id' is empty"),
        ("1.0;x;1;1\n2.0;y;2;2", "t.csv:2: '1.0' in column 'id' would not match 1;"),
        ("", "has no rows"),
    ],
)
def test_a_bad_or_ambiguous_csv_names_the_cause(tmp_path, rows, message):
    with pytest.raises(DataError, match=message):
        converted(csv_file(tmp_path, f"id;brand;unit_price;stock\n{rows}\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,brand,unit_prize,stock\n", "no column 'unit_price'; did you mean 'unit_prize'"),
        ("unit_price,shop_id,item_code,brand,stock\n1,a,b,x,1\n", "cannot tell which column is the key"),
        (",name,brand,unit_price,stock\n0,a,x,1,1\n", "cannot tell which column is the key"),
        ("id,brand,unit_price,stock\na,café,1,1\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_wrong_header_or_encoding(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        converted(csv_file(tmp_path, content))


def test_lists_embeddings_and_composite_keys_in_a_csv(tmp_path):
    source = csv_file(tmp_path, 'tags,shop,item,v,new\na|b c,1,x,"[1, 2]",TRUE\n"[""07""]",1,y,,no\n')
    rows = converted(source, ("shop", "item"), tags=tuple[str, ...], v=Embedding(2), new=bool)
    assert rows == [("1", "x", ["a", "b c"], [1, 2], True), ("1", "y", ["07"], None, False)]


@pytest.mark.parametrize("keys", [[42, 7], ["42", "7"]])
def test_parquet_from_pandas(tmp_path, keys):
    frame = pandas.DataFrame({"ID": keys, "Brand": pandas.Categorical(["a", None]), "stock": [1, None]})
    frame["since"] = pandas.to_datetime(["2026-01-01", None])
    frame.set_index("ID").to_parquet(tmp_path / "t.parquet")
    rows = converted(tmp_path / "t.parquet", brand=str, stock=int, since=float)
    assert rows == [("42", "a", 1, 1_767_225_600_000), ("7", None, None, None)]


@pytest.mark.parametrize(
    ("values", "declared", "message"),
    [
        ([1.5], int, "column 'v' is not int"),
        (["x"], float, "is not a valid float"),
        ([[1.0]], Embedding(2), "a row has 1 number"),
    ],
)
def test_parquet_is_never_retyped_with_loss(tmp_path, values, declared, message):
    pyarrow.parquet.write_table(pyarrow.table({"id": [1], "v": values}), tmp_path / "t.parquet")
    with pytest.raises(DataError, match=message):
        converted(tmp_path / "t.parquet", v=declared)


@pytest.mark.parametrize("dates", [("2026-01-13", "2026-01-02"), ("13/01/2026", "02/01/2026"), ("1/13/26", "1/2/26")])
def test_a_date_column_is_unix_milliseconds(tmp_path, dates):
    source = csv_file(tmp_path, "id,since\na,{}\nb,{}\nc,\n".format(*dates))
    assert converted(source, since=int) == [("a", 1_768_262_400_000), ("b", 1_767_312_000_000), ("c", None)]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (pyarrow.array([Decimal(123)], pyarrow.decimal128(38, 9)), "123"),
        (pyarrow.array([Decimal(10**30)], pyarrow.decimal128(38, 0)), str(10**30)),
        (pyarrow.array([uuid.UUID(int=7).bytes], pyarrow.uuid()), str(uuid.UUID(int=7))),
    ],
)
def test_a_spark_folder_with_a_warehouse_s_types(tmp_path, keys, expected):
    (part := tmp_path / "tables/t/shop=north").mkdir(parents=True)
    columns = {"id": keys, "price": [Decimal("1.50")], "sold": [[datetime(2026, 1, 1)]]}
    pyarrow.parquet.write_table(pyarrow.table(columns), part / "part-0[1].snappy.parquet")
    for marker in ("_SUCCESS", ".part-0.crc"):
        (part.parent / marker).write_text("x")
    rows = converted(find_table(tmp_path, "t"), price=float, sold=tuple[int, ...], shop=str)
    assert rows == [(expected, 1.5, [1_767_225_600_000], "north")]
