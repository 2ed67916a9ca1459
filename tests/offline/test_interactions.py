"""Logs with no slates: their import, `init`, training that cannot see an example's own outcome, and backtests."""

import gzip
import json
import random
from collections import Counter

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rankstream
from rankstream import Action, Algorithm, FeatureGraph, RankstreamError, Struct, backtest, dataset, import_log
from rankstream.candidates import CoVisited, Nearest, Popular
from rankstream.features import mean
from rankstream.features.columns.types import ANY
from rankstream.features.graph.counters import Leaderboard
from rankstream.offline.materialize.leader_history import LeaderHistory
from rankstream.offline.metrics import Rankings
from rankstream.ranking.goldens.records import read_goldens
from tests.support import purchases, toy
from tests.support.cluster import json_lines, run
from tests.support.docs import blocks, shell


def imported(tmp_path, text, **options):
    (tmp_path / "log.csv").write_text(text)
    result = import_log(tmp_path / "log.csv", tmp_path / "data", format="interactions", **options)
    with gzip.open(tmp_path / "data/examples.jsonl.gz") as lines:
        return result, list(map(json.loads, lines))


def brief(examples):
    return [(one["shared"]["user"], *one["shared"]["history"], one["outcomes"][0]["action"]) for one in examples]


def test_rows_are_ordered_by_time_and_a_history_has_only_the_past(tmp_path):
    text = """Order Date;Customer;SKU;Brand;Quantity
    03.01.2026;ann;c;x;1
    01.01.2026;ann;a;x;2
    02.01.2026;;a;x;1
    01.01.2026;ann;007;y;1
    """.replace("    ", "")
    result, examples = imported(tmp_path, text, event="purchase")
    assert brief(examples) == [("ann", "a"), ("ann", "a", "007"), (None, "a"), ("ann", "a", "007", "c")]
    assert {one["outcomes"][0]["event"] for one in examples} == {"purchase"}
    assert (result.columns["Order Date"], result.columns["Quantity"][:8]) == ("time", "left out")
    table = pandas.read_parquet(tmp_path / "data/tables/items.parquet")
    assert table.to_numpy().tolist() == [["007", "y"], ["a", "x"], ["c", "x"]]


def test_a_guests_order_stands_in_for_the_user(tmp_path):
    _, examples = imported(tmp_path, "order_id,customer,sku\n1,,a\n1,,b\n2,ann,c\n3,ann,d\n")
    assert brief(examples) == [("guest 1", "a"), ("ann", "c"), ("guest 1", "a", "b"), ("ann", "c", "d")]


def test_with_no_times_each_users_last_items_come_last(tmp_path):
    result, examples = imported(tmp_path, "session_id,item_id\n1,a\n1,b\n1,c\n2,d\n2,e\n", history=1)
    assert brief(examples) == [("1", "a"), ("1", "a", "b"), ("2", "d"), ("1", "b", "c"), ("2", "d", "e")]
    assert result.counts["examples before the users' last items"] == 3


