import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstream import RankstreamError
from rankstream.ranking.experiments import Assigner, with_shares
from rankstream.ranking.formats.decoder import load
from rankstream.ranking.messages.states import Experiment, Variant

VARIANTS = [Variant(name, "toy", "1", "0" * 16, shadow=name == "s") for name in "abs"]


def buckets(variant):
    return {bucket for low, high in variant.buckets for bucket in range(low, high)}


@given(st.lists(st.dictionaries(st.sampled_from("abs"), st.integers(0, 50)), max_size=4))
def test_a_ramp_moves_units_only_between_the_control_and_a_variant_that_changes(ramps):
    variants = VARIANTS
    for percents in ramps:
        before, variants = variants, with_shares(variants, percents)
        for old, new in zip(before, variants, strict=True):
            assert new.percent == percents.get(new.name, old.percent)
            assert buckets(old) <= buckets(new) or buckets(new) <= buckets(old)
        assert not buckets(variants[0]) & buckets(variants[1])


def test_shares_above_all_are_refused():
    with pytest.raises(RankstreamError, match="more than 100%"):
        with_shares(VARIANTS, {"a": 60, "b": 41})


def test_assignment_is_by_the_unit_in_the_stated_shares_and_differs_between_experiments():
    variants = with_shares(VARIANTS, {"a": 10, "b": 30})

    def assigned(name, user):
        found = Assigner(Experiment(name, "who.id", variants)).variants_of(
            load(json.dumps({"shared": {"who": {"id": user}}}).encode())
        )
        return found if found is None else "".join(one.name for one in found)

    first, second = ([assigned(name, user) for user in range(1500)] for name in ("one", "two"))
    assert Counter(first) == pytest.approx({"": 900, "a": 150, "b": 450}, abs=50)
    assert Counter(zip(first, second, strict=True))["b", "b"] == pytest.approx(135, abs=35)
    assert [assigned("one", str(user)) for user in range(50)] == first[:50]
    assert [assigned("one", user) for user in (None, "", [1])] == [None] * 3
