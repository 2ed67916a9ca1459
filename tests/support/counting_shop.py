"""Algorithms that share counters, and ways to feed and read those."""

import time

import msgpack

from rankstream import RankstreamError, train
from rankstream.ranking.messages.feedback import Served
from tests.support.servers import wait_until
from tests.support.stock import read_counts

HOUR_MS, DAY_MS = 3_600_000, 86_400_000
SHOP = """
from rankstream import Action, Algorithm, CatBoost, Count, FeatureGraph, Struct

class Visit(Struct, frozen=True):
    user: str | None = None
    query: str | None = None

def ranker(name, *keys, **options):
    graph = FeatureGraph(shared=Visit, action=Action)
    graph.numerical("clicks", graph.counter("clicks", window="1d", n=Count("click"))[graph.action.id].n)
    for key in keys:
        counter = graph.counter(f"by_{key}", key=key, window="30d", n=Count("click"), orders=Count("order"))
        graph.numerical(key, counter[graph.shared[key]].n)
        graph.numerical(f"{key}_orders", counter[graph.shared[key]].orders)
    return Algorithm(name, version="1", features=graph, model=CatBoost("RMSE", iterations=3), **options)

home = ranker("home", "user", join_window={"order": "2d"})
home_with_query = ranker("home", "user", "query", join_window={"order": "2d"})
search = ranker("search", "query")
"""


def now_ms():
    return round(time.time() * 1000)


def respond(cluster, request, time_ms, keys, algorithm="", actions=("i0", "i1")):
    """What a worker tells the counters of one response."""
    value = Served(request, time_ms, list(actions), keys, algorithm).to_record()
    cluster.send(value, topic="events", key=str(request), timestamp=time_ms, flush=False)


def event(cluster, request, time_ms=0, name="click", **fields):
    record = {"action": "i0", "event": name} | ({} if request is None else {"request": request}) | fields
    cluster.send(msgpack.packb(record), topic="feedback", timestamp=time_ms)


def click_on_new_request(cluster, request):
    respond(cluster, request, now_ms(), {"user": "ann"})
    cluster.producer.flush()
    event(cluster, request)


def read(cluster, algorithm, name, key):
    """A counter's row, or else why it cannot be trusted."""
    (table,) = [table for table in algorithm.counter_tables if table.name == name]
    try:
        ((row,),) = read_counts(cluster.counters, {table: [(key, now_ms())]})
    except RankstreamError as error:
        return str(error)
    return cluster.counters.why_stale(table, now_ms()) or row


def await_row(cluster, algorithm, name, key, expected):
    wait_until(
        lambda: read(cluster, algorithm, name, key) == expected, what=lambda: read(cluster, algorithm, name, key)
    )


def await_stale(cluster, algorithm, name, key):
    wait_until(
        lambda: "lacks events" in read(cluster, algorithm, name, key), what=lambda: read(cluster, algorithm, name, key)
    )


def ask(cluster, number, algorithm, **shared):
    request = {
        "id": f"{algorithm} {number}",
        "algorithm": algorithm,
        "shared": shared,
        "actions": [{"id": "i0"}, {"id": "i1"}],
    }
    return cluster.ask(request)[0]


def trained(cluster, source, data, name="p.zip"):
    cluster.run("collect", "--data", data, "--flush")
    return train(source, data, data.parent / name, allow_leaks=True)


def features(ranker, **shared):
    audit = ranker.audit({"id": 0, "shared": shared, "actions": [{"id": "i0"}]})
    return audit.shared | {"clicks": audit.features["clicks"][0]}
