"""What is particular to Redis and to S3. `tests/contracts` has what holds for every store."""

import io

import pyarrow.parquet
import pytest

from rankstream import Algorithm, CatBoost, GraphError, Ranker, Unavailable, train
from rankstream.models.packages.package import Package
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.stores.url import UrlStore
from tests.features.harness import new_graph, request
from tests.support import toy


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


def test_a_table_that_is_evicted_while_it_is_written_is_never_served(redis_server, redis_store, toy_package):
    class Evicting(io.BytesIO):
        def read(self, *size):
            redis_server.client.flushall()
            return super().read(*size)

    class EvictedPackage(Package):
        def open(self, member):
            return Evicting(super().open(member).read())

    with pytest.raises(Unavailable, match=r"dropped rank:table:.* short of memory"):
        redis_store.put(EvictedPackage(toy_package))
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
