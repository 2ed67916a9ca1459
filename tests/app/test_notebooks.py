"""The Python functions, with tables in memory and in a real kernel."""

import gc
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import nbclient
import nbformat
import numpy as np
import pandas
import polars
import pyarrow
import pyarrow.parquet
import pytest

import rankstream
from rankstream import RankstreamError
from rankstream.offline.data.log import Log
from tests.support import toy

NOTEBOOK = Path(__file__).parents[2] / "examples/notebook/shop.ipynb"
ROWS = {
    "search": [1, 1, 2, 2],
    "sku": ["007", "b", "007", "c"],
    "at": pandas.to_datetime(["2026-01-01 10:00"] * 2 + ["2026-01-01 11:00"] * 2).to_pydatetime().tolist(),
    "price": [1.5, None, 2.0, 3.0],
    "tags": [["x"], [], ["x", "y"], None],
    "click": [False, True, False, False],
}
FRAMES = {
    "pandas": lambda: pandas.DataFrame(ROWS, index=[9, 4, 7, 1]).astype({"sku": "category"}),
    "indexed": lambda: pandas.DataFrame(ROWS).set_index("search"),
    "polars": lambda: polars.DataFrame(ROWS).cast({"sku": polars.Categorical, "tags": polars.List(polars.Categorical)}),
    "arrow": lambda: pyarrow.table(ROWS),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_each_kind_of_table_is_imported_alike_into_a_folder_that_lasts_as_long_as_the_result(kind):
    items = pandas.DataFrame({"brand": ["b1"], "sku": ["007"]}).set_index("sku")
    imported = rankstream.import_log(FRAMES[kind](), request="search", time="at", tables={"items": items})
    first = json.loads(next(Log(imported.path).entries()).record)
    assert first == {
        "id": "1",
        "timestamp": 1_767_261_600_000,
        "shared": {},
        "actions": [{"id": "007", "price": 1.5, "tags": ["x"]}, {"id": "b", "tags": []}],
        "outcomes": [{"action": "b", "event": "click"}],
    }
    assert list(pandas.read_parquet(imported.path / "tables/items.parquet")) == ["sku", "brand"]
    assert imported.to_polars().to_dicts() == imported.to_pandas().to_dict("records")
    folder = imported.path
    del imported
    gc.collect()
    assert not folder.exists()


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (pandas.DataFrame({"sku": [1, "a"]}), {}, "the table cannot be read.*column sku"),
        (pandas.DataFrame(ROWS), {}, "^the table: say which column is the request"),
        ({"sku": [1]}, {}, "expected a path, a DataFrame or an Arrow table, and got dict"),
        (pandas.DataFrame(ROWS), {"seed": 3}, "seed: it does not apply to table"),
        (pandas.DataFrame(ROWS), {"tables": {"../x": "a"}}, "a name has only"),
    ],
)
def test_bad_input_is_named(source, options, cause):
    with pytest.raises(RankstreamError, match=cause):
        rankstream.import_log(source, **options)


def test_users_text_stays_text_in_a_result(toy_package):
    request = toy.request("<script>a</script>", 1) | {"actions": [{"id": "<img src=x>", "relevance": np.float32(1)}]}
    html = rankstream.explain(toy.SOURCE, parameters=toy_package, request=request)._repr_html_()
    assert ("&lt;img src=x&gt;" in html, "<img src=x" in html, "<script" in html) == (True, False, False)


def test_a_cell_that_runs_again_loses_the_features_that_it_no_longer_declares(monkeypatch):
    graph = rankstream.FeatureGraph(action=rankstream.Action)
    for number, (cell, names) in enumerate([("first", "a"), ("second", "bc"), ("second", "c"), ("third", "a")]):
        shell = SimpleNamespace(execution_count=number, parent_header={"metadata": {"cellId": cell}})
        monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda shell=shell: shell))
        for name in names:
            graph.categorical(name, graph.action.id)
    assert [definition.name for definition in graph.definitions] == ["a", "c"]


def test_an_index_of_texts_is_a_table_s_key():
    items = pandas.DataFrame({"brand": ["b1", "b2"]}, index=["007", "b"])
    imported = rankstream.import_log(FRAMES["arrow"](), request="search", tables={"items": items})
    assert pyarrow.parquet.read_table(imported.path / "tables/items.parquet")[0].to_pylist() == ["007", "b"]


@pytest.mark.slow
def test_the_example_notebook_runs_also_with_its_cells_run_again(tmp_path):
    notebook = nbformat.read(NOTEBOOK, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    declaring = [at for at, cell in enumerate(notebook.cells) if "graph.numerical(" in cell.source]
    for at in reversed(declaring):
        notebook.cells.insert(at, nbformat.v4.new_code_cell(notebook.cells[at].source))
    more = ["log = clicks.rename(columns={'visit': 'request'}); rankstream.dataset(simple, log).to_arrow().num_rows"]
    notebook.cells += map(nbformat.v4.new_code_cell, more)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.data for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
    texts = "\n".join(data["text/plain"] for data in shown)
    assert "The gate passes" in texts
    assert ": better, ndcg@10" in texts
    assert shown[-1]["text/plain"] == "30000"
    assert sum("data:image/svg" in data.get("text/html", "") for data in shown) == 2
    assert (tmp_path / "shop.zip").is_file()
