"""Runs the benchmarks. docs/performance.md describes the workload and each figure."""

import argparse
import gc
import json
import os
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import rich.pretty

from benchmarks import (
    built_ins,
    click_delay,
    combinations,
    content,
    counters,
    engine,
    films,
    formats,
    large_table,
    libraries,
    live_catalogue,
    loop,
    nearest,
    plot,
    recommend,
    search,
    storefront,
    streaming,
    synchronous,
    workload,
)
from rankstream.demo.services import redis_server
from tests.support.servers import KafkaServer

ON_KAFKA = ("service", "http", "click_delay", "live_catalogue", "counters", "large_table")
ON_PUBLIC_DATA = ("films", "search", "recommend")
PARTS = (
    "engine",
    "stages",
    "scaling",
    "formats",
    "drift",
    "content",
    "libraries",
    "combinations",
    "loop",
    "storefront",
    "built_ins",
    "nearest",
    *ON_PUBLIC_DATA,
    *ON_KAFKA,
)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/run", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--quick", action="store_true", help="only the engine, with fewer rounds")
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the service's latency against load")
    arguments = parser.parse_args()
    parts = arguments.parts or (["engine"] if arguments.quick else PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if not KafkaServer.available and set(ON_KAFKA) & set(parts):
        parser.error(f"{', '.join(ON_KAFKA)} need Java and Maven, for Apache Kafka; try --quick")

    if set(ON_PUBLIC_DATA) & set(parts) and "RANKSTREAM_DATA" not in os.environ:
        parser.error("films, search and recommend need the public data, in the folder that RANKSTREAM_DATA names")

    results, rounds = {}, 7 if arguments.quick else 25
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if (redis_url := stack.enter_context(redis_server(scratch))) is None:
            parser.error("the benchmarks need redis-server on PATH")
        built = workload.build(scratch, redis_url)
        brokers = cache(lambda: stack.enter_context(KafkaServer(scratch / "kafka")).address)
        measures = {
            "engine": lambda: {"engine_cpu_us": engine.measure(built, rounds)},
            "stages": lambda: {"stages_us": engine.stages(built, rounds)},
            "scaling": lambda: {"scaling_cpu_us": engine.scaling(built, rounds)},
            "formats": lambda: {"formats_cpu_us": formats.measure(built, rounds)},
            "drift": lambda: {"drift_cpu_us": formats.drift(built, rounds)},
            "content": lambda: {"content_cpu_us": content.measure(built, rounds)},
            "films": lambda: {"films_cpu_us": films.measure(built, rounds)},
            "search": lambda: {"search_cpu_us": search.measure(built, rounds)},
            "recommend": lambda: {"recommend_cpu_us": recommend.measure(built, rounds)},
            "nearest": lambda: {"nearest": nearest.measure(built, rounds)},
            "storefront": lambda: {"storefront_cpu_us": storefront.measure(built, rounds)},
            "built_ins": lambda: {"built_ins_cpu_us": built_ins.measure(built, rounds)},
            "libraries": lambda: {"libraries_cpu_us": libraries.measure(built, rounds)},
            "combinations": lambda: {"max_ctr_complexity": combinations.measure(built, rounds)},
            "loop": lambda: {"loop_cpu_us": loop.measure(built, rounds)},
            "service": lambda: {"service": streaming.measure(built, brokers())},
            "http": lambda: {"http_ms": synchronous.measure(built, brokers())},
            "click_delay": lambda: {"click_delay_ms": click_delay.measure(built, brokers())},
            "live_catalogue": lambda: {"live_catalogue": live_catalogue.measure(built, brokers())},
            "counters": lambda: {"counters": counters.measure(scratch, brokers())},
            "large_table": lambda: {"table_rows": large_table.measure(built, brokers())},
        }
        for part in parts:
            print(f"measuring {part}", file=sys.stderr)
            gc.freeze()
            results |= (figures := measures[part]())
            print(json.dumps(figures), file=sys.stderr)  # So that a later failure loses nothing.

    if "engine_cpu_us" in results:
        cpu = results["engine_cpu_us"]
        results["times_less_than_plain"] = {name: round(cpu["plain"] / time, 1) for name, time in cpu.items()}
    if arguments.plot and "service" in results:
        plot.save(results["service"]["latency_by_load"], arguments.plot)
    if arguments.json:
        print(json.dumps(results))
    else:
        rich.pretty.pprint(results)


if __name__ == "__main__":
    main()
