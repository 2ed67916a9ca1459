"""The page of a request, where rules, slots, repeated ids and unfinished logs could mislead."""

import json
import math
import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from rankstream import import_log, train
from tests.support import purchases, toy
from tests.support.cluster import run
from tests.support.ui import UiServer, ranked_ids, rows
from tests.ui.test_files import rerun

RULES = [
    ("import Action,", "import policies, Action,"),
    ('CatBoost("RMSE", iterations=30, learning_rate=0.3)', 'CatBoost("Logloss", iterations=30), policies=RULES'),
]
ACTIONS = [{"id": f"i{item}", "relevance": 0.9 - item / 10} for item in range(6)]
"""Their prices are 10, 47, 84, 21, 58 and 95."""


def code(folder, name, rules):
    return toy.variant(folder, *RULES, ("algorithm = ", f"RULES = [{rules}]\nalgorithm = "), name=name)


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explaining")
    data = toy.write_data(folder / "data")
    lines = (data / "tables/items.csv").read_text().splitlines()
    (data / "tables/items.csv").write_text(
        "".join(f"{line},{'Lamp' if n else 'title'}\n" for n, line in enumerate(lines))
    )
    cheap = code(folder, "cheap", "policies.Filter(keep=item.price < 80)")
    pinned = code(folder, "pinned", 'policies.Pin(action="i5")')
    first = train(cheap, data, folder / "first.zip")
    staged = train(
        cheap, data, folder / "staged.zip", hyperparameters={"first_stage": {"score": "relevance", "top": 2}}
    )
    slots, shown = [{"id": "hero"}, {"id": "side"}], [{"id": "i4", "slot": "hero"}, {"id": "i3", "slot": "side"}]
    examples = [
        {"id": "plain", "actions": ACTIONS},
        {"id": "short", "actions": ACTIONS, "top_k": 1},
        {"id": "slotted", "actions": ACTIONS, "slots": slots, "ranking": shown},
        {"id": "twice", "actions": ACTIONS[:2]},
        {"id": "twice", "actions": ACTIONS[3:5]},
        *({"id": f"bad-{n}", "shared": {"trouble": "divide"}, "actions": ACTIONS} for n in range(2)),
    ]
    log = toy.write_lines(
        data / "examples.jsonl", (e | {"timestamp": toy.START_MS + n} for n, e in enumerate(examples))
    )
    log.write_text('{"id": "cut", "act\n' + log.read_text() + '{"id": "unfinished", "actions": [{"id"')
    packages = ["--parameters", folder / "first.zip", "--parameters", folder / "staged.zip"]
    with UiServer(folder, pinned, cheap, *packages, "--data", data) as server:
        yield SimpleNamespace(url=server.url, first=first.id, staged=staged.id, cheap=cheap, pinned=pinned)


def look_for(page, action):
    page.get_by_label("Look for an action").fill(action)
    with page.expect_navigation():
        page.get_by_role("button", name="Look").click()


def test_each_file_of_one_version_ranks_with_its_own_rules_and_a_rerun_keeps_the_choice(ui, page):
    page.goto(f"{ui.url}/request?id=plain")
    assert sorted(ranked_ids(page.locator(".ranking"))) == ["i0", "i1", "i3", "i4"]
    page.get_by_label("Package").select_option(f"{ui.first}@{ui.pinned}")
    rerun(page, {"id": 1, "actions": ACTIONS[3:]})
    assert ranked_ids(page.locator(".ranking"))[0] == "i5"
    rerun(page, {"id": 1, "actions": ACTIONS[4:]})
    assert ranked_ids(page.locator(".ranking")) == ["i5", "i4"]
    expect(page.get_by_text("A worker with this code would refuse the package")).to_be_visible()


def test_a_probability_visibly_follows_from_the_contributions(ui, page):
    page.goto(f"{ui.url}/request?id=plain")
    base, contributions, log_odds, probability = map(float, page.locator(".sum strong").all_inner_texts())
    total = sum(float(row["contribution"] or 0) for row in rows(page.locator(".detail table")))
    assert (abs(total), base + total) == pytest.approx((contributions, log_odds), abs=1e-3)
    assert probability == pytest.approx(1 / (1 + math.exp(-log_odds)), abs=1e-3)
    assert float(rows(page.locator(".ranking"))[0]["probability"]) == probability


