"""One worker, from the outside."""

import asyncio
import json
import shutil
import subprocess
import urllib.request

import msgpack
import msgspec
import pytest

from rankstream import AsyncClient, Client, InvalidMessage, Ranker, train
from tests.support import toy
from tests.support.cluster import Cluster, decoded, json_lines
from tests.support.servers import RedisServer, free_port, wait_until


@pytest.fixture(scope="module")
def served(brokers, toy_package, tmp_path_factory):
    """Shared by the tests of this file, which is why each uses ids of its own."""
    folder = tmp_path_factory.mktemp("served")
    redis = RedisServer(folder / "redis").start() if RedisServer.available else None
    with Cluster(brokers, redis and redis.url, folder) as cluster:
        cluster.package = cluster.publish(toy_package).state.parameters
        cluster.port = free_port()
        cluster.worker(toy.SOURCE, "--processes", 2, "--http", cluster.port).ready()
        yield cluster
    if redis:
        redis.stop()


def message_of(reader, request_id):
    reader.wait_for([request_id])
    return next(message for message in reader.messages() if decoded(message)["id"] == request_id)


def test_responses_and_audits_equal_offline_ranking(served, toy_package):
    ranker = Ranker(toy.SOURCE, toy_package)
    requests = [toy.request(number) | {"timestamp": toy.START_MS} for number in range(200)]
    responses = served.ask(*requests)
    audits = served.reader("audits").wait_for(range(200))
    for request, response, audit in zip(requests, responses, audits, strict=True):
        attempt = {"attempt": response["attempt"]}
        assert response == msgspec.to_builtins(ranker.rank(request)) | attempt
        assert audit == msgspec.to_builtins(ranker.audit(request)) | attempt
    assert len({response["attempt"] for response in responses}) == 200
    wait_until(lambda: served.lag() == 0)


def test_json_is_answered_in_json_with_its_key_time_and_headers(served):
    headers = [("kafka_correlationId", b"\x00\xff"), ("traceparent", b"00-abc"), ("private", b"x")]
    served.send(json.dumps(toy.request("json")).encode(), key=b"user-1", headers=headers, timestamp=toy.START_MS)
    response = message_of(served.reader("responses"), "json")
    assert (response.key(), response.headers()) == (b"user-1", headers[:2])
    assert json.loads(response.value())["status"] == "ok"
    assert json.loads(message_of(served.reader("audits"), "json").value())["timestamp"] == toy.START_MS


def test_bad_messages_become_dead_letters_and_harm_nobody(served):
    wrong_field = msgpack.packb({"id": "wrong", "actions": [{"id": "a", "relevance": "high"}]})
    bad = [None, b"", b"\xc1", b"[]", b"\x90", b'{"x": ' + b"[" * 50_000, wrong_field]
    served.send(*bad, toy.request("after bad"), partition=0)
    good, wrong = served.reader("responses").wait_for(["after bad", "wrong"])
    assert (good["status"], wrong["status"], wrong["error"]["code"]) == ("ok", "error", "invalid_request")
    assert "$.actions[0].relevance" in wrong["error"]["message"]

    letters = served.reader("dead-letters").wait_for_count(len(bad))
    letters = sorted(letters, key=lambda letter: int(dict(letter.headers())["rankstream.offset"]))
    assert [letter.value() for letter in letters] == bad
    assert all(dict(letter.headers())["rankstream.message"] for letter in letters)
    listed = json_lines(served.run("tail", "dead-letters").stdout)
    assert {(entry["topic"], entry["partition"]) for entry in listed} == {(served.topic("requests"), 0)}
    wait_until(lambda: served.lag() == 0)


