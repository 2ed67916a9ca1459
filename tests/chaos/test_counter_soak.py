import pytest

from tests.chaos.counter_soak import FAILURES, soak


@pytest.mark.long
def test_an_hour_of_a_small_shop(bare, redis_server):
    report = soak(bare, redis_server, rate=3, seed=0)
    assert {name: report[name] for name in FAILURES} == dict.fromkeys(FAILURES, 0)
    assert report["repeated_clicks"] > 10
