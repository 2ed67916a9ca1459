"""Actions whose ids have a type of the algorithm's own. Messages name them by their text all the same."""

import datetime
import enum
import uuid

import msgspec
import pytest
from msgspec import Struct

from rankstream import Action, Algorithm, CatBoost, Count, FeatureGraph, Ranker, train
from rankstream.offline.data.log import Log
from rankstream.offline.debugging.explanation import explain
from rankstream.policies import Pin
from rankstream.ranking.messages.feedback import Served
from rankstream.ranking.pipeline.binding import without_package
from tests.support import pipeline, toy


class Banner(enum.Enum):
    SALE = "sale"
    NEW = "new"


class Visit(Struct, frozen=True):
    user: str = "u"


IDS = {
    uuid.UUID: [str(uuid.UUID(int=7)), str(uuid.UUID(int=8))],
    Banner: ["sale", "new"],
    datetime.datetime: ["2026-01-01T10:00:00Z", "2026-01-02T10:00:00Z"],
    float: [1, 2],
}


def graph_with(id_type):
    fields = [("id", id_type), ("size", float, 1.0)]
    graph = FeatureGraph(shared=Visit, action=msgspec.defstruct("Offer", fields, bases=(Action,), frozen=True))
    graph.numerical("size", graph.action.size)
    return graph


def request_of(ids, number=0):
    actions = [{"id": action, "size": size} for size, action in enumerate(ids)]
    return {"id": number, "timestamp": toy.START_MS + number, "actions": actions}


def trained(graph, ids, folder, **options):
    clicks = [{"action": ids[1], "event": "click"}]
    data = toy.write_data(folder, [request_of(ids, number) | {"outcomes": clicks} for number in range(30)])
    algorithm = Algorithm("ids", version="1", features=graph, model=CatBoost("Logloss", iterations=2), **options)
    train(algorithm, data, folder / "p.zip", allow_leaks=True)
    return Ranker(algorithm, folder / "p.zip")


@pytest.mark.parametrize("id_type", IDS)
def test_a_response_is_recorded_with_the_ids_that_were_sent(id_type):
    graph = graph_with(id_type)
    visits = graph.counter("visits", key=graph.shared.user, window="1h", clicks=Count("click"))
    graph.numerical("clicks", visits[graph.shared.user].clicks)
    bound = without_package(Algorithm("ids", version="1", features=graph))
    (answer,) = pipeline.answers(bound, request_of(IDS[id_type]))
    assert Served.from_record(answer.served[1]).actions == list(map(str, IDS[id_type]))


@pytest.mark.parametrize("id_type", IDS)
def test_outcomes_and_rules_find_their_actions(id_type, tmp_path):
    graph, ids = graph_with(id_type), IDS[id_type]
    visits = graph.log_table("visits", key=graph.shared.user, clicks=Count("click"))
    graph.numerical("clicks", visits[graph.shared.user].clicks)
    ranker = trained(graph, ids, tmp_path, policies=[Pin(action=ids[0], position=1)])
    assert ranker.audit(request_of(ids)).shared["clicks"] == 30
    assert msgspec.to_builtins([entry.id for entry in ranker.rank(request_of(ids)).ranking]) == ids


@pytest.mark.parametrize("id_type", [uuid.UUID, Banner])
def test_an_id_is_a_key(id_type, tmp_path):
    graph, ids = graph_with(id_type), IDS[id_type]
    reception = graph.log_table("reception", key=graph.action.id, clicks=Count("click"))
    graph.numerical("clicks", reception[graph.action.id].clicks)
    assert trained(graph, ids, tmp_path).audit(request_of(ids)).features["clicks"] == [None, 30]


def test_a_pin_and_an_explanation_take_a_member_of_an_enum(tmp_path):
    ids = IDS[Banner]
    ranker = trained(graph_with(Banner), ids, tmp_path, policies=[Pin(action=Banner.SALE, position=1)])
    response = ranker.rank(request_of(ids))
    assert [entry.id for entry in response.ranking] == [Banner.SALE, Banner.NEW]
    ranking = [{"id": action} for action in ids]
    logged = request_of(ids) | {"ranking": ranking, "parameters": response.parameters, "status": "ok"}
    (entry,) = Log(toy.write_lines(tmp_path / "logged.jsonl", [logged])).entries()
    explanation = explain(ranker.bound, entry, None)
    assert [action.id for action in explanation.actions] == ids
    assert explanation.replay.same_ranking
