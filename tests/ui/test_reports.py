import re

import rankstream
from tests.support import toy

TRIES = {
    f"model.depth={depth} model.learning_rate=0.05 features.brand_clicks=false": {"model.depth": depth}
    for depth in (1, 2)
}


def test_a_backtest_s_report_fits_a_laptop_and_its_counts_agree(page, tmp_path):
    unrewarded = (toy.example(n) | ({"outcomes": []} if n % 4 == 0 else {}) for n in range(200))
    toy_data = toy.write_data(tmp_path / "data", unrewarded)
    options = {"windows": 2, "segments": "region", "allow_drop": 0.02, "processes": 1, "cache": "none"}
    rankstream.backtest(toy.SOURCE, toy_data, tries=TRIES, **options).save(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert page.evaluate("[...document.querySelectorAll('.scroll')].every(e => e.scrollWidth <= e.clientWidth)")
    facts, text = page.locator("#facts").inner_text(), page.locator("body").inner_text()
    assert re.search(rf"ran on \d{{4}}-.* in {re.escape(str(toy_data))}.* 0.02 in ndcg@10.* 2 times the CPU", facts)
    counted = int(re.search(r"a mean over (\d+) test", text)[1])
    assert sum(map(int, page.locator("#segments td.n[rowspan]").all_inner_texts())) == counted
    assert sum(map(int, page.locator("#windows td:last-child").all_inner_texts())) == counted == 30


def test_the_banner_names_a_worse_segment_and_the_report_says_that_rules_were_not_judged(page, tmp_path):
    def example(number):
        logged = toy.example(number)
        is_rare = number % 5 == 0
        liked = max(logged["actions"], key=lambda one: toy.price(int(one["id"][1:])) if is_rare else one["relevance"])
        outcomes = [{"action": liked["id"], "event": "click"}]
        return logged | {"shared": {"email": "rare" if is_rare else "usual"}, "outcomes": outcomes}

    blind = toy.variant(tmp_path, ('"toy"', '"blind"'), ("graph.action.relevance", "item.price"))
    data = toy.write_data(tmp_path / "data", map(example, range(1500)))
    rules = {"policies": [{"rule": "pin", "action": "i1"}]}
    options = {"windows": 1, "segments": "email", "allow_slowdown": 100, "processes": 1, "cache": "none"}
    rankstream.backtest([blind, toy.SOURCE], data, hyperparameters=rules, **options).save(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert re.search("passes.*toy is worse than blind where email = rare", page.inner_text("#verdict"), re.DOTALL)
    assert "toy: its rules were not judged" in page.inner_text("#warnings")
