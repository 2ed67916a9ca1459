"""The deletion of one user from a data directory."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import pyarrow
import pyarrow.parquet

from rankstream.features.counting import Occurrence
from rankstream.offline.data.event_log import EVENTS, anonymous, decode_occurrence, event_files, logged_occurrences
from rankstream.offline.data.files import DataError, read_lines, replacing
from rankstream.offline.data.log import example_files
from rankstream.offline.data.table_history import collected_changes, collected_parts
from rankstream.offline.learning.collect_state import CollectState, digest, fields_of, key_fields, open_state
from rankstream.offline.learning.event_collector import user_fields
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.event_join import read_joinable
from rankstream.ranking.counters.rows import user_hash
from rankstream.ranking.formats.decoder import decode_map
from rankstream.ranking.messages.arrivals import TABLES
from rankstream.ranking.messages.errors import InvalidMessage


def collected_keys(folder: Path, table: str) -> Iterator[bytes]:
    """The key of each change in a table's collected history, which may have some that its topic has lost."""
    return (change.key.encode() for file in collected_parts(folder, table) for change, _ in collected_changes(file))


def forget(
    folder: Path, field: str, value: str, keys: Mapping[str, Collection[bytes]] = {}, key_names: Collection[str] = ()
) -> Counter[str]:
    """Delete a user's examples, audits and open requests, and the history of these `keys` of live tables.

    Their events lose their keys and their request. `collect` then passes over all that they did before now.
    `key_names` are the other names under which counters' keys hold the field.
    """
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    if not (example_files(folder) or (folder / ".collect").is_dir()):
        raise DataError(f"{folder} is not a data directory: it has no examples* file, and `collect` never wrote to it")
    counts = Counter(dict.fromkeys(("examples", "audits", "open requests"), 0))
    user = {(name, value) for name in (field, *key_names)}

    def is_theirs(record: dict[str, Any]) -> bool:
        return not user.isdisjoint(fields_of(record))

    with open_state(folder) as state:
        rows = [(TABLES + name, key.decode()) for name, of_table in keys.items() for key in of_table]
        state.forget({user_hash(*pair): unix_ms() for pair in (*user, *rows)})
        ids_by_file = {
            file: {str(one.get("id")) for one in _read(file) if is_theirs(one)} for file in example_files(folder)
        }
        open_requests = _open_requests(state, user)
        # The events first, and the audits next: after a kill, only the requests can tell which those are.
        _make_anonymous(folder, state, user, open_requests.union(*ids_by_file.values()))
        for request in open_requests:
            state.execute("DELETE FROM held WHERE request = ?", (request,))
            state.execute("REPLACE INTO closed VALUES (?, ?)", (digest(request), unix_ms()))
        counts["open requests"] = len(open_requests)
        counts += _delete_rows(folder, state, keys)
        for file, ids in ids_by_file.items():
            audits = folder / "audits" / Path(*file.relative_to(folder).parts[1:])
            if ids and audits.is_file():
                counts["audits"] += _rewrite(audits, lambda audit, ids=ids: str(audit.get("id")) in ids)  # type: ignore[misc]
            if ids:
                counts["examples"] += _rewrite(file, is_theirs)
    return Counter({"examples": 0, "audits": 0, "open requests": 0, **counts})


def _open_requests(state: CollectState, user: set[tuple[str, str]]) -> set[str]:
    """The user's requests whose examples are not written yet."""
    requests = set()
    held = state.execute("SELECT request, kind, value FROM held WHERE kind IN ('requests', 'feedback', ?)", (EVENTS,))
    for request, kind, message in held:
        with suppress(InvalidMessage):
            served = read_joinable(message) if kind == EVENTS else None
            if not user.isdisjoint(key_fields(served.keys) if served else fields_of(decode_map(message))):
                requests.add(request)
    return requests


def _make_anonymous(folder: Path, state: CollectState, user: set[tuple[str, str]], requests: Collection[str]) -> None:
    def is_theirs(occurrence: Occurrence) -> bool:
        return occurrence.request in requests or not user.isdisjoint(user_fields(occurrence))

    for number, line in state.execute("SELECT rowid, line FROM occurrences").fetchall():
        occurrence = decode_occurrence(line)
        if is_theirs(occurrence):
            state.execute(
                "UPDATE occurrences SET line = ? WHERE rowid = ?", (msgspec.json.encode(anonymous(occurrence)), number)
            )
    for file in event_files(folder):
        if any(is_theirs(occurrence) for occurrence, _ in logged_occurrences(file)):
            with replacing(file) as target:
                for occurrence, line in logged_occurrences(file):
                    target.write(
                        (msgspec.json.encode(anonymous(occurrence)) if is_theirs(occurrence) else line) + b"\n"
                    )


def _delete_rows(folder: Path, state: CollectState, keys: Mapping[str, Collection[bytes]]) -> Counter[str]:
    for name, of_table in keys.items():
        for key in of_table:
            state.execute("DELETE FROM changes WHERE name = ? AND key = ?", (name, key))
    state.commit()
    counts = Counter[str]()
    for name, of_table in keys.items():
        texts = {key.decode() for key in of_table}
        for file in collected_parts(folder, name):
            if any(change.key in texts for change, _ in collected_changes(file)):
                counts["versions of rows"] += _rewrite(file, lambda change, texts=texts: change["key"] in texts)  # type: ignore[misc]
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
    """Write a file again without some of its records, and return how many went."""
    gone = 0
    with replacing(file) as target:
        if file.suffix.lower() == ".parquet":
            source = pyarrow.parquet.ParquetFile(file)
            with pyarrow.parquet.ParquetWriter(target, source.schema_arrow) as writer:
                for batch in source.iter_batches(10_000):
                    kept = batch.filter([not goes(row) for row in batch.to_pylist()])
                    writer.write_batch(kept)
                    gone += len(batch) - len(kept)
        else:
            for _, line in read_lines(file):
                if goes(decode_map(line)):
                    gone += 1
                else:
                    target.write(line + b"\n")
    return gone