def test_a_reply_topic_is_honoured_only_under_the_responses_prefix(served):
    served.create("responses.mine", "other")
    own = [("kafka_replyTopic", served.topic("responses.mine")), ("kafka_replyPartition", (2).to_bytes(4))]
    served.send(toy.request("mine"), headers=own)
    assert message_of(served.reader("responses.mine"), "mine").partition() == 2
    for topic in ("other", "requests", "responses/../other"):
        assert served.ask(toy.request(topic), headers=[("kafka_replyTopic", served.topic(topic))])[0]["status"] == "ok"
    assert served.reader("other").messages() == []


def test_an_undeliverable_response_becomes_a_short_answer(served):
    served.send(toy.request("no partition"), headers=[("kafka_replyPartition", (999).to_bytes(4))])
    served.send(toy.request("no topic"), headers=[("kafka_replyTopic", served.topic("responses.absent"))])
    served.send({"id": "too large", "actions": [{"id": "a"}]}, key="k" * 999_850)
    answers = served.reader("responses").wait_for(["no partition", "no topic", "too large"])
    assert [answer["error"]["code"] for answer in answers] == ["undeliverable", "undeliverable", "too_large"]
    wait_until(lambda: served.lag() == 0)


def test_the_client_matches_responses_to_concurrent_requests_with_one_id(served):
    with Client(served.settings.brokers, prefix=served.settings.prefix) as client:
        sent = [client.submit(toy.request("same", actions=count)) for count in range(30)]
        assert [len(future.result(30).ranking) for future in sent] == list(range(30))
        assert client.rank(toy.request("sync")).parameters == served.package
        with pytest.raises(InvalidMessage):
            client.rank({"actions": []})


def test_the_asyncio_client(served):
    async def ask():
        async with AsyncClient(served.settings.brokers, prefix=served.settings.prefix) as client:
            return await asyncio.gather(*(client.rank(toy.request(f"async {number}")) for number in range(20)))

    assert [(one.id, one.status) for one in asyncio.run(ask())] == [(f"async {n}", "ok") for n in range(20)]


def test_send_prints_what_rank_prints(served, toy_package, tmp_path):
    file = toy.write_lines(tmp_path / "requests.jsonl", (toy.request(f"send {number}") for number in range(300)))
    sent = json_lines(served.run("send", file).stdout)
    ranked = json_lines(served.run("rank", toy.SOURCE, "--parameters", toy_package, stdin=file.read_text()).stdout)
    assert [one | {"attempt": ""} for one in sent] == [one | {"attempt": ""} for one in ranked]
    assert len(sent) == 300
    failed = served.run("send", stdin='not json\n\n{"id": "fine", "actions": []}\n', ok=False)
    assert failed.stderr.startswith("-:1: ")
    assert [one["id"] for one in json_lines(failed.stdout)] == ["fine"]


def test_status_and_health(served):
    status = json.loads(served.run("status", "--json").stdout)
    assert [entry["parameters"] for entry in status["published"] + status["workers"][0]["serving"]] == [
        served.package
    ] * 2
    assert served.run("status").stdout.count(served.package) == 2
    for path in ("healthz", "readyz"):
        assert urllib.request.urlopen(f"http://127.0.0.1:{served.port}/{path}").status == 200


def test_a_client_with_no_worker_times_out(cluster):
    cluster.create("requests", "responses")
    with Client(cluster.settings.brokers, prefix=cluster.settings.prefix) as client, pytest.raises(TimeoutError):
        client.rank(toy.request(1), timeout_s=0.1)


def test_several_algorithms_share_a_worker_and_an_unpublished_one_is_degraded(cluster, toy_package, toy_data, tmp_path):
    other = toy.variant(tmp_path, ('"toy"', '"other"'))
    cluster.publish(toy_package)
    worker = cluster.worker(toy.SOURCE, other).ready()
    ranked, waiting = cluster.ask(toy.request(1) | {"algorithm": "toy"}, toy.request(2) | {"algorithm": "other"})
    assert (ranked["status"], waiting["status"], waiting["error"]["code"]) == ("ok", "degraded", "no_parameters")
    assert waiting["ranking"] == [{"id": action["id"], "score": None} for action in toy.request(2)["actions"]]
    assert cluster.reader("audits").wait_for([2])[0]["actions"] == [entry["id"] for entry in waiting["ranking"]]

    package = train(other, toy_data, tmp_path / "other.zip")
    cluster.publish(tmp_path / "other.zip")
    assert cluster.ask(toy.request(3) | {"algorithm": "other"})[0]["parameters"] == package.id
    assert worker.stop() == 0


