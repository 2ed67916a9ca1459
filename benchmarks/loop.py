"""What each part of the learning loop adds to a request's CPU time, in batches of 32. Redis's own is counted too."""

import time
from collections import Counter
from pathlib import Path
from typing import Any

import msgpack
import redis

from benchmarks.measuring import Side, cpu_us, in_batches
from benchmarks.workload import ALL_TREES, Workload
from rankstream import train
from rankstream.demo.shop import algorithm as shop
from rankstream.models.algorithms.loader import load_algorithm
from rankstream.models.clock import unix_ms
from rankstream.models.counting import EventJoiner
from rankstream.models.experiments import Assigner, with_shares
from rankstream.models.pipeline.context import Context
from rankstream.models.pipeline.routes import ActiveExperiment
from rankstream.models.stores.counters import CounterView, Increment, RedisCounters, field_of
from rankstream.models.stores.redis import RedisStore
from rankstream.models.stores.views import Progress
from rankstream.models.wire.messages import Experiment, Variant

_GREEDY = {"exploration.policy": "epsilon-greedy"}
_AT_MOST = {"policies": [{"rule": "at-most", "count": 2, "of": "candidate_brand", "window": 5}]}
_FILTER, _DIVERSIFY = {"rule": "filter", "keep": "price"}, {"rule": "diversify", "by": "candidate_category"}
_SETTINGS = {
    "filter_and_boost": {"policies": [_FILTER, {"rule": "boost", "value": "relevance"}]},
    "epsilon_greedy": _GREEDY,
    "softmax": {"exploration.policy": "softmax", "exploration.temperature": 0.02},
    "at_most": _AT_MOST,
    "at_most_exploring": _AT_MOST | _GREEDY,
    "mmr": {"policies": [_DIVERSIFY]},
    "all_rules": {"policies": [_FILTER, *_AT_MOST["policies"], _DIVERSIFY]} | _GREEDY,
}
_COUNTERS = """
from rankstream import Count
activity = graph.counter("activity", window="1h", shown=Count(), clicks=Count("click"))[graph.action.id]
graph.numerical("recent_clicks", activity["clicks"])
graph.numerical("recent_showings", activity["shown"])
algorithm = """


def measure(workload: Workload, rounds: int) -> dict[str, float]:
    """Each request asks for the top 10 of its 100 actions."""

    def requests() -> list[bytes]:
        return [msgpack.packb(workload.shop.request() | {"top_k": 10}) for _ in range(160)]

    plain = workload.context(shop.algorithm)
    contexts = {"none": plain} | {
        name: workload.context(shop.algorithm, hyperparameters=workload.package.manifest.hyperparameters.adjusted(own))
        for name, own in _SETTINGS.items()
    }
    store = RedisStore(workload.redis_url, "rank")
    contexts["counters"] = counting = _with_counters(workload, RedisCounters(store))
    sides = {name: Side(in_batches(context, 32), requests) for name, context in contexts.items()}
    sides |= {f"{name}_batch_1": Side(in_batches(contexts[name], 1), requests) for name in ("none", "all_rules")}
    variants = with_shares([Variant("b", "shop", "1", plain.package_id)], {"b": 50})
    experiment = ActiveExperiment(Assigner(Experiment("e", "user", variants)), {"b": workload.context(shop.algorithm)})
    sides["experiment"] = Side(in_batches(plain, 32, experiments={"shop": experiment}), requests)

    events = [
        msgpack.packb(
            {"request": one["id"], "action": action["id"], "event": "impression", "timestamp": one["timestamp"]}
        )
        for one in map(msgpack.unpackb, requests())
        for action in one["actions"]
    ]
    (table,) = counting.algorithm.counter_tables
    view, joiner = CounterView(store, table), EventJoiner([table], {}, Counter())
    view.vouch(Progress(), 3_600)
    with redis.Redis.from_url(workload.redis_url) as client:

        def redis_us() -> float:
            return sum(client.info("cpu")[name] for name in ("used_cpu_sys", "used_cpu_user")) * 1e6

        start, ours = redis_us(), time.process_time()
        for first in range(0, len(events), 200):
            batch = enumerate(events[first : first + 200], first)
            view.add(increment for offset, event in batch for _, increment in joiner.increments(offset, 0, event))
        written, ours = redis_us(), (time.process_time() - ours) * 1e6
        costs = cpu_us(sides, rounds)
        costs |= {
            "counters_in_redis": round((redis_us() - written) / (160 * rounds), 1),
            "an_event": round(ours / len(events), 1),
            "an_event_in_redis": round((written - start) / len(events), 1),
        }
        return costs | {"bytes_of_a_million_events": _bytes_of_a_million_events(CounterView(store, table), client)}


def _bytes_of_a_million_events(view: CounterView, client: Any) -> int:
    """All of one key, spread over its window."""
    view.delete()
    field, start_ms = field_of("sku-000000"), unix_ms() - 3_600_000
    for first in range(0, 1_000_000, 10_000):
        times = (start_ms + int(number * 3.6) for number in range(first, first + 10_000))
        view.add(Increment(field, "", time_ms, time_ms, "impression", "sku-000000") for time_ms in times)
    return sum(client.memory_usage(key) or 0 for key in view.keys)


def _with_counters(workload: Workload, store: RedisCounters) -> Context:
    source = workload.folder / "counting.py"
    source.write_text(Path(shop.__file__).read_text().replace("\nalgorithm = ", _COUNTERS))
    package = train(source, workload.folder, workload.folder / "counting.zip", hyperparameters=ALL_TREES)
    return workload.context(load_algorithm(source), package, counters=store)