@pytest.mark.parametrize(
    ("request_id", "package", "action", "cause"),
    [
        (
            "plain",
            "first",
            " i2 ",
            r"removed by Filter\(keep=items\[action.id\].price < 80\).*items\[action.id\].price is 84",
        ),
        ("plain", "staged", "i2", r"removed by Filter\(keep=.*price is 84"),
        ("plain", "staged", "i4", "removed by the first stage, which passes 2"),
        ("short", "first", "i4", r"stood at rank \d.*top_k=1 left no room"),
    ],
)
def test_what_kept_an_action_out_is_named(ui, page, request_id, package, action, cause):
    page.goto(f"{ui.url}/request?id={request_id}&package={getattr(ui, package)}")
    look_for(page, action)
    expect(page.locator(".cause", has_text=f"Lamp ({action.strip()}) is not in")).to_contain_text(re.compile(cause))
    look_for(page, "i9")
    expect(page.get_by_text("the caller never sent it")).to_be_visible()


def test_a_pin_is_named_where_it_decides_between_two_actions_of_one_title(ui, page):
    page.goto(f"{ui.url}/request?id=plain&package={ui.first}@{ui.pinned}")
    expect(page.locator(".why h2")).to_have_text("Why Lamp (i5) is above Lamp (i3)")
    expect(page.locator(".cause")).to_contain_text("put above by Pin(action='i5')")


def test_only_the_action_that_a_rule_moved_names_it_and_the_column_breaks_no_word(ui, page):
    page.goto(f"{ui.url}/request?id=plain&package={ui.first}@{ui.pinned}&versus={ui.first}@{ui.cheap}&x=i5")
    pinned, cheap = (
        {row["action"].split()[-1]: row["moved by"].split(":")[0] for row in rows(table) if row["moved by"]}
        for table in page.locator(".ranking").all()
    )
    assert (pinned, cheap) == ({"i5": "Pin"}, {"i2": "Filter", "i5": "Filter"})
    expect(page.locator(".move")).to_contain_text("moved by Pin(action='i5')")
    assert page.locator(".moves span").evaluate_all("spans => spans.every(span => span.offsetHeight < 25)")
    assert page.evaluate("[...document.querySelectorAll('.tall')].every(e => e.scrollWidth <= e.clientWidth)")


def test_an_action_is_found_by_its_title(ui, page):
    page.goto(f"{ui.url}/request?id=plain&x=i1")
    look_for(page, "lamp ")
    assert page.locator("tr[aria-current] td").first.inner_text() == "1"
    expect(page.get_by_text("the caller never sent it")).to_have_count(0)


def test_an_edit_warns_of_a_misspelt_field_and_does_not_return_once_it_is_abandoned(ui, page):
    page.goto(f"{ui.url}/request?id=plain")
    rerun(page, {"id": 1, "shared": {"regoin": "north"}, "actions": ACTIONS[:1]})
    expect(page.get_by_text("so they were ignored: shared.regoin")).to_be_visible()
    page.go_back()
    page.get_by_label("Package").select_option(f"{ui.first}@{ui.pinned}")
    with page.expect_navigation():
        page.get_by_role("button", name="Show", exact=True).click()
    assert len(ranked_ids(page.locator(".ranking"))) == len(ACTIONS)


def test_a_package_s_file_that_is_trained_again_is_noticed(page, toy_data, tmp_path):
    train(toy.SOURCE, toy_data, tmp_path / "p.zip")
    with UiServer(tmp_path, toy.SOURCE, "--parameters", tmp_path / "p.zip", "--data", toy_data) as ui:
        again = train(toy.SOURCE, toy_data, tmp_path / "p.zip", hyperparameters={"model.depth": 2})
        for path in ("/features", "/request?id=1"):
            page.goto(ui.url + path)
            expect(page.get_by_text("p.zip was written again")).to_be_visible()
            expect(page.get_by_label("Package")).to_have_value(again.id)


def test_the_order_that_was_shown_and_the_slots_stand_beside_the_new_ranking(ui, page):
    page.goto(f"{ui.url}/request?id=slotted")
    table = {row["action"].split()[-1]: row for row in rows(page.locator(".ranking"))}
    columns = ("rank", "slot", "shown", "shown in slot")
    assert [table["i3"][name] for name in columns] == ["1", "hero", "2", "side"]
    assert [table["i4"][name] for name in columns] == ["out", "", "1", "hero"]


def test_of_two_requests_with_one_id_the_one_that_was_clicked_opens(ui, page):
    for place, expected in ((0, ["i3", "i4"]), (1, ["i0", "i1"])):
        page.goto(ui.url)
        page.get_by_role("link", name="twice").nth(place).click()
        assert sorted(ranked_ids(page.locator(".ranking"))) == expected
        expect(page.get_by_text("Other requests or answers have the same id")).to_be_visible()
    assert page.goto(f"{ui.url}/request?id=%20plain%09").status == 200


