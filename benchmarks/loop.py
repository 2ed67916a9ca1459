"""What each part of the learning loop adds to a request's CPU time, in batches of 32. Redis's own is counted too."""

from pathlib import Path

import msgpack

from benchmarks.measuring import Side, cpu_us, in_batches, redis_clock
from benchmarks.workload import ALL_TREES, Workload
from rankstream import train
from rankstream.demo.shop import algorithm as shop
from rankstream.features.runtime.sources import from_source
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.algorithms.loader import load_algorithm
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.experiments import Assigner, with_shares
from rankstream.ranking.messages.feedback import Served
from rankstream.ranking.messages.states import Experiment, Variant
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.routes import ActiveExperiment
from rankstream.stream.live.counter_reader import RedisCounters
from rankstream.stream.stores.redis import RedisStore
from tests.support import stock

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
        return [msgpack.packb(workload.shop.request() | {"top_k": 10, "timestamp": unix_ms()}) for _ in range(160)]

    plain = workload.program(shop.algorithm)
    programs = {"none": plain} | {
        name: workload.program(
            shop.algorithm, hyperparameters=Hyperparameters.of(workload.package.manifest).adjusted(own)
        )
        for name, own in _SETTINGS.items()
    }
    store = RedisStore(workload.redis_url, "rank")
    programs["counters"] = counting = _with_counters(workload, RedisCounters(store))
    sides = {name: Side(in_batches(bound, 32), requests) for name, bound in programs.items()}
    sides |= {f"{name}_batch_1": Side(in_batches(programs[name], 1), requests) for name in ("none", "all_rules")}
    variants = with_shares([Variant("b", "shop", "1", plain.parameters.package_id)], {"b": 50})
    experiment = ActiveExperiment(Assigner(Experiment("e", "user", variants)), {"b": workload.program(shop.algorithm)})
    sides["experiment"] = Side(in_batches(plain, 32, experiments={"shop": experiment}), requests)

    (table,) = counting.algorithm.counter_tables
    direct_counting = stock.direct_counting(store, [table])
    for request in map(msgpack.unpackb, requests()):
        direct_counting.add(Served(request["id"], unix_ms(), [action["id"] for action in request["actions"]], {}))
    redis_seconds = redis_clock(workload.redis_url)
    start_s = redis_seconds()
    costs = cpu_us(sides, rounds)
    return costs | {"counters_in_redis": round((redis_seconds() - start_s) * 1e6 / (160 * rounds), 1)}


def _with_counters(workload: Workload, store: RedisCounters) -> BoundProgram:
    source = workload.folder / "counting.py"
    source.write_text(Path(shop.__file__).read_text().replace("\nalgorithm = ", _COUNTERS))
    package = train(source, workload.folder, workload.folder / "counting.zip", hyperparameters=ALL_TREES)
    algorithm = load_algorithm(source)
    return workload.program(algorithm, package, live=from_source(store, algorithm.counter_tables))
