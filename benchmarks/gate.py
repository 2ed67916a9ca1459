"""How often the gate passes an equal algorithm, and a damaged one: python -m benchmarks.gate [SEEDS]

Each seed simulates another shop. The equal one differs in CatBoost's seed; the damaged one has lost `relevance`
and the rates.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from rankstream.demo.simulator import Shop
from rankstream.offline.backtest.backtester import Backtest, backtest, contenders_of
from rankstream.offline.backtest.measurement import MetricSettings
from rankstream.offline.backtest.windows import Schedule

ALGORITHM = Path(__file__).parents[1] / "examples/shop/algorithm.py"


def main(seeds: int) -> None:
    passed = Counter()
    for seed in range(seeds):
        tries = {
            "equal": {"model.random_seed": seed + 1},
            "damaged": {"features.*relevance": False, "features.*_rate": False},
        }
        contenders = contenders_of(
            [ALGORITHM], {"model.iterations": 40, "model.learning_rate": 0.2, "model.depth": 4}, tries
        )
        with tempfile.TemporaryDirectory() as folder:
            Shop(items=1_000, seed=seed).write(Path(folder), examples=1_500)
            asked = Backtest(contenders, MetricSettings(contenders[0].code), Schedule(test_ms=600_000, windows=1))
            report = backtest(asked, folder)
        passed.update(name for name in tries if not any(text.startswith(name) for text in report.failures))
    print(json.dumps({"seeds": seeds, "passed": {name: passed[name] for name in ("equal", "damaged")}}))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