def test_requests_on_which_a_feature_raises_are_counted_and_a_cut_line_is_noted(ui, page):
    page.goto(f"{ui.url}/features?package={ui.first}@{ui.pinned}")
    expect(page.locator(".failure")).to_contain_text(re.compile("2 more requests fail.*fragile"))
    expect(page.get_by_text("examples.jsonl:9 is cut off")).to_be_visible()
    page.locator(".failure a").click()
    expect(page.get_by_role("alert")).to_contain_text("ZeroDivisionError")
    expect(page.get_by_label("Package")).to_have_value(f"{ui.first}@{ui.pinned}")


def test_a_table_sorts_numbers_as_numbers_with_the_rest_last(ui, page):
    page.goto(f"{ui.url}/request?id=plain")
    rerun(page, {"id": 1, "actions": [{"id": f"i{item}"} for item in range(20)]})
    page.get_by_role("button", name="rank").click()
    ranks = [row["rank"] for row in rows(page.locator(".ranking"))]
    kept = sum(toy.price(item) < 80 for item in range(20))
    assert ranks == [*map(str, range(kept, 0, -1)), *["out"] * (20 - kept)]


def experiment(name, start, algorithm, facts):
    """In each, b earns one order more than the control."""
    split = {"name": name, "by": "who", "percents": {"control": 50, "b": 50}}
    for number in range(200):
        variant = "b" if number % 2 else "control"
        outcomes = [{"action": "a", "event": "order", "value": 1 + number % 2 + number % 7 / 10}]
        request = {"id": number, "timestamp": toy.START_MS + start + number, "shared": {"who": number}}
        answer = {"variant": variant, "parameters": variant, "experiment": split, "algorithm": algorithm}
        yield request | answer | {"actions": [{"id": "a"}], "outcomes": outcomes, "status": "ok"} | facts(number)


def test_each_experiment_has_its_own_reward_and_a_doubtful_one_has_no_verdict(page, tmp_path):
    reward = ('Algorithm("toy",', 'Algorithm("contrary", reward=lambda outcomes: -outcomes[0].value,')
    examples = [
        *experiment("sound", 0, "toy", lambda number: {}),
        *experiment("contrary", 1000, "contrary", lambda number: {}),
        *experiment("crossed", 2000, "toy", lambda number: {"shared": {"who": number // 2}}),
        *experiment("changed", 3000, "toy", lambda n: {"parameters": "newer"} if n > 100 and n % 2 == 0 else {}),
    ]
    (tmp_path / "examples.jsonl").write_text("".join(json.dumps(example) + "\n" for example in examples))
    with UiServer(tmp_path, toy.SOURCE, toy.variant(tmp_path, reward), "--data", tmp_path) as ui:
        page.goto(f"{ui.url}/experiment")
        for name, verdict, why in (
            ("changed", "better", "newer"),
            ("crossed", "none", "100 units are in two variants"),
            ("contrary", "worse", "that of contrary"),
            ("sound", "better", "that of toy"),
        ):
            page.get_by_role("link", name=name).click()
            assert rows(page.locator("#verdicts"))[0]["verdict"] == verdict
            expect(page.locator("main")).to_contain_text(why)


def test_the_page_says_which_sources_found_an_item_or_that_none_did(tmp_path, page):
    data = import_log(
        purchases.write_csv(tmp_path / "log.csv", 150), tmp_path / "data", format="interactions", ignore="ordered_at"
    )
    run("init", tmp_path, "--from", data.path)
    code = tmp_path / "algorithm.py"
    train(code, data, tmp_path / "a.zip", hyperparameters={"model.iterations": 20}, processes=1)
    with UiServer(tmp_path, code, "--parameters", tmp_path / "a.zip", "--data", data.path) as server:
        for path in ("/requests", "/features", "/request?id=300"):
            assert page.goto(server.url + path).ok
        rerun(page, {"id": 1, "shared": {"history": ["sku-3"]}})
        found_by = {row["action"].split()[-1]: row["found by"] for row in rows(page.locator(".ranking"))}
        assert found_by["sku-4"].startswith("also, next")
        assert "best" in found_by.values()
        for action, cause in (("sku-3", "the algorithm's `exclude` has it"), ("nothing", "No source found nothing.")):
            look_for(page, action)
            expect(page.get_by_text(cause)).to_be_visible()
