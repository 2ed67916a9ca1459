"""One contract for all stores, then what is particular to Redis."""

import pyarrow.parquet
import pytest

from rankstream import Algorithm, CatBoost, GraphError, Ranker, Unavailable, train
from rankstream.models.packages.package import Package
from rankstream.models.stores import redis as redis_module
from rankstream.models.stores.folder import FolderStore
from rankstream.models.stores.redis import RedisStore
from rankstream.models.stores.url import UrlStore
from tests.features.harness import new_graph, request
from tests.support import toy
from tests.support.servers import wait_until


@pytest.fixture
def package(toy_package):
    return Package(toy_package)


@pytest.fixture
def redis_store(redis_server):
    return RedisStore(redis_server.url, "rank")


@pytest.fixture(params=["folder", "redis"])
def store(request, tmp_path):
    if request.param in ("file", "s3"):
        return UrlStore(tmp_path.as_uri() + "/new" if request.param == "file" else request.getfixturevalue("s3"))
    return FolderStore(tmp_path, "rank") if request.param == "folder" else request.getfixturevalue("redis_store")


@pytest.mark.parametrize("store", ["folder", "redis", "file", "s3"], indirect=True)
def test_what_is_put_can_be_read(store, package):
    assert not store.has(package.id)
    with pytest.raises(Unavailable, match=package.id):
        store.open(package.id)
    store.put(package)
    store.put(package)
    opened = store.open(package.id)
    assert store.has(package.id)
    assert (opened.id, opened.manifest) == (package.id, package.manifest)
    assert opened.read("models/main.cbm") == package.read("models/main.cbm")
    stored = Ranker(toy.SOURCE, opened).audit({"id": 1, "actions": [{"id": key} for key in ("i1", "", "*", "i0")]})
    assert (stored.features["brand"], stored.features["price"]) == (["b1", None, None, "b0"], [47, None, None, 10])


def test_the_lock_excludes_others_until_it_is_released(store):
    with store.lock(0), pytest.raises(Unavailable, match="holds the lock"), store.lock(0):
        pass
    with store.lock(0):
        pass


def test_notes_are_replaced_and_removed_and_kept_apart_by_kind(store):
    for kind, name, content in [("a", "x/..", b"old"), ("a", "x/..", b"new"), ("a", "y", b"gone"), ("a", "y", None)]:
        store.write_note(kind, name, content)
    store.write_note("b", "x/..", b"other")
    assert (store.notes("a"), store.notes("b"), store.notes("c")) == ([b"new"], [b"other"], [])


def test_heartbeats_are_replaced_withdrawn_and_expire(store):
    store.announce("a/..", b"old", 60)
    store.announce("a/..", b"new", 60)
    store.announce("b", b"gone", 60)
    store.announce("b", b"", 0)
    store.announce("c", b"brief", 0.05)
    wait_until(lambda: store.heartbeats() == [b"new"])


def test_a_lost_table_never_passes_for_unknown_keys(redis_server, redis_store, package):
    redis_store.put(package)
    ranker = Ranker(toy.SOURCE, redis_store.open(package.id))
    cached, uncached = ({"id": 1, "actions": [{"id": key}]} for key in ("i1", "i2"))
    ranker.rank(cached)
    redis_server.client.delete(*redis_server.client.keys("rank:table:*"))

    served, degraded = ranker.rank_many([cached, uncached])
    assert (served.status, degraded.status, degraded.error.code) == ("ok", "degraded", "lookup_failed")
    assert not redis_store.has(package.id)
    redis_store.put(package)
    assert ranker.audit(uncached).features["price"] == [toy.price(2)]


