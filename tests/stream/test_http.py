import json
import subprocess
import sys
from pathlib import Path

import msgpack
import pytest
import requests

from rankstream import Ranker
from rankstream.offline.data.log import Log
from rankstream.stream.http.server import AccessControl
from tests.support import toy
from tests.support.cluster import json_lines, run
from tests.support.http_client import HttpClient, HttpServer
from tests.support.servers import free_port, wait_until

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def server(tmp_path_factory, toy_package):
    folder = tmp_path_factory.mktemp("http")
    with HttpServer(folder, toy.SOURCE, "--parameters", toy_package, "--audit-file", folder / "audits") as server:
        server.audits = folder / "audits"
        yield server


def test_http_kafka_and_rank_agree_and_http_is_audited_and_collected(cluster, toy_package, tmp_path):
    cluster.publish(toy_package)
    http = HttpClient(free_port())
    worker = cluster.worker(toy.SOURCE, "--http", http.port).ready()
    asked = [toy.request(number) for number in range(20)]
    by_kafka = cluster.ask(*(request | {"id": f"k{request['id']}"} for request in asked))
    by_json = [http.post("/rank", request).json() for request in asked[:10]]
    packed = [http.post("/rank", msgpack.packb(request)) for request in asked[10:]]
    assert {one.headers["Content-Type"] for one in packed} == {"application/msgpack"}
    offline = json_lines(
        run("rank", toy.SOURCE, "--parameters", toy_package, stdin="\n".join(map(json.dumps, asked))).stdout
    )
    rankings = [
        [one["ranking"] for one in own]
        for own in (by_kafka, by_json + [msgpack.unpackb(one.content) for one in packed], offline)
    ]
    assert rankings[0] == rankings[1] == rankings[2]

    click = {"request": 3, "action": by_json[3]["ranking"][0]["id"], "event": "click"}
    assert [http.post("/feedback", body).status_code for body in (click, {"request": 3})] == [202, 400]
    assert worker.stop() == 0
    assert cluster.reader("audits").wait_for([3])[0]["attempt"] == by_json[3]["attempt"]
    assert json.loads(cluster.run("collect", "-o", tmp_path / "data", "--flush", "--json").stdout) == {
        "examples": 40,
        "outcomes": 1,
    }
    assert len(list(Log(tmp_path / "data").entries())) == 40


@pytest.mark.parametrize(
    ("path", "body", "status", "text"),
    [
        ("/rank", toy.request(1, trouble="divide"), 200, "feature_failed"),
        ("/rank", {"id": 1}, 400, "missing required field `actions`"),
        ("/rank", b"", 400, "empty"),
        ("/rank", b"\xc1", 400, "invalid_request"),
        ("/rank", {"id": 1, "actions": [], "algorithm": "other"}, 404, "serves toy"),
        ("/rank", {"id": 1, "actions": [{"id": "a"}] * 2}, 409, "used twice"),
        ("/rank", b" " * (8 * 2**20 + 1), 413, "the limit is 8388608"),
        ("/predict/main", {"relevance": "high"}, 400, "`$.relevance`"),
        ("/predict/main", {"shared": {"trouble": "divide"}}, 409, "fragile"),
        ("/predict/mian", {}, 404, "did you mean 'main'"),
        ("/feedback", {"request": 1, "action": "a", "event": "click"}, 409, "no algorithm here has one"),
        ("/models", {}, 405, "method_not_allowed"),
        ("/parameters", {}, 404, "not_found"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_status_codes(server, path, body, status, text):
    response = server.post(path, body)
    assert (response.status_code, text in response.text, "error" in response.json()) == (status, True, True)


def test_a_prediction_is_the_score_that_a_ranking_gives(server, toy_package):
    request = toy.request("predicted")
    score = Ranker(toy.SOURCE, toy_package).audit(request).scores[2]
    answer = server.post("/predict/main", request["actions"][2] | {"shared": request["shared"]}).json()
    assert (answer["score"], answer["meaning"]) == (score, "regression")
    server.post("/rank", msgpack.packb(request))
    assert (
        wait_until(lambda: [one for one in json_lines(server.audits.read_text()) if one["id"] == "predicted"])[0][
            "scores"
        ][2]
        == score
    )


def test_another_site_s_page_cannot_reach_it(server):
    headers = [{"Host": "evil.example"}, {"Origin": "http://evil.example"}, {"Host": f"localhost:{server.port}"}]
    assert [server.get("/models", headers=own).status_code for own in headers] == [403, 403, 200]


def test_beyond_loopback_it_needs_a_token(toy_package, tmp_path):
    command = ["serve", toy.SOURCE, "--no-kafka", "--parameters", toy_package, "--http", f"0.0.0.0:{free_port()}"]
    assert "needs a bearer token" in run(*command, ok=False).stderr
    assert [AccessControl(host, None).needs_token for host in ("0.0.0.0", "::", "127.0.0.1", "::1")] == [
        True,
        True,
        False,
        False,
    ]
    with HttpServer(
        tmp_path, toy.SOURCE, "--parameters", toy_package, environment={"RANKSTREAM_HTTP_TOKEN": "s3cret"}
    ) as server:
        given = ["", "Bearer ", "Bearer s3cre", "Basic s3cret", "Bearer s3cret"]
        statuses = [
            server.post("/rank", toy.request(1), headers={"Authorization": one.strip()}).status_code for one in given
        ]
        assert statuses == [401, 401, 401, 401, 200]
    assert "s3cret" not in server.log.read_text()


def test_a_replaced_file_is_served_and_a_damaged_one_is_refused(toy_package, tmp_path):
    (served := tmp_path / "served.zip").write_bytes(toy_package.read_bytes())
    with HttpServer(tmp_path, toy.SOURCE, "--parameters", served) as server:
        first = server.post("/rank", toy.request(1)).json()["parameters"]
        served.write_bytes(b"half a file")
        wait_until(lambda: "is refused" in server.log.read_text())
        assert server.post("/rank", toy.request(1, trouble="crash")).json()["error"]["code"] == "crashed"
        assert server.post("/rank", toy.request(1)).json()["parameters"] == first
        toy.repriced(toy_package, tmp_path, 5).replace(served)
        wait_until(lambda: server.post("/rank", toy.request(1)).json()["parameters"] != first)
    with pytest.raises(requests.ConnectionError):
        server.get("/healthz")


def test_schemathesis_finds_nothing(cluster, toy_package, tmp_path):
    cluster.publish(toy_package)
    port, harmless = (
        free_port(),
        toy.variant(tmp_path, ('    if trouble == "divide":', '    return 1\n    if trouble == "divide":')),
    )
    cluster.worker(harmless, "--http", port, env={"RANKSTREAM_HTTP_TOKEN": "t"}).ready()
    options = ["--checks", "all", "--max-examples", "40", "--seed", "1", "-H", "Authorization: Bearer t"]
    command = [Path(sys.executable).with_name("st"), "run", f"http://127.0.0.1:{port}/openapi.json", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Tested: 4" in done.stdout) == (0, True), done.stdout
