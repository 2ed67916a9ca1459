"""The page on files alone, in Chromium."""

import json
import re
from types import SimpleNamespace
from urllib.parse import urlencode

import psutil
import pytest
import requests
from playwright.sync_api import expect

from rankstream import Ranker, train
from rankstream.models.packages.package import Package
from tests.support import toy
from tests.support.cluster import run
from tests.support.ui import UiServer, ranked_ids, rows

HOSTILE = """<img/src=x/onerror=alert(1)>"'&</textarea><script>alert(2)</script>{{7*7}}"""
PINNED = {"policies": [{"rule": "pin", "action": "i3", "position": 1}]}


@pytest.fixture(scope="module")
def ui(tmp_path_factory, toy_package):
    folder = tmp_path_factory.mktemp("ui")
    hostile = toy.example(200) | {"id": HOSTILE, "outcomes": [{"action": HOSTILE, "event": HOSTILE}]}
    hostile["shared"]["region"], hostile["actions"] = HOSTILE, [{"id": HOSTILE}, {"id": "i1"}]
    data = toy.write_data(folder / "data", [*map(toy.example, range(200)), hostile])
    titles = ["Lamp", "<b>Desk</b>", *(f"Thing {item}" for item in range(2, toy.ITEMS))]
    lines = (data / "tables/items.csv").read_text().splitlines()
    (data / "tables/items.csv").write_text(
        "".join(f"{a},{b}\n" for a, b in zip(lines, ["title", *titles], strict=True))
    )
    other = toy.variant(folder, ('Algorithm("toy"', 'Algorithm("other"'), ("iterations=30", "iterations=2"))
    ruled = train(other, data, folder / "ruled.zip", hyperparameters=PINNED, label=HOSTILE)
    packages = ["--parameters", toy_package, "--parameters", folder / "ruled.zip"]
    # Nothing listens on port 1, and on files nothing needs to.
    nowhere = {"RANKSTREAM_BROKERS": "127.0.0.1:1", "RANKSTREAM_REDIS": "redis://127.0.0.1:1"}
    with UiServer(folder, toy.SOURCE, other, *packages, "--data", data, environment=nowhere) as server:
        yield SimpleNamespace(
            url=server.url,
            pid=server.process.pid,
            other=Ranker(other, folder / "ruled.zip"),
            ruled=ruled,
            expected=lambda request: [one.id for one in Ranker(toy.SOURCE, toy_package).rank(request).ranking],
        )


def rerun(page, text):
    if not page.get_by_label("The request, as JSON").is_visible():
        page.get_by_text("Edit and rerun").click()
    page.get_by_label("The request, as JSON").fill(text if isinstance(text, str) else json.dumps(text))
    with page.expect_navigation():
        page.get_by_role("button", name="Rerun").click()


def test_a_recent_request_shows_the_order_before_and_after_with_titles(ui, page):
    page.goto(ui.url)
    page.get_by_role("link", name="199", exact=True).click()
    assert ranked_ids(page.locator(".ranking")) == ui.expected(toy.request(199))
    known = [row["action"].split() for row in rows(page.locator(".ranking")) if row["action"].startswith("Thing")]
    assert known
    assert all(f"i{number}" == action for _, number, action in known)
    page.get_by_role("button", name="sent").click()
    assert ranked_ids(page.locator(".ranking")) == [action["id"] for action in toy.request(199)["actions"]]


def test_why_one_beat_another_adds_up_to_the_gap_between_their_scores(ui, page, toy_package):
    page.goto(f"{ui.url}/request?id=7")
    best, *_, worst = Ranker(toy.SOURCE, toy_package).rank(toy.request(7)).ranking
    page.get_by_label("against").select_option(worst.id)
    page.get_by_role("button", name="Explain").click()
    gaps = [float(text) for text in page.locator(".why table td:last-child").all_inner_texts()]
    assert sum(gaps) == pytest.approx(best.score - worst.score, abs=1e-3)
    features = {row["feature"]: row for row in rows(page.locator(".detail table"))}
    assert float(features["price"]["value"]) == toy.price(int(best.id[1:]))


def test_an_edit_is_rerun_and_a_bad_one_is_named_and_kept(ui, page):
    page.goto(f"{ui.url}/request?id=7")
    request = json.loads(page.get_by_label("The request, as JSON").input_value())
    for action in request["actions"]:
        action["relevance"] = 1 - action["relevance"]
    rerun(page, request)
    assert ranked_ids(page.locator(".ranking")) == ui.expected(request) != ui.expected(toy.request(7))
    for text, cause in [
        ('{"id": 1, "actions": [{"id": "a", "relevance": "high"}]}', "relevance"),
        ('{"id": 1, "shared": {"trouble": "divide"}, "actions": [{"id": "a"}]}', "fragile"),
        ('{"id": 1, "actions": []}', "no actions"),
        ('{"id": 1}', "actions"),
        ('{"id": 1, "actions": [', "JSON"),
        ("[]", "JSON"),
    ]:
        rerun(page, text)
        expect(page.get_by_role("alert")).to_contain_text(cause)
        expect(page.get_by_label("The request, as JSON")).to_have_value(text)


