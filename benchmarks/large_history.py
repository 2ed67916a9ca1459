"""Memory and time of training on a live table of many users: python -m benchmarks.large_history [ROWS ...]"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from benchmarks.large_log import measured
from tests.support import stock


def train_on(rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        data = stock.write_data(Path(scratch), count=10_000)
        (data / "tables/profiles.csv").unlink()
        users = ["ann", "bo", "cy", *(f"u{number}" for number in range(rows - 3))]
        table = pyarrow.table({"user": users, "age": np.random.default_rng(0).uniform(18, 90, rows)})
        pyarrow.parquet.write_table(table, data / "tables/profiles.parquet")
        options = ("--data", ".", "-o", "p.zip", "--processes", "1", "--allow-leaks")
        return measured(data, "-m", "rankstream", "train", str(stock.SOURCE), *options)


if __name__ == "__main__":
    print(json.dumps({rows: train_on(int(rows)) for rows in sys.argv[1:] or ("1000000", "10000000")}))
