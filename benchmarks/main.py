"""Runs the benchmarks. docs/performance.md describes the workload and each figure."""

import argparse
import gc
import json
import tempfile
from pathlib import Path

from benchmarks import engine, workload
from rankstream.demo.services import redis_server


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks/run", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer rounds")
    parser.add_argument("--json", action="store_true", help="print one object")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, redis_server(Path(scratch)) as redis_url:
        if redis_url is None:
            raise SystemExit("the benchmarks need redis-server on PATH")
        built = workload.build(Path(scratch), redis_url)
        gc.freeze()
        cpu = engine.measure(built, 7 if arguments.quick else 25)
    if arguments.json:
        print(json.dumps({"engine_cpu_us": cpu}))
    else:
        for name, time in cpu.items():
            print(f"{name:18}{time:9,.0f} µs a request{cpu['plain'] / time:8.1f}x less than plain")


if __name__ == "__main__":
    main()
