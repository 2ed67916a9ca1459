"""The writing of a data directory."""

import io
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import pyarrow.parquet

from rankstream.features.graph.counters import IMPRESSION
from rankstream.offline.data.files import DataError, replacing
from rankstream.offline.data.log import DEFAULTS
from rankstream.offline.data.tables import table_files, table_name
from rankstream.offline.progress import Progress
from rankstream.ranking.messages.limits import MAX_ACTIONS

EXAMPLES, REWARDED = "examples.jsonl.gz", "share of shown actions that earned something"


def write_data(
    output: Path, examples: Iterable[dict[str, Any]], tables: Mapping[str, Any], progress: Progress
) -> dict[str, Any]:
    """Write examples and tables, and return their counts and the share that earned.

    If reading fails, the old data stays.
    """
    count = shown = rewarded = 0
    with replacing(output / EXAMPLES) as file:
        lines = io.BufferedWriter(file, 2**20)
        for count, example in enumerate(examples, 1):
            size = len(example.get("actions", ()))
            if size > MAX_ACTIONS:
                raise DataError(f"request {example['id']!r} has {size} actions; the limit is {MAX_ACTIONS}")
            earned = (
                outcome
                for outcome in example["outcomes"]
                if outcome.get("value", 1) > 0 and outcome["event"].lower() != IMPRESSION
            )
            rewarded += len({outcome["action"] for outcome in earned})
            shown += len(example.get("ranking", ())) or size
            lines.write(msgspec.json.encode(example) + b"\n")
            progress("writing examples", count, None)
        if not count:
            raise DataError("there are no rows to import")
        lines.detach()
    counts = {"examples": count}
    (output / DEFAULTS).unlink(missing_ok=True)
    (output / "tables").mkdir(exist_ok=True)
    for name, table in tables.items():
        if len(table):
            pyarrow.parquet.write_table(table, output / "tables" / f"{name}.parquet")
            counts[name] = len(table)
    return counts | {REWARDED: rewarded / shown if shown else None}


def copy_table(source: Path, output: Path, name: str) -> None:
    """Copy a file into the data directory, in place of any table of that name. An algorithm declares its types."""
    target = output / "tables" / (name + source.name.removeprefix(table_name(source) or source.name))
    for old in (old for old in table_files(output, name) if not old.samefile(source)):
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    if not target.exists():
        (shutil.copytree if source.is_dir() else shutil.copy2)(
            source, target if table_name(source) else f"{target}.csv"
        )
