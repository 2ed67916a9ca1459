"""Logs as teams have them: a row for each slate or event, several files, counts, and words for outcomes."""

import json
import math
import uuid

import pandas
import pyarrow.parquet
import pytest

from rankstream import Ranker, RankstreamError, train
from rankstream.offline.importers.metarank import import_metarank
from rankstream.offline.importers.roles import Columns
from rankstream.offline.importers.svmlight import import_svmlight
from rankstream.offline.importers.table import import_table
from rankstream.offline.importers.writer import REWARDED
from rankstream.offline.scaffold.project import write_project
from tests.offline.test_import_table import examples_in, imported
from tests.offline.test_metarank import click, ranking
from tests.support import toy
from tests.support.cluster import run

TEN = 1_772_359_200_000
"""2026-03-01T10:00:00Z"""


def earned(examples):
    """Each outcome but an impression, as request, action, event, value and seconds after ten o'clock."""
    return [
        (one["id"], own["action"], own["event"], own.get("value", 1), (own.get("timestamp", TEN) - TEN) // 1000)
        for one in examples
        for own in one["outcomes"]
        if own["event"] != "impression"
    ]


def shown(examples):
    return ["".join(action["id"] for action in one["actions"]) for one in examples]


@pytest.mark.parametrize(
    ("yes", "no"), [("t", "f"), ("Y", "N"), ("yes", ""), ("1", "NULL"), ("on", "off"), ("True", "0")]
)
def test_each_way_to_write_yes_and_no(tmp_path, yes, no):
    examples, summary = imported(tmp_path, f"search_id,sku,clicked\n1,a,{yes}\n1,b,{no}\n2,a,{no}\n2,b,{no}\n")
    assert (earned(examples), summary[REWARDED]) == ([("1", "a", "clicked", 1, 0)], 0.25)


def test_words_are_refused_until_each_has_a_price(tmp_path):
    (tmp_path / "log.csv").write_text(
        "query_id,product_id,label\n1,a,Exact\n1,b,Way off\n1,c,hide\n2,a,Way off\n2,b,click\n"
    )
    command = ["import", "table", tmp_path / "log.csv", "-o", tmp_path]
    error = run(*command, "--reward", "hide=-1", ok=False).stderr
    assert "'Way off' (2), 'Exact' (1). Give each one, or 0: --reward 'Way off=NUMBER' --reward Exact=NUMBER" in error
    summary = run(*command, "--reward", "hide=-1", "--reward", "exact=3", "--reward", "Way off=0").stdout
    assert summary.splitlines()[-1] == "40.0% of the shown actions earned something."
    assert earned(examples_in(tmp_path)) == [
        ("1", "a", "exact", 3, 0),
        ("1", "c", "hide", -1, 0),
        ("2", "b", "click", 1, 0),
    ]


@pytest.mark.parametrize(("column", "none", "order"), [("event", "impression", "order"), ("orders", 0, 1)])
def test_a_checkout_of_two_is_no_second_request(tmp_path, column, none, order):
    rows = [f"r,{item},2026-03-01T10:00:00Z,{none}\n" for item in "abc"]
    rows += [f"r,{item},2026-03-01T10:30:00Z,{order}\n" for item in "ab"]
    examples, _ = imported(tmp_path, f"request,item,time,{column}\n" + "".join(rows), outcomes=[column])
    assert (shown(examples), [(own[1], own[4]) for own in earned(examples)]) == (["abc"], [("a", 1800), ("b", 1800)])


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("click,clicked_at", ("1,2026-03-01 10:05:00", "0,"), {}),
        ("click,when", ("1,2026-03-01 10:05:00", "0,"), {"outcome_times": ["click=when"]}),
        ("when", ("2026-03-01 10:05:00", ""), {"outcomes": ["click=when"]}),
    ],
)
def test_an_outcome_keeps_its_own_time_which_is_no_field(tmp_path, header, cells, options):
    rows = "".join(f"r,{item},2026-03-01 10:00:00,{own}\n" for item, own in zip("ab", cells, strict=True))
    examples, _ = imported(tmp_path, f"request,item,time,{header}\n{rows}", **options)
    assert (earned(examples), examples[0]["actions"]) == ([("r", "a", "click", 1, 300)], [{"id": "a"}, {"id": "b"}])