def test_low_ratings_are_dislikes_and_worthless_events_are_left_out(tmp_path):
    _, (first, second) = imported(tmp_path, "userId,movieId,rating\n1,a,4\n1,b,3.5\n1,c,0.5\n1,d,5\n")
    assert (first["outcomes"], second["shared"]) == (
        [{"action": "a", "event": "like"}],
        {"user": "1", "history": ["a"], "disliked": ["b", "c"]},
    )
    _, (only,) = imported(tmp_path, "user,item,event\n1,a,View\n1,b,BUY\n", reward={"view": 0, "buy": 5})
    assert (only["shared"]["history"], only["outcomes"]) == ([], [{"action": "b", "event": "buy", "value": 5}])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("who,item\n1,a\n", "which column is the user"),
        ("user,item,sku\n1,a,b\n", "the action could be"),
        ("user,item\n1,a\n2,\n", "log.csv:3"),
        ("user,item,time\n1,a,2026-01-01\n2,b,soon\n", "log.csv:3"),
        ("user,item,paid_at\n1,a,2026-01-01\n2,b,soon\n3,c,2026-01-02\n", "log.csv:3: 'soon'"),
        ("user,item,paid_at\n1,a,46328.6\n2,b,46329\n", "log.csv:2: .* serial number"),
        ("user;item;date\n1;a;46328,6\n2;b;46329\n", "log.csv:2: .* serial number"),
        ("user,item,created_at,paid_at\n1,a,2026-01-01,2026-01-02\n", "the time could be"),
        ("user,item\n", "no rows"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(RankstreamError, match=message):
        imported(tmp_path, text)


class Visit(Struct, frozen=True):
    history: tuple[str, ...] = ()


class NamedVisit(Visit, frozen=True):
    user: str | None = None


@pytest.mark.parametrize("is_timed", [True, False])
def test_no_source_holds_an_examples_own_outcome(tmp_path, is_timed):
    """Each user has items that nobody else has, so only a source that has seen that user can find one."""
    rows = [
        (f"u{user}", item, 1_800_000_000_000 + user * 10_000 + at * 1_000)
        for user in range(120)
        for at, item in enumerate(["shared", "next", f"own{user}a", f"own{user}b", f"own{user}c"])
    ]
    frame = pandas.DataFrame(rows, columns=["user", "item", "time"])
    data = import_log(frame, tmp_path, format="interactions", ignore=[] if is_timed else "time")
    graph = FeatureGraph(shared=Visit, action=Action)
    vectors = graph.item_vectors("vectors", user="user", event="click", size=4)
    sources = {
        "also": CoVisited(graph.shared.history, event="click", size=500),
        "best": Popular(event="click", size=500),
        "near": Nearest(mean(vectors[graph.shared.history].vector), vectors.column("vector"), size=500),
    }
    if is_timed:
        sources["also_now"] = CoVisited(graph.shared.history, event="click", window="1d", size=500)
        sources["trending"] = Popular(event="click", window="1d", size=500)
    found = graph.candidates(**sources)
    for name in sources:
        graph.numerical(name, found[name].rank)
    learnt_from = dataset(Algorithm("a", version="1", features=graph), data)
    assert set(learnt_from.actions[learnt_from.labels > 0]) == {"shared", "next"}
    assert Counter(learnt_from.requests).most_common(1)[0][1] == 41
    assert not np.isnan(learnt_from.to_arrow().to_pandas()[list(sources)]).all().any()


def test_folds_follow_the_user_and_a_log_that_cannot_be_divided_is_refused(tmp_path):
    examples = (
        {
            "id": at,
            "shared": {"member": user, "history": [f"{user}a"][:at]},
            "outcomes": [{"action": f"{user}{end}", "event": "e"}],
        }
        for user in range(40)
        for at, end in enumerate("ab")
    )
    toy.write_lines(tmp_path / "examples.jsonl", examples)
    graph = FeatureGraph(shared=Visit, action=Action)
    vectors = graph.item_vectors("vectors", user="member", event="e", size=2)
    graph.numerical(
        "near",
        graph.candidates(near=Nearest(mean(vectors[graph.shared.history].vector), vectors.column("vector"))).near.rank,
    )
    with pytest.raises(RankstreamError, match="none whose outcome a source finds"):
        dataset(Algorithm("a", version="1", features=graph), tmp_path)
    graph = FeatureGraph(shared=Visit, action=Action)
    graph.numerical("also", graph.candidates(also=CoVisited(graph.shared.history, event="e")).also.rank)
    with pytest.raises(RankstreamError, match=r"example 2 of .* no time and no shared\.user"):
        dataset(Algorithm("a", version="1", features=graph), tmp_path)


def test_a_backtest_tests_one_kind_of_example_and_nothing_that_only_the_same_order_reveals(tmp_path):
    """Each customer has one order, of one of 100 sets of three items, so nothing can be known before it."""
    generator, start_ms = random.Random(0), 1_800_000_000_000
    rows = [
        (user, f"{kit}{part}", start_ms + user * 1_000)
        for user in range(700)
        for kit in [generator.randrange(100)]
        for part in "abc"
    ]
    data = import_log(
        pandas.DataFrame(rows, columns=["user", "item", "time"]), tmp_path / "data", format="interactions"
    )
    run("init", tmp_path, "--from", data.path)
    options = {"windows": 1, "processes": 1, "hyperparameters": {"model.iterations": 20}}
    result = backtest(tmp_path / "algorithm.py", data, **options).report
    assert (result.requests, result.left_out) == (70, 0)
    assert result.results[-1].metrics["hit@10"] < 0.3

    slate = {"actions": [{"id": "1a"}, {"id": "2a"}], "outcomes": [{"action": "2a", "event": "click"}]}
    toy.write_lines(
        data.path / "examples2.jsonl", ({"id": -n, "timestamp": start_ms + 10**6 + n} | slate for n in range(30))
    )
    result = backtest(tmp_path / "algorithm.py", data, **options).report
    assert (result.requests, result.results[0].name, "hit@10" in result.metrics) == (30, "shown order", False)


def test_no_golden_request_has_a_real_users_leaders(tmp_path):
    rows = [
        (user, f"{user}{end}", 1_800_000_000_000 + user * 100 + at)
        for user in range(60)
        for at, end in enumerate("abcdefab")
    ]
    data = import_log(pandas.DataFrame(rows, columns=["user", "item", "time"]), tmp_path, format="interactions")
    graph = FeatureGraph(shared=NamedVisit, action=Action)
    graph.numerical("own", graph.candidates(own=Popular(event="click", window="1d", by=graph.shared.user)).own.rank)
    package = rankstream.train(Algorithm("a", version="1", features=graph), data, tmp_path / "a.zip", allow_leaks=True)
    readings = (reading for golden in read_goldens(package) for reading in golden.inputs.get("counters", {}).values())
    owners = [{action[:-1] for action in row[: len(row) // 2]} for reading in readings for row in reading["rows"]]
    assert owners
    assert max(map(len, owners)) > 1


def test_the_manuals_commands_go_from_purchases_to_a_ranking(tmp_path):
    purchases.write_csv(tmp_path / "purchases.csv")
    commands = blocks("docs/candidates.md", "sh")[0].replace("--data data\n", "--data data --windows 1 --json\n", 1)
    printed = shell(commands.replace("--data data ", "--data data --processes 1 ", 2), tmp_path)
    assert "so the history is excluded" in printed
    report, response = json_lines("\n".join(line for line in printed.splitlines() if line.startswith("{")))
    popularity, ours = (result["metrics"] for result in report["results"])
    assert popularity["hit@10"] < 0.1 < 0.6 < ours["hit@10"] <= ours["recall"] >= ours["recall of also"] > 0.5
    assert (response["status"], response["ranking"][0]["id"]) == ("ok", "sku-3")
    assert {"sku-1", "sku-2"}.isdisjoint(entry["id"] for entry in response["ranking"])
    shell("python -m pytest -q -p no:cacheprovider shop", tmp_path)


def test_init_sees_that_people_come_back_and_uses_the_items_table(tmp_path):
    generator = random.Random(0)
    rows = [(user, generator.choice([item, "sku-0"])) for user, item, _ in purchases.rows(100)]
    items = pandas.DataFrame({"sku": purchases.ITEMS, "price": np.linspace(1.5, 9, 300), 'a "b"': ["x", "y"] * 150})
    items["vector"] = list(map(purchases.vector_of, purchases.ITEMS))
    frame = pandas.DataFrame(rows, columns=["user", "sku"]).assign(
        event=lambda rows: np.where(rows.index % 4, "a b", "c")
    )
    import_log(frame, tmp_path / "data", format="interactions", tables={"items": items})
    assert "so the history is a source" in run("init", tmp_path, "--from", tmp_path / "data").stdout
    settings = {"model.iterations": 20}
    package = rankstream.train(
        tmp_path / "algorithm.py", tmp_path / "data", tmp_path / "a.zip", hyperparameters=settings
    )
    request = {"id": 1, "shared": {"history": ["sku-0", "sku-40"]}}
    provenance = rankstream.explain(tmp_path / "algorithm.py", parameters=package, request=request).report.provenance
    assert list(provenance.by_source) == ["also", "also_c", "next", "best", "near_vector", "again"]
    assert "again" in provenance.sources_of("sku-40")
    assert provenance.why_missing("nothing") == "No source found nothing."


def test_an_algorithm_with_no_sources_is_told_what_such_a_log_needs(tmp_path):
    imported(tmp_path, "user,item\n1,a\n")
    graph = FeatureGraph(action=Action)
    graph.categorical("item", graph.action.id)
    with pytest.raises(RankstreamError, match=r"needs `graph\.candidates`"):
        rankstream.train(Algorithm("a", version="1", features=graph), tmp_path / "data", tmp_path / "a.zip")


def test_a_backtest_agrees_with_ranking_each_held_out_item(tmp_path):
    frame = pandas.DataFrame(purchases.rows(), columns=["user", "item", "time"]).drop(columns="time")
    data = import_log(frame, tmp_path / "all", format="interactions")
    run("init", tmp_path, "--from", data.path)
    code, held_out = tmp_path / "algorithm.py", data.counts["examples before the users' last items"]
    code.write_text(code.read_text().replace("iterations=300", "iterations=20").replace("size=100", "size=3"))
    measured = backtest(code, data, test_from=held_out, processes=1).report.results[-1].metrics
    earlier = import_log(frame[frame.duplicated("user", keep="last")], tmp_path / "earlier", format="interactions")
    ranker = rankstream.Ranker(code, rankstream.train(code, earlier, tmp_path / "a.zip", processes=1))
    ranks = []
    for *history, following in frame.groupby("user")["item"].agg(list):
        ids = [entry.id for entry in ranker.rank({"id": 1, "shared": {"history": history}}).ranking]
        ranks.append(ids.index(following) + 1 if following in ids else np.inf)
    assert measured["recall"] == pytest.approx(np.mean(np.isfinite(ranks)))
    assert measured["recall"] < 1
    assert measured["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)), abs=0.04)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=8), st.integers(1, 8))
def test_an_outcome_that_was_not_found_is_a_miss(actions, k):
    gains, is_found = np.array(actions).T
    scores = np.where(is_found, -np.arange(len(actions)), np.nan)
    rankings = Rankings(gains.astype(float), scores, np.zeros(len(actions)), whole_catalogue=True)
    ranks = np.flatnonzero(gains[is_found]) + 1
    best = (1 / np.log2(np.arange(min(k, gains.sum())) + 2)).sum()
    measured = [*rankings.hit_rate(k), *rankings.reciprocal_rank(), *rankings.ndcg(k)]
    if gains.any():
        first = ranks.min(initial=10**9)
        assert measured == pytest.approx(
            [float(first <= k), 1 / first, (1 / np.log2(ranks[ranks <= k] + 1)).sum() / best], abs=1e-8
        )
    else:
        assert np.isnan(measured).all()


@given(
    st.lists(st.tuples(st.sampled_from("xy"), st.sampled_from("abcd"), st.integers(0, 300)), max_size=40),
    st.lists(st.lists(st.tuples(st.sampled_from("xyz"), st.integers(0, 400)), min_size=1), max_size=3),
)
def test_a_leaderboard_as_of_any_time_equals_a_count_of_its_window(events, batches):
    table = Leaderboard("t", {"leaders": ANY}, ("group", "action"), "", {}, 60, 0, ("click",), None)
    keys = list(dict.fromkeys(event[:2] for event in events))
    codes, times_ms = [keys.index(event[:2]) for event in events], [event[2] for event in events]
    history = LeaderHistory(table, keys, np.array(codes, int), np.array(times_ms, int))
    for asked in batches:
        groups, moments = zip(*asked, strict=True)
        for row, (group, now) in zip(history.rows(groups, np.array(moments)), asked, strict=True):
            counts = Counter(action for of, action, at in events if of == group and now - 60 < at <= now)
            leaders = sorted(counts, key=lambda action: (-counts[action], action))
            assert row == (*leaders, *map(counts.get, leaders))
