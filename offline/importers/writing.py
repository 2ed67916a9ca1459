"""Writes a data directory."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import pyarrow.parquet

from rankstream.models.wire.limits import MAX_ACTIONS
from rankstream.offline.data.files import DataError, replacing
from rankstream.offline.progress import Progress

EXAMPLES = "examples.jsonl.gz"


def write_data(
    output: Path, examples: Iterable[dict[str, Any]], tables: Mapping[str, Any], progress: Progress
) -> dict[str, int]:
    """Returns how many examples and table rows it wrote. If reading fails, what was there stays."""
    count = 0
    with replacing(output / EXAMPLES) as file:
        for count, example in enumerate(examples, 1):
            if (size := len(example["actions"])) > MAX_ACTIONS:
                raise DataError(f"request {example['id']!r} has {size} actions; the limit is {MAX_ACTIONS}")
            file.write(msgspec.json.encode(example) + b"\n")
            progress("writing examples", count, None)
        if not count:
            raise DataError("there are no rows to import")
    counts = {"examples": count}
    (output / "tables").mkdir(exist_ok=True)
    for name, table in tables.items():
        if len(table):
            pyarrow.parquet.write_table(table, output / "tables" / f"{name}.parquet")
            counts[name] = len(table)
    return counts
