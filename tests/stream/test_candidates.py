"""Requests with no actions on real servers: live sources, editors, collecting and forgetting."""

import gzip
import json
import time
from itertools import count

import pytest

from rankstream import Client, Ranker, import_log, train
from tests.support import purchases
from tests.support.docs import blocks, shell
from tests.support.http_client import HttpServer
from tests.support.servers import wait_until

LIVE_VECTORS = ('"items", vector', '"items", live=True, vector')


def built(folder, *changes):
    tables = {"items": purchases.write_vectors(folder / "items.jsonl")}
    log = purchases.write_csv(folder / "purchases.csv")
    data = import_log(log, folder / "data", format="interactions", event="purchase", ignore="category", tables=tables)
    code = purchases.write_manual_algorithm(folder / "algorithm.py", *changes)
    train(code, data, folder / "shop.zip", processes=1)
    return code


class Shop:
    def __init__(self, cluster, client):
        self.cluster, self.client, self._ids = cluster, client, count()

    def rank(self, *history, **fields):
        return self.client.rank({"id": next(self._ids), "shared": {"history": history}, **fields})

    def ids(self, *history, **fields):
        response = self.rank(*history, **fields)
        assert response.status == "ok", response.error
        return [entry.id for entry in response.ranking]


def load(cluster, table, text):
    file = cluster.folder / f"{table}.csv"
    file.write_text(text)
    cluster.run("table", "load", table, file)


@pytest.fixture
def shop(bare, tmp_path):
    code = built(tmp_path, LIVE_VECTORS, ("    history:", "    user: str | None = None\n    history:"))
    bare.publish(tmp_path / "shop.zip")
    worker = bare.worker(code)
    wait_until(lambda: bare.run("table", "load", "items", tmp_path / "items.jsonl", ok=None).returncode == 0)
    load(bare, "stock", "sku,units\n" + "".join(f"{item},5\n" for item in [*purchases.ITEMS, "new", "hit", "odd"]))
    worker.ready()
    with Client(bare.settings.brokers, prefix=bare.settings.prefix) as client:
        shop = Shop(bare, client)
        wait_until(lambda: len(shop.ids("sku-40")) > 50)
        yield shop


def test_editors_filter_ban_and_pin_and_new_items_are_found(shop, tmp_path):
    assert shop.ids("sku-0")[0] == "sku-1"
    assert len(shop.ids(top_k=10)) == 10

    shell(blocks("docs/candidates.md", "sh")[1], tmp_path, **shop.cluster.env)
    wait_until(lambda: (ids := shop.ids("sku-0", top_k=10))[1] == "sku-7" and "sku-1" not in ids and len(ids) == 10)
    load(shop.cluster, "bans", "sku,banned\nsku-2,true\n")
    load(shop.cluster, "pins", f"position,item,until\n1,odd,\n4,sku-299,{round(time.time() * 1000) + 12_000}\n")
    wait_until(lambda: (ids := shop.ids("sku-0"))[:2] + ids[3:4] == ["odd", "sku-7", "sku-299"] and "sku-2" not in ids)
    wait_until(lambda: shop.ids("sku-0")[3] != "sku-299")

    assert "new" not in shop.ids("sku-40")
    shop.client.upsert("items", "new", {"vector": purchases.vector_of("sku-40")})
    wait_until(lambda: "new" in shop.ids("sku-40"), 10)
    shop.client.upsert("items", "new", None)
    wait_until(lambda: "new" not in shop.ids("sku-40"), 10)

    shop.client.feedback({"request": shop.rank("sku-100").id, "action": "hit", "event": "purchase"})
    wait_until(lambda: "hit" in shop.ids(), 10)
    (audit,) = shop.cluster.reader("audits").wait_for([shop.rank("sku-100").id])
    assert audit["features"]["also_now_rank"][audit["actions"].index("hit")] <= 5

    shop.cluster.stores.cache.client.flushall()
    wait_until(lambda: (response := shop.rank()).status == "ok" and "hit" in [entry.id for entry in response.ranking])


def test_collected_examples_keep_their_candidates_and_live_sources_equal_the_offline_ones(shop, tmp_path):
    cluster, code, data = shop.cluster, tmp_path / "algorithm.py", tmp_path / "data"
    histories = {}
    for user, item, _ in purchases.rows(25, seed=1):
        request = {"id": f"{user}/{item}", "shared": {"user": user, "history": histories.get(user, [])}, "top_k": 20}
        shop.client.feedback({"request": shop.client.rank(request).id, "action": item, "event": "purchase"})
        histories[user] = [*histories.get(user, []), item]
    shop.client.feedback({"request": None, "action": "hit", "event": "purchase"})
    wait_until(lambda: "hit" in shop.ids(top_k=500), 10)
    time.sleep(2)  # The leaders are published once a second.
    asked = [shop.rank(*history[:2]) for history in histories.values()]
    audits = cluster.reader("audits").wait_for(response.id for response in asked)
    cluster.run("collect", "--data", data, "--flush")

    offline = Ranker(code, tmp_path / "shop.zip", data=data, tables=dict.fromkeys(("bans", "pins"), _no_rows(tmp_path)))
    for audit, history in zip(audits, histories.values(), strict=True):
        again = offline.audit({"id": 1, "timestamp": audit["timestamp"], "shared": {"history": history[:2]}})
        assert (again.actions, again.features["trending_score"]) == (
            audit["actions"],
            audit["features"]["trending_score"],
        )

    def collected():
        lines = (
            line for file in data.glob("examples/*/*.gz") for line in gzip.decompress(file.read_bytes()).splitlines()
        )
        return {example["id"]: example for example in map(json.loads, lines)}

    example = collected()[asked[0].id]
    assert ([action["id"] for action in example["actions"]], example["actions_found"]) == (audits[0]["actions"], True)
    printed = cluster.run("explain", code, "--data", data, "--id", asked[0].id).stdout
    assert "found by" in printed
    assert "is reproduced, and every feature is as it was" in printed
    cluster.run("forget", "user=c3", "--data", data)
    assert "c3" not in {example["shared"].get("user") for example in collected().values()}
    cluster.run("train", code, "--data", data, "-o", tmp_path / "second.zip", "--processes", 1)
    cluster.run("experiment", "start", "shop", "--variant", f"b={tmp_path / 'second.zip'}:50", "--by", "user")
    responses = [shop.client.rank({"id": f"u{n}", "shared": {"user": f"u{n}"}, "top_k": 5}) for n in range(30)]
    assert {(one.variant, one.status, len(one.ranking)) for one in responses} == {("control", "ok", 5), ("b", "ok", 5)}


def _no_rows(folder):
    (folder / "empty.csv").write_text("key,banned,item,until\n")
    return folder / "empty.csv"


def test_a_server_with_no_kafka_keeps_its_live_sources_current(redis_server, tmp_path):
    no_editors = (
        ("policies=policies", "policies=[]"),
        ("editors=Listed(pinned), ", ""),
        (", Pin(position=found.editors.rank)", ""),
    )
    code = built(
        tmp_path, *no_editors, *((f'"{name}", live=True,', f'"{name}",') for name in ("stock", "bans", "pins"))
    )
    with HttpServer(tmp_path, code, "--parameters", tmp_path / "shop.zip", "--redis", redis_server.url) as server:

        def ids():
            response = server.post("/rank", {"id": 1}).json()
            assert response["status"] == "ok", response
            return [entry["id"] for entry in response["ranking"]]

        assert "hit" not in ids()
        assert server.post("/feedback", {"request": None, "action": "hit", "event": "purchase"}).status_code == 202
        wait_until(lambda: "hit" in ids(), 10)