def test_a_table_that_is_evicted_while_it_is_written_is_never_served(redis_server, redis_store, package, monkeypatch):
    monkeypatch.setattr(redis_module, "_ROWS_PER_WRITE", 25)
    keys_of, calls = redis_module.keys_of, []

    def evicting(*arguments):
        calls.append(1)
        if len(calls) == 2:
            redis_server.client.flushall()
        return keys_of(*arguments)

    monkeypatch.setattr(redis_module, "keys_of", evicting)
    with pytest.raises(Unavailable, match="short of memory"):
        redis_store.put(package)
    assert redis_server.client.keys() == []


def test_packages_share_a_table_until_the_last_one_goes(redis_server, redis_store, package, toy_package, tmp_path):
    same, other = (Package(toy.repriced(toy_package, tmp_path, m)) for m in (0, 5))
    for one in (package, same, other):
        redis_store.put(one)
    assert len(redis_server.client.keys("rank:table:*")) == 2
    redis_store.retain({same.id})
    assert [redis_store.has(one.id) for one in (package, same, other)] == [False, True, False]
    redis_store.retain(set())
    assert redis_server.client.keys() == []


def test_an_unreachable_redis_is_named_without_its_password(redis_server):
    redis_server.stop()
    store = RedisStore(f"redis://user:hunter2@127.0.0.1:{redis_server.port}", "rank")
    with pytest.raises(Unavailable, match=f"127.0.0.1:{redis_server.port}") as caught:
        store.heartbeats()
    assert "hunter2" not in str(caught.value)


def test_a_cold_request_takes_one_round_trip(redis_server, redis_store, package):
    redis_store.put(package)
    ranker = Ranker(toy.SOURCE, redis_store.open(package.id))
    before = redis_server.client.info("stats")["total_reads_processed"]
    assert ranker.rank(toy.request(1, actions=500, clicked=["i1", "gone"])).status == "ok"
    assert redis_server.client.info("stats")["total_reads_processed"] - before == 2  # One is this INFO.


def test_any_key_or_name_stays_data(redis_server, redis_store, tmp_path):
    keys = ["", " ", "*", "a:b", "{x}", "\r\nFLUSHALL\r\n", "../..", "\x00", "é\u2028", "\\N"]
    graph = new_graph()
    graph.numerical("a\\:{b}", graph.table("items", price=float)[graph.action.id].price)
    data = toy.write_data(tmp_path)
    (data / "tables/items.csv").unlink()
    rows = pyarrow.table({"id": [*keys, "i1"], "price": list(range(len(keys) + 1))})
    pyarrow.parquet.write_table(rows, data / "tables/items.parquet")
    algorithm = Algorithm("a", version="1", features=graph, model=CatBoost(iterations=2))
    package = train(algorithm, data, tmp_path / "p.zip")
    redis_store.put(package)
    audit = Ranker(algorithm, redis_store.open(package.id)).audit(request(*keys))
    assert audit.features == {"a\\:{b}": list(range(len(keys)))}
    assert len(redis_server.client.keys()) == 4


@pytest.mark.parametrize("name", ["../up", "/root", "a/b", "a\\b", "a\n", ".."])
def test_a_name_that_would_become_a_path_is_refused(name):
    with pytest.raises(GraphError):
        new_graph().table(name, price=float)
    with pytest.raises(GraphError):
        new_graph().blob(name, bytes.decode)


def test_s3_with_a_wrong_key_is_an_outage_and_not_an_absent_package(s3, package, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-s3cret")
    with pytest.raises(Unavailable, match=f"cannot use the package store {s3}") as caught:
        UrlStore(s3).has(package.id)
    assert "s3cret" not in str(caught.value)


def test_a_batch_whose_fetch_fails_does_not_fetch_again_for_its_halves(redis_server, redis_store, package):
    redis_store.put(package)
    ranker = Ranker(toy.SOURCE, redis_store.open(package.id))
    redis_server.client.flushall()
    redis_server.client.config_resetstat()
    assert {response.status for response in ranker.rank_many(list(map(toy.request, range(32))))} == {"degraded"}
    assert redis_server.client.info("commandstats")["cmdstat_hmget"]["calls"] == 1