def test_two_algorithms_stand_side_by_side_and_a_rule_s_move_is_named(ui, page):
    request = {
        "id": 1,
        "actions": [{"id": "i1", "relevance": 1}, {"id": "i0", "relevance": 1}, {"id": "i3", "relevance": 0}],
    }
    page.goto(f"{ui.url}/request?id=7")
    rerun(page, request)
    page.get_by_label("beside").select_option(ui.ruled.id)
    page.get_by_role("button", name="Show").click()
    left, right = page.locator(".ranking").nth(0), page.locator(".ranking").nth(1)
    assert ranked_ids(left) == ui.expected(request)
    assert ranked_ids(right) == [one.id for one in ui.other.rank(request).ranking]
    assert rows(right)[0]["in the other"] == "3 ↑2"
    assert re.search(r"pin.*→ 1", rows(right)[0]["moved by"], re.IGNORECASE)


def test_the_features_have_cost_importance_missing_rate_and_a_graph(ui, page, toy_package):
    page.goto(f"{ui.url}/features")
    table = {row["name"]: row for row in rows(page.locator("#features"))}
    examples = [action["id"] for number in range(1, 200) for action in toy.request(number)["actions"]]
    examples += ["i99", "i1"]  # As the last example, whose first id is unknown.
    assert table["price"]["missing now"] == f"{sum(int(one[1:]) >= toy.ITEMS for one in examples) / len(examples):.1%}"
    assert (
        table["relevance"]["importance"]
        == f"{Package(toy_package).manifest.metrics['importance']['main']['relevance']:.1f}%"
    )
    assert float(table["half_price"]["µs a request"]) > 0
    page.locator('g[data-name="half_price"]').focus()
    expect(page.locator('g[data-name="region"]')).to_have_class("feature dim")
    expect(page.locator('g[data-name="half_price"]')).to_have_class("feature")


@pytest.mark.parametrize(
    ("path", "query"),
    [
        ("/requests", {}),
        ("/request", {"id": HOSTILE, "x": HOSTILE, "order": HOSTILE}),
        ("/request", {"id": HOSTILE + "?"}),
        ("/request", {"id": 1, "y": HOSTILE}),
        ("/features", {}),
        ("/features", {"package": HOSTILE}),
    ],
)
def test_users_text_stays_text(ui, page, path, query):
    page.goto(f"{ui.url}{path}?{urlencode(query)}")
    assert HOSTILE[:25] in page.locator("main").text_content()
    assert page.locator("img, b, body script").count() == 0


def test_it_works_by_keyboard(ui, page):
    page.goto(ui.url)
    with page.expect_navigation():
        page.keyboard.type("/7\n")
    second = ui.expected(toy.request(7))[1]
    for _ in range(30):
        page.keyboard.press("Tab")
        if f"x={second}" in (page.evaluate("document.activeElement.href") or ""):
            break
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect(page.locator("tr[aria-current]")).to_contain_text(second)


def test_it_follows_the_colour_scheme_and_asks_no_other_host(ui, page):
    asked, backgrounds = [], []
    page.on("request", lambda request: asked.append(request.url))
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        page.goto(f"{ui.url}/request?id=7")
        backgrounds.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(255, 255, 255)", "rgb(13, 17, 23)"]
    assert all(url.startswith(ui.url) for url in asked)


def test_it_is_on_loopback_and_refuses_other_sites(ui):
    listening = [one.laddr.ip for one in psutil.Process(ui.pid).net_connections() if one.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    for path in ("/", "/request?id=7", "/features", "/page.js"):
        assert requests.get(ui.url + path).status_code == 200
        assert requests.get(ui.url + path, headers={"Host": "rebound.example"}).status_code == 403
    posted = requests.post(f"{ui.url}/request", {"request": "{}"}, headers={"Origin": "http://other.example"})
    assert posted.status_code == 403


def test_a_package_that_only_classifies_shows_its_predictions(toy_data, page, tmp_path):
    model = (
        'models={"kind": Model(CatBoost("MultiClass", iterations=5), reward=lambda o: 1 + int(o[0].action[1:]) % 2)})'
    )
    source = toy.variant(tmp_path, ("import Action,", "import Action, Model,"), ('model=CatBoost("RMSE"', model + " #"))
    train(source, toy_data, tmp_path / "p.zip")
    with UiServer(tmp_path, source, "--parameters", tmp_path / "p.zip", "--data", toy_data) as ui:
        page.goto(f"{ui.url}/request?id=7")
        chances = [sum(float(row[f"kind: {label}"]) for label in "012") for row in rows(page.locator("#predictions"))]
        assert chances == pytest.approx([1] * 8, abs=1e-3)
        page.goto(f"{ui.url}/features")
        expect(page.get_by_text("on 200 requests")).to_be_visible()


@pytest.mark.slow
def test_bad_arguments_are_named_before_it_starts(toy_package, tmp_path):
    assert "needs the code of toy" in run("ui", "--parameters", toy_package, ok=False).stderr
    assert "nowhere" in run("ui", toy.SOURCE, "--data", tmp_path / "nowhere", ok=False).stderr
    assert "TABLE.COLUMN" in run("ui", toy.SOURCE, "--parameters", toy_package, "--titles", "x", ok=False).stderr
