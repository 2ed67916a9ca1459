"""Sources of candidates, and the stage that chooses among what they find."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream import (
    Action,
    Algorithm,
    Count,
    Embedding,
    FeatureGraph,
    GraphError,
    InvalidMessage,
    Model,
    Ranker,
    Struct,
    explain,
    train,
)
from rankstream.candidates import CoVisited, Listed, Nearest, Popular
from rankstream.features import mean
from rankstream.features.candidates.vector_index import VectorIndex
from rankstream.features.compiler.planner import compile_plan
from rankstream.features.graph.candidates import Found
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.ranking.candidates.selection import Selection
from rankstream.ranking.formats.decoder import decode_map, load
from rankstream.ranking.messages.feedback import Served
from rankstream.ranking.messages.requests import Request, with_columns
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import without_package
from rankstream.ranking.pipeline.runner import THROUGH_SLATE, run
from rankstream.ranking.pipeline.served import served_records
from rankstream.ranking.slate.rules import Filter, Pin
from rankstream.testing import feature_values
from tests.support.pipeline import answers
from tests.support.schemas import catalog_for

IDS = [f"i{number}" for number in range(300)]
REQUEST = {"id": 1, "shared": {"history": ["i2", "i1"]}}


class Visit(Struct, frozen=True):
    history: tuple[str | int, ...] = ()
    offered: tuple[str, ...] = ()
    colour: str | None = None
    trouble: bool = False


def new_graph():
    graph = FeatureGraph(shared=Visit, action=Action)
    return graph, graph.table("items", number=float, colour=str, vector=Embedding(2))


def ranker_of(folder, graph, items, examples=(), **settings):
    """It ranks the lowest number first. The vectors stand on a quarter circle, in the order of the numbers."""
    graph.numerical("number", items[graph.action.id].number)
    model = Model(lambda number: -np.nan_to_num(number), features=["number"])
    algorithm = Algorithm("a", version="1", features=graph, models={"m": model}, **settings)
    (folder / "tables").mkdir()
    rows = (
        {"id": item, "number": n, "colour": ("red", "blue")[n % 2], "vector": [np.cos(n / 200), np.sin(n / 200)]}
        for n, item in enumerate(IDS)
    )
    (folder / "tables/items.jsonl").write_text("\n".join(map(json.dumps, rows)))
    examples = [{"id": "first", "actions": [{"id": "i1"}, {"id": "i2"}]}, *examples]
    (folder / "examples.jsonl").write_text("\n".join(map(json.dumps, examples)))
    return Ranker(algorithm, train(algorithm, folder, folder / "a.zip"))


def clicks(*paths):
    for user, path in enumerate(paths):
        for at, item in enumerate(path):
            shared = {"user": user, "history": path[:at]}
            yield {"id": f"{user}/{at}", "shared": shared, "outcomes": [{"action": item, "event": "Click"}]}


def ids_of(response):
    return [entry.id for entry in response.ranking]


def ask(ranker, top_k=None, **shared):
    response = ranker.rank({"id": 1, "shared": shared, "top_k": top_k})
    assert response.status == "ok", response.error
    return ids_of(response)


@given(
    lists=st.lists(
        st.tuples(st.lists(st.sampled_from([None, *IDS[:40]]), unique=True), st.integers(1, 12)), max_size=3
    ),
    excluded=st.sets(st.sampled_from(IDS[:40])),
    removed=st.sets(st.sampled_from(IDS[:40]), max_size=39),
)
def test_each_source_gives_its_first_actions_that_are_not_left_out(lists, excluded, removed):
    selection = Selection()
    selection.exclude(excluded)
    for number, (ids, size) in enumerate(lists):
        selection.add_source(str(number), Found(ids[:3], np.ones(3), lambda count, ids=ids: ids[:count]), size, 0)
    judged = []
    while unjudged := selection.unjudged():
        judged += unjudged
        selection.judge(unjudged, removed.intersection(unjudged))
    expected = [[one for one in ids if one and one not in excluded | removed][:size] for ids, size in lists]
    assert list(selection.by_source().values()) == expected
    assert sorted(selection.candidates()) == sorted({one for ids in expected for one in ids})
    assert len(judged) == len(set(judged))


ODD_IDS = st.lists(st.sampled_from(["", "a", "a\0", "\0", "é", "\ud800", "a" * 200, *IDS[:20]]), max_size=30)


@given(st.lists(st.tuples(ODD_IDS, ODD_IDS), min_size=1, max_size=4))
def test_an_actions_rank_is_its_first_place_in_the_list_of_its_own_request(requests):
    graph, _ = new_graph()
    graph.numerical("rank", graph.candidates(offered=Listed(graph.shared.offered)).offered.rank)
    evaluator = Evaluator(compile_plan(graph, ["rank"]))
    batch = [
        with_columns(Request(id=1, shared=Visit(offered=tuple(offered)), actions=tuple(map(Action, ids))))
        for offered, ids in requests
    ]
    expected = [offered.index(one) + 1 if one in offered else None for offered, ids in requests for one in ids]
    assert evaluator.evaluate(batch, reader=None).column("rank").objects() == expected


def test_filters_apply_before_the_cut_however_little_they_pass(tmp_path):
    graph, items = new_graph()
    taste = mean(items[graph.shared.history].vector)
    graph.candidates(near=Nearest(taste, items.column("vector"), size=5), exclude=graph.shared.history)
    rules = [Filter(keep=items[graph.action.id].number % 50 == 0)]
    ranker = ranker_of(tmp_path, graph, items, policies=rules)
    assert ask(ranker, history=["i0"]) == ["i50", "i100", "i150", "i200", "i250"]
    assert ask(ranker, history=["unknown"]) == []
    request = {"id": 1, "shared": {"history": ["i0"]}}
    provenance = explain(ranker.algorithm, parameters=ranker.parameters, request=request).report.provenance
    assert "Filter(keep=(items[action.id].number % 50) == 0) removed it" in provenance.why_missing("i7")


def test_a_request_with_actions_keeps_them_and_gets_the_sources_values(tmp_path):
    graph, items = new_graph()
    found = graph.candidates(also=CoVisited(graph.shared.history, event="click"), exclude=graph.shared.history)
    graph.numerical("also", found.also.rank)
    paths = [["i1", "i2"]] * 3 + [["i1", "i3"], ["i8", "i9"]]
    ranker = ranker_of(tmp_path, graph, items, clicks(*paths))
    assert ask(ranker, history=["i1"]) == ["i2", "i3"]
    sent = {"id": 1, "shared": {"history": ["i1"]}, "actions": [{"id": name} for name in ("i9", "i3", "i2", "i1")]}
    assert ids_of(ranker.rank(sent)) == ["i1", "i2", "i3", "i9"]
    assert ranker.rank({"id": 1, "actions": []}).ranking == []
    left_out = [{"id": 2, "shared": {"history": ["i8"]}, "actions": None}, {"id": 3, "shared": {"history": ["i1"]}}]
    assert list(map(ids_of, ranker.rank_many([left_out[0], sent, left_out[1]])))[::2] == [["i9"], ["i2", "i3"]]
    rows = {"also": {"i1": {"actions": ["i2", "i3"], "scores": [2.0, 1.0]}}}
    assert feature_values(graph, "also", sent, tables=rows) == [None, 2, 1, None]


def test_co_visitation_reaches_the_neighbours_of_neighbours_and_weighs_the_latest_most(tmp_path):
    graph, items = new_graph()
    found = graph.candidates(also=CoVisited(graph.shared.history, event="click"), exclude=graph.shared.history)
    graph.numerical("also", found.also.score)
    ranker = ranker_of(tmp_path, graph, items, clicks(["i1", "i2"], ["i2", "i3"], ["i7", "i8"], ["i11", "i12"]))
    assert ask(ranker, history=["i1"]) == ["i2", "i3"]
    assert ranker.audit({"id": 1, "shared": {"history": ["i11", "i7"]}}).actions == ["i8", "i12"]


def test_the_most_popular_are_counted_overall_and_by_group(tmp_path):
    graph, items = new_graph()
    by_colour = Popular(event="click", by=items[graph.action.id].colour, within=graph.shared.colour, size=1)
    graph.candidates(best=Popular(event="click", size=1), of_colour=by_colour)
    ranker = ranker_of(tmp_path, graph, items, clicks(["i5"] * 3, ["i4"] * 2, ["i2", "i7"]))
    assert [ask(ranker, colour=colour) for colour in (None, "red", "green")] == [["i5"], ["i4", "i5"], ["i5"]]
    assert ask(ranker, top_k=3) == ids_of(ranker.rank({"id": 1, "slots": [{}] * 3})) == ["i2", "i4", "i5"]


def test_several_actions_are_pinned_at_their_own_positions(tmp_path):
    graph, items = new_graph()
    pinned = graph.value(graph.shared.offered, name="pinned")(lambda offered: [item or None for item in offered])
    found = graph.candidates(editors=Listed(pinned), again=Listed(graph.shared.history))
    ranker = ranker_of(tmp_path, graph, items, policies=[Pin(position=found.editors.rank)])
    assert ask(ranker, offered=["", "i9", "", "i8"], history=["i3", "i2", "i1", "i8"]) == [
        "i1",
        "i9",
        "i2",
        "i8",
        "i3",
    ]


def test_a_request_that_cannot_be_scored_gets_the_candidates_of_the_sources_that_work(tmp_path):
    graph, items = new_graph()

    @graph.value(graph.shared.trouble)
    def fragile(trouble):
        return [f"i{1 // (not trouble)}"]

    graph.candidates(
        fragile=Listed(fragile), offered=Listed(graph.shared.offered, size=2), exclude=graph.shared.history
    )
    ranker = ranker_of(tmp_path, graph, items, policies=[Filter(drop=items[graph.action.id].number == 8)])
    shared = {"offered": ["i9", "i8", "i7", "i6"], "history": ["i7"]}
    failed, other = ranker.rank_many([{"id": 1, "shared": shared | {"trouble": trouble}} for trouble in (True, False)])
    assert (failed.status, ids_of(failed), ids_of(other)) == ("degraded", ["i9", "i6"], ["i1", "i6", "i9"])
    assert "the source 'fragile' failed" in failed.error.message


@pytest.mark.parametrize("kind", ["AVRO", "PROTOBUF", "JSON"])
def test_a_request_with_a_schema_can_leave_out_its_actions(tmp_path, kind):
    graph, items = new_graph()
    graph.candidates(again=Listed(graph.shared.history))
    ranker = ranker_of(tmp_path, graph, items)
    catalog = catalog_for(kind, ranker.algorithm)
    message = catalog.get(1).write({"id": "r", "shared": {"history": ["i2", "i1"], "offered": [], "trouble": False}})
    (answer,) = answers(ranker.bound, message, schemas=catalog)
    assert [entry["id"] for entry in decode_map(catalog.plain(answer.response, "responses"))["ranking"]] == ["i1", "i2"]


def test_another_versions_counter_gets_its_keys_for_the_candidates(tmp_path):
    graph, items = new_graph()
    graph.candidates(again=Listed(graph.shared.history))
    serving = ranker_of(tmp_path, graph, items).bound
    other = FeatureGraph(shared=Visit, action=Action)
    other.candidates(again=Listed(other.shared.history))
    other.counter(
        "by_end",
        key={"end": other.value(other.action.id, name="end")(lambda item: item[-1])},
        window="1h",
        n=Count("a"),
    )
    batch = run(Batch.of(serving, [serving.program.decoder.convert(REQUEST)]), THROUGH_SLATE)
    batch.states[0].document = load(json.dumps(REQUEST).encode())
    ((_, record),) = served_records(batch, [without_package(Algorithm("a", version="2", features=other))])
    assert Served.from_record(record).keys == {"end": ["1", "2"]}


def test_an_algorithm_with_no_sources_still_needs_actions(tmp_path):
    with pytest.raises(InvalidMessage, match="missing required field `actions`"):
        ranker_of(tmp_path, *new_graph()).rank({"id": 1})


class Needy(Action, frozen=True):
    price: float


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (lambda graph, items: {}, "give from 1 to 20 sources"),
        (lambda graph, items: {"a": graph.shared.history}, "use a source"),
        (lambda graph, items: {"a": Popular(event="click", size=501)}, "from 1 to 500"),
        (lambda graph, items: {"a": Popular(event="click", window="soon")}, "window"),
        (lambda graph, items: {"a": Popular(event="click", by=items[graph.action.id].colour)}, "needs `within`"),
        (lambda graph, items: {"a": Listed(graph.shared.colour)}, "Listed takes lists"),
        (lambda graph, items: {"a": CoVisited(graph.action.id, event="click")}, "depends on an action"),
        (lambda graph, items: {"a": Nearest(graph.shared.colour, items.column("vector"))}, "takes a vector"),
        (lambda graph, items: {"a": Nearest(graph.shared.colour, items.column("colour"))}, "needs an Embedding"),
        (lambda graph, items: {"a": Nearest(graph.shared.colour, items["a"].vector)}, "items.column"),
        (lambda graph, items: {"a": Popular(event="click"), "exclude": items["a"].number}, "exclude takes ids"),
    ],
)
def test_a_mistake_is_named_when_the_graph_is_checked(sources, message):
    def check():
        graph, items = new_graph()
        graph.candidates(**sources(graph, items))
        Algorithm("a", version="1", features=graph).hyperparameters()

    with pytest.raises(GraphError, match=message):
        check()


def test_an_action_that_needs_more_than_an_id_is_refused():
    with pytest.raises(GraphError, match="give its other fields defaults"):
        FeatureGraph(action=Needy).candidates(a=Popular(event="click"))


@given(st.lists(st.tuples(st.integers(0, 15), st.one_of(st.none(), st.integers(0, 150))), max_size=60))
def test_an_index_follows_its_updates_and_survives_saving(changes):
    index, angles = VectorIndex.of(2, [("0", [0.0, 0.0]), ("1", None)]), {}
    for key, angle in changes:
        angles[str(key)] = angle and angle + key / 16
        vector = angle and np.array([np.cos(angles[str(key)] / 50), np.sin(angles[str(key)] / 50)], np.float32)
        index.update([(str(key), vector if angle else None)])
    expected = sorted(filter(angles.get, angles), key=angles.get)
    query = np.array([np.cos(-0.1), np.sin(-0.1)], np.float32)
    assert index.search(query, 20) == expected
    assert VectorIndex.from_bytes(index.to_bytes()).search(query, 20) == index.search(query, 20)


@pytest.mark.parametrize(("size", "length"), [(20_000, 33), (2_100, 256)])
def test_a_large_index_finds_nearly_all_true_neighbours_and_takes_updates(size, length):
    generator = np.random.default_rng(0)
    vectors = (generator.normal(size=(size, 8)) @ generator.normal(size=(8, length))).astype(np.float32)
    index = VectorIndex.of(length, zip(map(str, range(len(vectors))), vectors, strict=True))
    loaded = VectorIndex.from_bytes(index.to_bytes())
    cosines = vectors[:30] @ (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).T
    found = [set(map(int, loaded.search(query, 50))) for query in vectors[:30]]
    assert sum(len(ids.intersection(np.argsort(-row)[:50])) for ids, row in zip(found, cosines, strict=True)) > 1_450
    index.update([("0", None), ("new", vectors[0]), ("1", -vectors[1])])
    assert (index.search(vectors[0], 1), index.search(-vectors[1], 1), index.is_outgrown) == (["new"], ["1"], False)
    assert "0" not in index.search(vectors[0], 100)


def test_an_exclusion_that_is_no_id_degrades_its_request_and_raises_nothing():
    class Browsing(Struct, frozen=True):
        seen: tuple[str, ...] = ()

    graph = FeatureGraph(shared=Browsing, action=Action)

    @graph.value(graph.shared.seen)
    def odd(seen):
        return 1.5

    found = graph.candidates(again=Listed(graph.shared.seen), exclude=odd)
    graph.numerical("rank", found.again.rank)
    bound = without_package(Algorithm("odd", version="1", features=graph))
    (answer,) = answers(bound, {"id": 1, "shared": {"seen": ["a"]}})
    response = decode_map(answer.response)
    assert (response["status"], response["ranking"]) == ("degraded", [])
