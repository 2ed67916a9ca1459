"""The time from sending a click until the user has a ranking that knows of it, through Apache Kafka and Redis."""

import time

from benchmarks.streaming import percentiles
from benchmarks.workload import Workload
from rankstream import Client, train
from tests.support import live, toy
from tests.support.cluster import Cluster

_CLICKS = 300


def measure(workload: Workload, brokers: str) -> dict[str, float]:
    (folder := workload.folder / "clicks").mkdir()
    train(live.SOURCE, toy.write_data(folder, live.examples()), folder / "live.zip")
    delays, stale = [], 0
    with Cluster(brokers, workload.redis_url, folder) as cluster:
        cluster.publish(folder / "live.zip")
        cluster.worker(live.SOURCE).ready()
        with Client(brokers, prefix=cluster.settings.prefix) as client:
            for number in range(_CLICKS + 1):
                request = live.request(number, f"u{number}")
                last = client.rank(request).ranking[-1].id
                time.sleep(0.05)
                start = time.perf_counter()
                client.feedback(live.click(request, last))
                while client.rank(live.request(f"{number}-{stale}", f"u{number}")).ranking[0].id != last:
                    stale += 1
                    if time.perf_counter() - start > 30:
                        raise SystemExit("a click did not change the ranking")
                delays.append((time.perf_counter() - start) * 1000)
    return percentiles(delays[1:]) | {"clicks": _CLICKS, "stale_rankings": stale}
