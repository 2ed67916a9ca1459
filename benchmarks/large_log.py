"""Memory and time of the offline commands as a log grows tenfold: python -m benchmarks.large_log [EXAMPLES]

Memory is the peak of the process's anonymous pages. Files that it maps are left out, since the system can drop them.
"""

import csv
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

ACTIONS = 5


def write_log(path: Path, examples: int) -> None:
    generator = np.random.default_rng(0)
    appeal = generator.random(5_000)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("request", "item", "time", "user", "region", "score", "click"))
        for number in generator.permutation(examples).tolist():
            items = (generator.integers(5_000) + 7 * np.arange(ACTIONS)) % 5_000
            scores = generator.random(ACTIONS).round(3)
            clicks = generator.random(ACTIONS) < scores * appeal[items]
            shared = (1_767_225_600 + number, f"u{number % 50_000}", f"r{number % 7}")
            writer.writerows((number, i, *shared, s, int(c)) for i, s, c in zip(items, scores, clicks, strict=True))


def measured(folder: Path, *command: str) -> dict[str, float]:
    start, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, *command], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    cpu_s = 0.0
    while process.poll() is None:
        with suppress(psutil.Error):
            memory, cpu_s = process.memory_info(), sum(process.cpu_times()[:2])
            peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(process.stderr.read().decode())
    return {"peak_mb": round(peak / 2**20), "cpu_s": round(cpu_s, 1), "wall_s": round(time.monotonic() - start, 1)}


def main(examples: int) -> None:
    few_trees, here = ("--set", "model.iterations=20"), ("--data", "data", "--processes", "1")
    commands = {
        "import": ("import", "table", "log.csv", "-o", "data"),
        "init": ("init", "new", "--from", "data"),
        "audit": ("audit", "new/algorithm.py", *here, "-o", "audits.jsonl.gz"),
        "compare-audit": ("compare-audit", "audits.jsonl.gz", "audits.jsonl.gz"),
        "train": ("train", "new/algorithm.py", *here, *few_trees, "-o", "p.zip"),
        "backtest": ("backtest", "new/algorithm.py", *here, *few_trees, "--windows", "1", "--cache", "none"),
    }
    for size in (examples // 10, examples):
        with tempfile.TemporaryDirectory() as name:
            write_log(Path(name, "log.csv"), size)
            for title, command in commands.items():
                print(
                    json.dumps(
                        {"examples": size, "command": title} | measured(Path(name), "-m", "rankstream", *command)
                    ),
                    flush=True,
                )
            # The same backtest with a training matrix that does not grow: 50,000 examples, one a second.
            fixed = measured(Path(name), "-m", "rankstream", *commands["backtest"], "--train", "50000s")
            print(json.dumps({"examples": size, "command": "backtest --train 50000s"} | fixed), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
