import pytest

from tests.chaos.faults import NAMES
from tests.chaos.soak import FAILURES, soak

pytestmark = pytest.mark.slow


@pytest.mark.timeout(600)
@pytest.mark.long
def test_each_fault_once(apache_kafka, redis_server, tmp_path):
    report = soak(tmp_path / "soak", seed=0, requests=5_000, count=len(NAMES), rate=200)
    assert {name: report[name] for name in FAILURES} == dict.fromkeys(FAILURES, 0)
    assert report["not_ok"].keys() <= {"lookup_failed", "crashed", "stale_data"}
    assert report["packages_served"] > 1
