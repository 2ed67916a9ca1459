"""The verdicts on experiments."""

import numpy as np
import pytest

from rankstream import RankstreamError
from rankstream.offline.data.log import WHOLE, Log
from rankstream.offline.intervals import mean_interval, verdict_of
from rankstream.offline.learning.experiment_report import Judging, report_experiment
from rankstream.offline.objectives import Objective, parse_guards
from tests.support import toy


def example(user, variant, percent=50, package=None, **values):
    split = {"name": "e", "by": "who", "percents": {"control": 100 - percent, "b": percent}}
    outcomes = [{"action": "a", "event": event, "value": float(value)} for event, value in values.items() if value]
    request = {"shared": {"who": user}, "actions": [{"id": "a"}], "outcomes": outcomes}
    return request | {"status": "ok", "variant": variant, "parameters": package, "experiment": split}


def report(folder, examples, **judging):
    timed = [one | {"id": number, "timestamp": toy.START_MS + number} for number, one in enumerate(examples)]
    toy.write_lines(folder / "examples.jsonl", reversed(timed))
    return report_experiment(Log(folder), WHOLE, Judging(**judging), None)


def test_phases_are_pooled_by_unit_without_the_difference_between_them_and_the_split_is_checked(tmp_path):
    spending = np.random.default_rng(0).normal(0, 1, 400)
    examples = [
        example(user, "b" if is_b else "control", percent, order=base + spending[user] + 0.5 * is_b)
        for percent, base in ((20, 0), (50, 10))
        for user in range(400)
        for is_b in [user % 100 < percent] * 5
    ]
    found = report(tmp_path, examples)
    assert [(phase.arms[1].units, phase.split_is_sound) for phase in found.phases] == [(80, True), (200, True)]
    difference = found.findings[0].effects[0].difference
    assert (found.findings[0].verdict, difference.units) == ("better", 200)
    assert difference.low < 0.5 < difference.high < 1

    lossy = report(tmp_path, [one for one in examples[2000:] if one["variant"] == "b" or one["shared"]["who"] % 4 == 0])
    assert (lossy.findings[0].verdict, lossy.has_passed) == (None, False)


def test_a_variant_is_compared_with_the_control_of_its_time(tmp_path):
    examples = [
        example(user, "b", package="new", order=2 + user % 7 / 10)
        if user % 2
        else example(user, "control", package=package, order=value + user % 7 / 10)
        for package, value in (("worse", 1), ("better", 3))
        for user in range(400)
    ]
    found = report(tmp_path, examples)
    differences = [(phase.arms[0].packages, round(phase.arms[1].difference.value)) for phase in found.phases]
    assert differences == [(["worse"], 1), (["better"], -1)]
    assert found.findings[0].verdict == "no clear difference"


def test_no_order_in_a_small_arm_is_no_verdict(tmp_path):
    examples = [example(user, "control", 10, order=user < 9) for user in range(900)]
    examples += [example(user, "b", 10) for user in range(900, 1000)]
    assert report(tmp_path, examples).findings[0].verdict == "no clear difference"


@pytest.mark.parametrize(("losses", "verdict"), [(4, "no clear difference"), (5, "no clear difference"), (7, "worse")])
def test_a_paired_difference_that_rests_on_a_few_events_is_no_verdict(losses, verdict):
    differences = np.where(np.arange(1000) < losses, -1.0, 0.0)
    assert verdict_of(mean_interval(differences, np.arange(1000))) == verdict


def test_a_guard_overrules_a_gain_unless_the_drop_is_allowed(tmp_path):
    examples = [
        example(user, "b", click=1, order=user % 20 == 1) if user % 2 else example(user, "control", order=user % 4 == 0)
        for user in range(1000)
    ]

    def finding(**drops):
        return report(tmp_path, examples, objective=Objective.parse("click"), guards=parse_guards(drops)).findings[0]

    assert (finding().verdict, finding(order=0.5).verdict) == ("better", "better")
    assert finding(order=0).sentence == "The verdict on b is: worse, because it loses in order."
    with pytest.raises(RankstreamError, match="no example has the event 'ordr'; did you mean 'order'"):
        finding(ordr=0)


def test_a_few_users_with_many_requests_are_no_rare_events():
    users = np.repeat(np.arange(60), [300] * 3 + [10] * 57)
    differences = np.random.default_rng(0).normal(0.017, 0.3, len(users))
    assert verdict_of(mean_interval(differences, users)) == "better"