def test_quotes_in_tab_separated_text_are_characters(tmp_path):
    titles = ['"Heroes', "Plain", 'Monitor 27"', '"A" side']
    for count in (3, 4):
        rows = "".join(f"1\t{number}\t{title}\t0\n" for number, title in enumerate(titles[:count]))
        (example,), _ = imported(tmp_path, "qid\tdoc_id\ttitle\tclick\n" + rows)
        assert [action["title"] for action in example["actions"]] == titles[:count]


SLATES = pandas.DataFrame(
    {
        "impression_id": [1, 2],
        "user": ["u1", "u2"],
        "history": [["g", "b"], []],
        "shown": [["a", "b", "c"], ["c", "d"]],
        "score": [[0.5, 0.25, 1.5], [2.5, 0.75]],
        "clicked": [["c"], []],
    }
)


def with_lists_as(spell):
    return SLATES.map(lambda cell: spell(cell) if isinstance(cell, list) else cell)


WRITERS = {
    "arrays.tsv": lambda path: with_lists_as(json.dumps).to_csv(path, sep="\t", index=False, quoting=3),
    "spaces.tsv": lambda path: with_lists_as(lambda cell: " ".join(map(str, cell))).to_csv(path, sep="\t", index=False),
    "lists.parquet": SLATES.to_parquet,
    "flags.json": lambda path: SLATES.assign(clicked=[[0, 0, 1], [0, 0]]).to_json(path, orient="records", indent=2),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_row_for_each_slate(tmp_path, name):
    WRITERS[name](tmp_path / name)
    import_table([tmp_path / name], tmp_path, Columns())
    first, second = examples = examples_in(tmp_path)
    assert (shown(examples), earned(examples)) == (["abc", "cd"], [("1", "c", "clicked", 1, 0)])
    assert (first["shared"], second["shared"]["history"]) == ({"user": "u1", "history": ["g", "b"]}, [])
    assert second["actions"] == [{"id": "c", "score": 2.5}, {"id": "d", "score": 0.75}]


def test_an_id_with_spaces_is_no_slate(tmp_path):
    examples, _ = imported(tmp_path, "request,item,seen,click\n1,red shoes,a b,1\n2,blue hat,c d,0\n")
    assert [one["actions"] for one in examples] == [
        [{"id": "red shoes", "seen": "a b"}],
        [{"id": "blue hat", "seen": "c d"}],
    ]


def test_nested_fields_by_their_paths(tmp_path):
    def event(name, second, item, **more):
        at = f"2026-03-01T10:00:0{second}Z"
        return {"query_id": "q", "action_name": name, "timestamp": at, "it's": {"object": {"id": item}, **more}}

    events = [
        event("impression", 0, "a", rank={"n": 2}),
        event("impression", 0, "b", rank={"n": 1}),
        event("click", 9, "b"),
    ]
    log = toy.write_lines(tmp_path / "events.jsonl", events)
    import_table([log], tmp_path, Columns(action="it's.object.id", position="it's.rank.n"))
    assert (shown(examples_in(tmp_path)), earned(examples_in(tmp_path))) == (["ba"], [("q", "b", "click", 1, 9)])

    toy.write_lines(log, [{"qid": 1, "hits": [{"id": "a", "price": 2}, {"id": "b", "clicked": True}]}])
    import_table([log], tmp_path, Columns(action="hits.id", outcomes=["click=hits.clicked"]))
    (example,) = examples_in(tmp_path)
    assert (example["actions"], earned([example])) == (
        [{"id": "a", "price": 2}, {"id": "b"}],
        [("1", "b", "click", 1, 0)],
    )


def test_impressions_clicks_and_orders_in_three_files_with_a_table_and_histories(tmp_path):
    views = [("r1", "u", "a", 0), ("r1", "u", "b", 0), ("r2", "u", "a", 10), ("r2", "u", "c", 10), ("r3", "u", "d", 30)]
    files = {
        "impressions.csv": "request,user,item,time\n"
        + "".join(f"{r},{u},{i},2026-03-01 10:{m:02}:00\n" for r, u, i, m in views),
        "clicks.csv": "request,item,time\n"
        "r1,b,2026-03-01 09:59:00\nr2,c,2026-03-01 10:40:00\nr9,a,2026-03-01 10:01:00\n",
        "sales.csv": "user,item,time,paid\nu,a,2026-03-01 10:20:00,9.5\nu,b,2026-03-01 12:00:00,3\n",
        "stock.csv": "sku,price\na,1\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    options = ["--events", "order=sales.csv", "--outcome", "paid", "--window", "1h", "--table", "items=stock.csv"]
    done = run(
        "import", "table", "impressions.csv", "clicks.csv", *options, "--history", 9, "-o", "d", "--json", cwd=tmp_path
    )
    examples, summary = examples_in(tmp_path / "d"), json.loads(done.stdout)
    assert earned(examples) == [
        ("r1", "b", "click", 1, -60),
        ("r2", "a", "order", 9.5, 1200),
        ("r2", "c", "click", 1, 2400),
    ]
    assert [(one["shared"]["liked"], one["shared"]["skipped"]) for one in examples] == [
        ([], []),
        (["b"], ["a"]),
        (["b", "a"], ["c"]),
    ]
    assert [count for name, count in summary.items() if "match no shown action" in name] == [1, 1]
    assert (tmp_path / "d/tables/items.csv").read_text() == files["stock.csv"]


def test_counts_become_rates_and_the_query_is_a_field(tmp_path):
    text = "query,doc_id,impressions,clicks\nred hat,a,10,1\nred hat,a,30,9\nred hat,b,4,0\nred hat,c,0,0\n"
    (example,), _ = imported(tmp_path, text, impressions="impressions")
    assert (example["shared"], example["actions"]) == ({"query": "red hat"}, [{"id": "a"}, {"id": "b"}])
    assert earned([example]) == [("red hat", "a", "clicks", 0.25, 0)]


def test_names_and_paths_stay_text(tmp_path):
    (folder := tmp_path / "it's [a] *; --").mkdir()
    name = "x'); DROP TABLE t0; --\" {0} ?"
    frame = pandas.DataFrame({"qid": 1, "item": ["a", "b"], name: [1, 2], "event": ["click'; --", "impression"]})
    for path, write in ((folder / "l*.parquet", frame.to_parquet), (folder / "l?.csv", frame.to_csv)):
        write(path)
        import_table([path], tmp_path, Columns(rewards={"click'; --": 2}))
        assert [list(action.values()) for action in examples_in(tmp_path)[0]["actions"]] == [["a", 1], ["b", 2]]


def test_svmlight_ids_nulls_and_left_out_features_are_the_same_when_serving(tmp_path):
    lines = (
        f"{n % 3} qid:{n // 3} 1:{n * 7 % 5} {'2:3' * (n % 2)} 3:{n % 4 or 'NULL'} # docid = d{n % 3} x\n"
        for n in range(60)
    )
    (tmp_path / "log.svm").write_text("".join(lines))
    import_svmlight([tmp_path / "log.svm"], tmp_path / "data")
    first = examples_in(tmp_path / "data")[0]["actions"]
    assert ([action["id"] for action in first], math.isnan(first[0]["f3"])) == (["d0", "d1", "d2"], True)
    source = write_project(tmp_path / "new", tmp_path / "data").files[0]
    train(source, tmp_path / "data", tmp_path / "p.zip", hyperparameters={"model.iterations": 2})
    ranker = Ranker(source, tmp_path / "p.zip")
    logged, live = (ranker.audit({"id": 1, "actions": [own]}).features for own in (first[0], {"id": "d0", "f1": 0}))
    assert (logged["f2"], logged["f3"]) == (live["f2"], live["f3"]) == ([0], [None])


def test_what_metarank_itself_reads(tmp_path):
    colours = [("item", "a", "red"), ("item", "b", ["red", "blue"]), ("metadata", "c", "green")]
    events = [
        {"event": kind, "item": item, "timestamp": TEN, "fields": [{"name": "colour", "value": colour}]}
        for kind, item, colour in colours
    ]
    events.append(ranking("r", 0, "abc") | {"timestamp": "2026-03-01T11:00:00+01:00[Europe/Berlin]"})
    early = click("r", 0, "b") | {"timestamp": TEN - 5_000}
    (log := tmp_path / "events.jsonl").write_text("\n".join([*map(json.dumps, events), json.dumps(early, indent=2)]))
    assert import_metarank([log], tmp_path)["items"] == 3
    (example,) = examples_in(tmp_path)
    assert (earned([example]), example["shared"]["liked"]) == ([("r", "b", "click", 1, -5)], [])

    toy.write_lines(log, [events[-1], early | {"type": "dislike"}])
    with pytest.raises(RankstreamError, match='"dislike": "NUMBER"'):
        import_metarank([log], tmp_path)


def joined(folder, files, history=None, **columns):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    sources = list(dict.fromkeys(folder / name.partition("/")[0] for name in files))
    summary = import_table(sources, folder / "data", Columns(**columns), history=history)
    return examples_in(folder / "data"), summary


SHOWN = "request_id,user_id,session_id,item_id,ts\nr1,1,2,a,2026-03-01 10:00:00\nr2,1,7,a,2026-03-01 10:05:00\n"


@pytest.mark.parametrize(("name", "given"), [("order_time", ()), ("created_at", ()), ("x", ["order=x"]), ("x", ["x"])])
def test_a_file_of_events_keeps_its_time_whatever_the_column_s_name(tmp_path, name, given):
    files = {"shown.csv": SHOWN, "orders.csv": f"request_id,item_id,{name}\nr1,a,2026-03-01 11:00:00\n"}
    examples, _ = joined(tmp_path, files, 5, outcome_times=given)
    assert (earned(examples), examples[1]["shared"]["liked"]) == ([("r1", "a", "order", 1, 3600)], [])
    with pytest.raises(RankstreamError, match="no file has that column"):
        joined(tmp_path, files, outcome_times=["order=nonsense"])


def test_a_session_is_never_matched_with_a_user(tmp_path):
    files = {"shown.csv": SHOWN, "clicks.csv": "session_id,item_id,ts\n2,a,2026-03-01 10:10:00\n"}
    with pytest.raises(RankstreamError, match="add `user=`"):
        joined(tmp_path, files)
    assert earned(joined(tmp_path, files, user="session_id")[0]) == [("r1", "a", "click", 1, 600)]


def test_parts_of_one_log_stay_parts_whatever_their_names(tmp_path):
    files = {"clicks.csv": "qid,item,label\n1,a,1\n1,b,0\n", "clicks_old.csv": "qid,item,label\n2,a,0\n2,c,1\n"}
    assert shown(joined(tmp_path, files)[0]) == ["ab", "ac"]
    files = {f"log/date=2026-03-0{day}/part.csv": "qid,item,label\n1,a,1\n1,b,0\n" for day in (1, 2)}
    assert shown(joined(tmp_path, files)[0]) == ["ab", "ab"]


def test_a_sparse_field_stays_with_its_action_where_every_action_has_a_grade(tmp_path):
    log = "qid,item,label,badge\n1,a,1,sale\n1,b,3,\n2,a,2,\n2,c,1,new\n"
    examples, _ = imported(tmp_path, log, rewards={"1": 0})
    assert examples[0]["actions"] == [{"id": "a", "badge": "sale"}, {"id": "b"}]
    assert earned(examples) == [("1", "b", "label", 3, 0), ("2", "a", "label", 2, 0)]
    with pytest.raises(RankstreamError, match="did you mean 'label'"):
        imported(tmp_path, log, rewards={"labl": 2})


def test_a_duration_and_a_count_of_impressions_stay_fields(tmp_path):
    examples, _ = imported(tmp_path, "qid,item,clicks,click_time,impressions\n1,a,1,12.5,500\n1,b,0,0,0\n")
    assert examples[0]["actions"][0] == {"id": "a", "click_time": 12.5, "impressions": 500}
    assert (shown(examples), earned(examples)) == (["ab"], [("1", "a", "clicks", 1, 0)])


@pytest.mark.parametrize(
    "rows",
    [
        ("['a', 'b', 'c']\t[0, 1, 0]", "['a', 'c']\t[]"),
        ("['a' 'b' 'c']\t['b']", "['a' 'c']\t[]"),
        ("{a,b,c}\t{b}", "{a,c}\t{}"),
        ("a b c\tb", "a c\t"),
    ],
)
def test_slates_as_programs_print_them_for_a_query_that_comes_again(tmp_path, rows):
    lines = "".join(f"red running shoes\t2026-03-01 10:00:00\t{row}\n" for row in rows)
    examples, _ = imported(tmp_path, "query\tts\tshown\tclicked\n" + lines)
    assert (shown(examples), [one[1] for one in earned(examples)]) == (["abc", "ac"], ["b"])
    assert [one["shared"] for one in examples] == [{"query": "red running shoes"}] * 2


def test_ids_that_end_in_their_click(tmp_path):
    examples, _ = imported(tmp_path, "impression_id\thistory\timpressions\n1\tx y\ta-0 b-1\n2\t\tc-0 a-0\n")
    assert (shown(examples), earned(examples)) == (["ab", "ca"], [("1", "b", "click", 1, 0)])
    assert examples[0]["shared"] == {"history": ["x", "y"]}


def test_what_a_slate_loses_is_counted_or_named(tmp_path):
    rows = [{"items": [0, 1, 3], "prices": [5, 6, 7], "clicked": clicked} for clicked in ([3], [], [1], [9], [])]
    files = {"log.jsonl": "".join(json.dumps(row) + "\n" for row in rows)}
    assert [count for text, count in joined(tmp_path, files)[1].items() if "was not shown" in text] == [1]
    with pytest.raises(RankstreamError, match=r"log.jsonl:1: .*'prices' is not as long as the slate"):
        joined(tmp_path, {"log.jsonl": files["log.jsonl"].replace("5, 6, 7", "5, 6", 1)})


def test_missing_users_share_no_history_and_a_search_is_no_action(tmp_path):
    log = "qid,user,item,event\n1,\\N,a,click\n1,\\N,b,impression\n2,\\N,,search\n2,\\N,b,impression\n"
    examples, _ = joined(tmp_path, {"log.csv": log}, 5, rewards={"search": 0})
    assert (shown(examples), examples[1]["shared"]["liked"]) == (["ab", "b"], [])


def test_parquet_with_binary_ids_and_a_list_with_nan(tmp_path):
    rows = {"qid": [1], "item": [uuid.UUID(int=2**127).bytes], "click": [1], "vector": [[1.0, math.nan]]}
    pyarrow.parquet.write_table(pyarrow.table(rows), tmp_path / "log.parquet")
    import_table([tmp_path / "log.parquet"], tmp_path / "data", Columns())
    assert examples_in(tmp_path / "data")[0]["actions"] == [{"id": str(uuid.UUID(int=2**127)), "vector": [1.0, None]}]


def test_many_fields_stay_with_their_rows(tmp_path):
    names, rows = [f"c{at}" for at in range(40)], [(n * 7 % 11, item) for n in range(11) for item in (1, 2, 1)]

    def cells(request, item):
        return {name: request * 1000 + at + item * 100 * (at % 2) for at, name in enumerate(names)}

    lines = (",".join(map(str, (*row, 0, *cells(*row).values()))) + "\n" for row in rows)
    examples, _ = imported(tmp_path, ",".join(["qid", "item", "click", *names]) + "\n" + "".join(lines))
    assert [one["shared"] | action for one in examples for action in one["actions"]] == [
        cells(*row) | {"id": str(row[1])} for row in dict.fromkeys(rows)
    ]
