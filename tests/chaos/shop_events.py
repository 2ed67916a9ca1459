"""A shop's responses and clicks with the times of the past, sent as fast as Kafka takes them, and their true counts."""

import heapq
from collections import Counter

import msgpack
import numpy as np

HOUR_MS = 3_600_000
ITEMS, BRANDS, USERS, ACTIONS = 50_000, 500, 200_000, 20
_STEP = 5_000
_COUNTERS = {
    "by_action": 'graph.counter("by_action", window="1h", shown=Count(from_responses=True), clicks=Count("click"))',
    "by_action_for_a_day": 'graph.counter("by_action", window="1d", shown=Count(from_responses=True), '
    'clicks=Count("click"))',
    "by_user_and_brand": 'graph.counter("taste", key=("user", "brand"), window="1d", shown=Count(from_responses=True))',
    "clicks_by_user_and_brand": 'graph.counter("taste", key=("user", "brand"), window="1d", clicks=Count("click"))',
}
_SOURCE = """
from rankstream import Action, Algorithm, Count, FeatureGraph, Struct

class Visit(Struct, frozen=True):
    user: str | None = None

class Item(Action, frozen=True):
    brand: str | None = None

graph = FeatureGraph(shared=Visit, action=Item)
graph.categorical("brand", graph.action.brand)
{counters}
algorithm = Algorithm("shop", version="1", features=graph)
"""


def counting_algorithm(folder, *counters):
    path = folder / f"{counters[0]}.py"
    path.write_text(_SOURCE.format(counters="\n".join(_COUNTERS[name] for name in counters)))
    return path


class ShopEvents:
    """Items are drawn as in the benchmark's shop. A click comes at any time within the join window, with no keys."""

    def __init__(self, cluster, seed=0, click_rate=0.0):
        self.shown, self.clicks, self.tastes = np.zeros(ITEMS, int), Counter(), Counter()
        self.responses = self.repeats = 0
        self._cluster, self._generator, self._click_rate = cluster, np.random.default_rng(seed), click_rate
        weights = 1 / (np.arange(ITEMS) + 20) ** 0.9
        self._cumulative = np.cumsum(weights / weights.sum())
        self._items = np.array([f"sku-{item:06}" for item in range(ITEMS)], object)
        self._brands = np.array([f"brand-{brand:03}" for brand in self._generator.zipf(1.3, ITEMS) % BRANDS], object)
        self._due = []

    def send_responses(self, count, since_ms, until_ms):
        """With the clicks that are due by then."""
        times_ms = np.linspace(since_ms, until_ms, count).astype(np.int64)
        for start in range(0, count, _STEP):
            self._send_step(times_ms[start : start + _STEP].tolist())
        self._cluster.producer.flush()

    def _send_step(self, times_ms):
        generator = self._generator
        drawn = self._cumulative.searchsorted(generator.random((len(times_ms), 2 * ACTIONS))).clip(max=ITEMS - 1)
        for time_ms, candidates, user in zip(
            times_ms, drawn.tolist(), generator.integers(USERS, size=len(times_ms)).tolist(), strict=True
        ):
            items, request = list(dict.fromkeys(candidates))[:ACTIONS], f"visit-{self.responses}"
            actions, keys = self._items[items].tolist(), {"user": f"user-{user}", "brand": self._brands[items].tolist()}
            self._produce("events", request, [request, time_ms, actions, keys, "shop"], time_ms)
            self.shown[items] += 1
            self.responses += 1
            if self._click_rate and generator.random() < self._click_rate:
                self._plan_click(request, actions[0], (keys["user"], keys["brand"][0]), time_ms)
            while self._due and self._due[0][0] <= time_ms:
                self._send_click(*heapq.heappop(self._due))
        self._cluster.producer.poll(0)

    def _plan_click(self, request, action, taste, time_ms):
        first_ms, again_ms = np.sort(time_ms + self._generator.integers(1, HOUR_MS - 1_000, 2)).tolist()
        heapq.heappush(self._due, (first_ms, False, request, action, taste))
        if self._generator.random() < 0.2:
            heapq.heappush(self._due, (again_ms, True, request, action, taste))

    def _send_click(self, time_ms, is_repeat, request, action, taste):
        self._produce("feedback", None, {"request": request, "action": action, "event": "click"}, time_ms)
        self.repeats += is_repeat
        self.clicks[action] += not is_repeat
        self.tastes[taste] += not is_repeat

    def _produce(self, role, key, record, time_ms):
        while len(self._cluster.producer) > 50_000:
            self._cluster.producer.poll(0.01)
        self._cluster.producer.produce(self._cluster.topic(role), msgpack.packb(record), key, timestamp=time_ms)

    def shown_by_action(self):
        return dict(zip(self._items.tolist(), self.shown.tolist(), strict=True))