def test_with_parallelism_off_features_run_in_the_worker_s_own_process(cluster, toy_data, tmp_path):
    source = toy.variant(
        tmp_path,
        ("features=graph,", 'features=graph, hyperparameters={"parallel": False},'),
        ("    return 1\n", '    return os.getpid() if trouble == "pid" else 1\n'),
    )
    train(source, toy_data, tmp_path / "p.zip")
    cluster.publish(tmp_path / "p.zip")
    worker = cluster.worker(source, env={"RANKSTREAM_PROCESSES": ""}).ready()
    cluster.ask(toy.request(1, trouble="pid"))
    assert cluster.reader("audits").wait_for([1])[0]["shared"]["fragile"] == worker.process.pid


def test_a_large_audit_is_split_and_tail_joins_it(cluster, toy_data, tmp_path):
    more = 'for n in range(100):\n    graph.numerical(("f", n), graph.action.relevance)\nalgorithm = '
    source = toy.variant(tmp_path, ("algorithm = ", more))
    train(source, toy_data, tmp_path / "p.zip")
    cluster.publish(tmp_path / "p.zip")
    cluster.worker(source).ready()
    request = toy.request(1, actions=2_000)
    assert len(cluster.ask(request)[0]["ranking"]) == 2_000
    parts = cluster.reader("audits").wait_for([1])[0]["parts"]
    assert len(cluster.reader("audits").wait_for_count(parts)) == parts > 1
    (audit,) = json_lines(cluster.run("tail", "audits").stdout)
    assert audit["features"]["f_99"] == [action["relevance"] for action in request["actions"]]


def test_load_sends_at_its_rate_under_new_ids_and_fails_unless_all_are_ok(served, tmp_path):
    file = toy.write_lines(tmp_path / "requests.jsonl", [toy.example(1), toy.request(2, trouble="divide")])
    result = json.loads(served.run("load", file, "--rate", 200, "--duration", 0.5, "--json", ok=False).stdout)
    assert (result["sent"], result["statuses"]) == (100, {"ok": 50, "degraded": 50})
    assert list(result["latency_ms"].values()) == sorted(result["latency_ms"].values())
    wait_until(lambda: sum(str(one).startswith("load-") for one in served.reader("responses").by_id()) == 100)


def test_load_counts_a_request_with_no_answer_for_all_the_time_that_it_waited(cluster, tmp_path):
    cluster.create("requests", "responses")
    file = toy.write_lines(tmp_path / "requests.jsonl", [toy.request(1)])
    result = json.loads(cluster.run("load", file, "--rate", 10, "--timeout", 0.5, "--json", ok=False).stdout)
    assert result["statuses"] == {"unanswered": 1}
    assert result["latency_ms"]["p50"] >= 500


def test_a_header_name_that_is_not_utf_8_harms_nobody(served):
    kcat = shutil.which("kcat") or pytest.skip("needs kcat")
    served.ask(*(toy.request(f"warm {number}") for number in range(100)))  # Warm code takes another path.
    for value in (toy.request("odd header"), {"id": "odd and bad"}):
        command = [kcat, "-b", served.settings.brokers, "-P", "-t", served.topic("requests"), "-H", b"caf\xe9=1"]
        subprocess.run(command, input=json.dumps(value).encode(), check=True)
    assert served.statuses(["odd header", "odd and bad"]) == ["ok", "invalid_request"]
