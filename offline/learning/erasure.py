"""The deletion of one user's examples from a data directory."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from rankstream.models.clock import unix_ms
from rankstream.models.errors import InvalidMessage
from rankstream.models.wire.decoder import decode_map
from rankstream.models.wire.messages import TABLES
from rankstream.models.wire.rows import has_part
from rankstream.offline.data.files import DataError, read_lines, replacing
from rankstream.offline.data.log import example_files
from rankstream.offline.data.table_history import collected_changes, collected_parts
from rankstream.offline.learning.collector import digest, open_state, values_of


def collected_keys(folder: Path, table: str, size: int, parts: Collection[int], value: str) -> set[bytes]:
    """The keys in a table's collected history that have a value in one of these parts. Its topic may have lost them."""
    keys = (change.key.encode() for file in collected_parts(folder, table) for change, _ in collected_changes(file))
    return {key for key in keys if has_part(key, size, parts, value)}


def forget(folder: Path, field: str, value: str, keys: Mapping[str, Collection[bytes]] = {}) -> Counter[str]:
    """Delete a user's examples, audits and open requests, and the history of these `keys` of live tables.

    `collect` then passes over their earlier requests and rows too.
    """
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    if not (example_files(folder) or (folder / ".collect").is_dir()):
        raise DataError(f"{folder} is not a data directory: it has no examples* file, and `collect` never wrote to it")
    counts = Counter(dict.fromkeys(("examples", "audits", "open requests"), 0))

    def is_theirs(record: dict[str, Any]) -> bool:
        return value in values_of(record, field)

    with open_state(folder) as state:
        now_ms, requests = unix_ms(), set()
        state.execute("REPLACE INTO forgotten VALUES (?, ?, ?)", (field, digest(value), now_ms))
        for request, message in state.execute("SELECT request, value FROM held WHERE kind IN ('requests', 'feedback')"):
            with suppress(InvalidMessage):
                requests |= {request} if is_theirs(decode_map(message)) else set()
        state.executemany("DELETE FROM held WHERE request = ?", [(request,) for request in requests])
        state.executemany("REPLACE INTO closed VALUES (?, ?)", [(digest(request), now_ms) for request in requests])
        for name, key in ((name, key) for name, of_table in keys.items() for key in of_table):
            state.execute("REPLACE INTO forgotten VALUES (?, ?, ?)", (TABLES + name, digest(key.decode()), now_ms))
            state.execute("DELETE FROM changes WHERE name = ? AND key = ?", (name, key))
        state.commit()
        for name, of_table in keys.items():
            texts = {key.decode() for key in of_table}
            for file in collected_parts(folder, name):
                if any(change.key in texts for change, _ in collected_changes(file)):
                    counts["versions of rows"] += _rewrite(file, lambda change: change["key"] in texts)  # noqa: B023
        counts["open requests"] = len(requests)
        for file in example_files(folder):
            if ids := {str(record.get("id")) for record in _read(file) if is_theirs(record)}:
                # The audits first: after a kill, only the examples can tell which they are.
                audits = folder / "audits" / Path(*file.relative_to(folder).parts[1:])
                if audits.is_file():
                    counts["audits"] += _rewrite(audits, lambda audit: str(audit.get("id")) in ids)
                counts["examples"] += _rewrite(file, is_theirs)
    return counts


def _read(file: Path) -> Any:
    if file.suffix.lower() == ".parquet":
        yield from (row for batch in pyarrow.parquet.ParquetFile(file).iter_batches(256) for row in batch.to_pylist())
        return
    for place, line in read_lines(file):
        try:
            yield decode_map(line)
        except InvalidMessage as error:
            raise DataError(f"{place}: {error}") from None


def _rewrite(file: Path, goes: Callable[[dict[str, Any]], bool]) -> int:
    gone = 0
    with replacing(file) as target:
        if file.suffix.lower() == ".parquet":
            source = pyarrow.parquet.ParquetFile(file)
            with pyarrow.parquet.ParquetWriter(target, source.schema_arrow) as writer:
                for batch in source.iter_batches(10_000):
                    writer.write_batch(kept := batch.filter([not goes(row) for row in batch.to_pylist()]))
                    gone += len(batch) - len(kept)
        else:
            for _, line in read_lines(file):
                if goes(decode_map(line)):
                    gone += 1
                else:
                    target.write(line + b"\n")
    return gone
