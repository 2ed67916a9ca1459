"""Simulated experiments that are looked at every day."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pytest

from rankstream.offline.intervals import verdict_of
from rankstream.offline.learning.confidence_sequences import Observations, difference_sequence

LOOKS = 30


class Shop(NamedTuple):
    rate: float = 0.1
    shares: tuple[float, ...] = (0.5,)
    """The variant's share in each of some equally long phases."""
    visits: int = 1
    spread_of_orders: float = 0
    drift: float = 0
    requests: int = 6000

    def observe(self, seed, gain=0.0):
        generator, progress = np.random.default_rng(seed), np.arange(self.requests) / self.requests
        user_count = self.requests // self.visits
        users = generator.integers(user_count, size=self.requests) if self.visits > 1 else np.arange(user_count)
        keenness = generator.exponential(size=user_count)[users] if self.visits > 1 else 1
        phases = (progress * len(self.shares)).astype(int)
        is_variant = generator.random(user_count)[users] < np.array(self.shares)[phases]
        chances = self.rate * keenness * (1 + self.drift * progress) * (1 + gain * is_variant)
        orders = generator.lognormal(0, self.spread_of_orders, self.requests)
        return Observations(users, phases, is_variant, (generator.random(self.requests) < chances) * orders)

    def first_verdict(self, seed, gain=0.0):
        observed = self.observe(seed, gain)
        for end in np.linspace(0, self.requests, LOOKS + 1, dtype=int)[1:]:
            so_far = Observations(*(column[:end] for column in observed))
            difference = difference_sequence(so_far, np.array(self.shares))
            if difference and verdict_of(difference) in ("better", "worse"):
                return verdict_of(difference)
        return None


SHOPS = {
    "plain": Shop(),
    "rare events": Shop(0.003, (0.1,)),
    "heavy tails": Shop(0.05, (0.1,), spread_of_orders=2),
    "returning users": Shop(visits=10),
    "a ramp and drift": Shop(0.03, (0.05, 0.2, 0.5), drift=5),
    "all at once": Shop(0.01, (0.05, 0.2, 0.5), visits=5, spread_of_orders=1.5, drift=3),
}


def test_a_ramp_while_the_base_rate_drifts_is_no_difference():
    assert {SHOPS["a ramp and drift"].first_verdict(seed) for seed in range(3)} == {None}


@pytest.mark.long
@pytest.mark.parametrize("name", SHOPS)
def test_at_most_one_in_twenty_experiments_with_no_difference_ever_gets_a_verdict(name):
    verdicts = sum(SHOPS[name].first_verdict(seed) is not None for seed in range(1000))
    print(f"{name}: {verdicts} of 1,000")
    assert verdicts <= 50


@pytest.mark.long
@pytest.mark.parametrize(("rate", "gain"), [(0.1, 0.3), (0.01, 0.8)])
def test_a_gain_is_found_with_two_and_a_half_times_the_users_of_one_planned_look(rate, gain):
    z = NormalDist().inv_cdf(0.975) + NormalDist().inv_cdf(0.8)
    variance = sum(chance * (1 - chance) for chance in (rate, rate * (1 + gain)))
    planned = 2 * z**2 * variance / (rate * gain) ** 2
    shop = Shop(rate, requests=int(2.5 * planned))
    found = sum(shop.first_verdict(seed, gain) == "better" for seed in range(300))
    print(f"{rate}: {found} of 300")
    assert found >= 240


@pytest.mark.parametrize("reward", [1.0, 0.1])
def test_a_reward_that_never_varies_is_no_difference(reward):
    for seed in range(20):
        observed = Shop().observe(seed)._replace(rewards=np.full(Shop().requests, reward))
        assert verdict_of(difference_sequence(observed, np.array([0.5]))) == "no clear difference"
