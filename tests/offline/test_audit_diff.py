import msgspec
import pytest

from rankstream import RankstreamError
from rankstream.offline.debugging.audit_diff import AuditDiff, compare_files
from rankstream.ranking.formats.audits import encode_audit
from rankstream.ranking.formats.json_codec import JSON
from rankstream.ranking.messages.responses import Audit


def audit(id=1, attempt="x", actions=("a", "b"), shared=None, scores=(None, None), **features):
    return Audit(id, attempt, 0, "toy", "1", None, list(actions), shared or {}, features, list(scores))


@pytest.fixture
def compared(tmp_path):
    def compare(before, after, *options):
        for name, audits in (("before", before), ("after", after)):
            lines = (line for one in audits for line in encode_audit(one, JSON, 250))
            (tmp_path / name).write_bytes(b"\n".join(lines))
        compare_files(tmp_path / "before", tmp_path / "after", diff := AuditDiff(*options))
        return diff

    return compare


def test_order_parts_repeats_and_degraded_requests_are_no_difference(compared):
    long = audit(2, words=["x" * 100, "y" * 100], price=[1, 2])
    assert len(encode_audit(long, JSON, 250)) == 2
    before = [audit(price=[1.0, None]), long, audit(3, price=[1, 1]), audit(4, price=[1, 1])]
    after = [long, audit("1", actions="ba", price=[None, 1.0000001]), audit(attempt="again", price=[9, 9]), audit(3)]
    diff = compared(before, after)
    assert not diff.differs
    assert diff.requests == {"compared": 2, "only_before": 1, "only_after": 0, "degraded": 1, "other_actions": 0}


def test_counts_examples_tolerance_and_renames(compared):
    before = [audit(shared={"hour": 3}, cost=[1.0, 2.0], brand=["x", "y"], gone=[0, 0])]
    after = [audit(hour=[3, 3], price=[1.0, 2.01], brand=["x", None])]
    diff = compared(before, after, None, {"cost": "price"})
    assert list(diff.lines()) == [
        "price: 1 of 2 values differ, in 1 requests, by up to 0.01",
        "    request 1, action 'b': 2.0 -> 2.01",
        "brand: 1 of 2 values differ, in 1 requests",
        "    request 1, action 'b': 'y' -> None",
        "only before: gone",
    ]
    assert list(compared(before, after, 0.02, {"cost": "price"}).changed) == ["brand"]
    assert msgspec.to_builtins(compared(before, after).summary())["added"] == ["price"]
    with pytest.raises(RankstreamError, match="the first file has no feature 'kost'; did you mean 'cost'"):
        compared(before, after, None, {"kost": "price"})


def test_scores_and_actions_count_too_and_nothing_in_common_is_an_error(compared):
    assert compared([audit(scores=(1, 2), x=[1, 1])], [audit(scores=(1, 3), x=[1, 1])]).differs
    assert compared([audit(x=[1, 1])], [audit(actions="ac", x=[1, 1])]).differs
    with pytest.raises(RankstreamError, match="no scored request in common"):
        compared([audit(1, x=[1, 1])], [audit(2, x=[1, 1])])
    with pytest.raises(RankstreamError, match="after:1: not an audit: each feature needs one value"):
        compared([audit(x=[1, 1])], [audit(x=[1])])
