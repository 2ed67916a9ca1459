"""The importer of SVMlight files, as LETOR, MSLR, XGBoost and LightGBM have them."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, repeat, starmap
from pathlib import Path
from typing import Any

import msgspec

from rankstream.features.errors import brief
from rankstream.offline.data.column_types import MISSING
from rankstream.offline.data.database import scratch_database
from rankstream.offline.data.files import DataError, read_lines
from rankstream.offline.data.log import DEFAULTS
from rankstream.offline.importers.writer import write_data
from rankstream.offline.progress import Progress, no_progress

MAX_FEATURES = 5_000
_ID = re.compile(r"\s*(?:doc_?id\s*[=:]\s*)?(\S+)", re.IGNORECASE)
_NAN = msgspec.Raw(b"NaN")
"""Null would mean the field's default."""


def import_svmlight(sources: Sequence[Path], output: Path, progress: Progress = no_progress) -> dict[str, Any]:
    """Feature 7 becomes the field `f7`, and a label the outcome `relevance`.

    A feature that a line leaves out is left out of its example, as of a request. `init` gives it the default 0.
    """
    counts, lines = Counter[int](), 0

    def rows() -> Iterator[tuple[str, bytes]]:
        nonlocal lines
        for number, place, query, name, label, values in (
            (n, *line) for n, source in enumerate(sources, 1) for line in _lines(source)
        ):
            counts.update(values.keys())
            if len(counts) > MAX_FEATURES:
                raise DataError(f"{place}: there are more than {MAX_FEATURES} features")
            progress("reading lines", lines := lines + 1, None)
            yield (
                query if len(sources) == 1 else f"{number}:{query}",
                msgspec.msgpack.encode((lines, name, label, values)),
            )

    def example(query: str, encoded: list[bytes]) -> dict[str, Any]:
        numbers, names, labels, features = zip(*map(msgspec.msgpack.decode, encoded), strict=True)
        ids = names if None not in names and len(set(names)) == len(names) else numbers
        actions = [
            {"id": action}
            | {f"f{index}": _NAN if math.isnan(values[index]) else values[index] for index in sorted(values)}
            for action, values in zip(ids, features, strict=True)
        ]
        graded = zip(ids, labels, strict=True)
        outcomes = [{"action": action, "event": "relevance", "value": label} for action, label in graded if label]
        return {"id": query, "actions": actions, "outcomes": outcomes}

    with scratch_database() as database:
        written = write_data(output, starmap(example, database.groups(rows())), {}, progress)
    sparse = {f"f{index}": 0.0 for index in sorted(counts) if counts[index] < lines}
    if sparse:
        (output / DEFAULTS).write_bytes(msgspec.json.encode(sparse))
    return {"features": len(counts)} | written


def _lines(source: Path) -> Iterator[tuple[str, str, str | None, float, dict[int, float]]]:
    """Each line's place, query, the id in its comment, label and features."""
    queries: Iterator[str] | None = None
    for place, line in read_lines(source):
        data, _, comment = line.decode().partition("#")
        parts = data.split()
        if not parts:
            continue
        query = parts.pop(1)[4:] if len(parts) > 1 and parts[1].lower().startswith("qid:") else None
        try:
            pairs = (part.split(":") for part in parts[1:])
            label, values = float(parts[0]), {int(i): math.nan if v.lower() in MISSING else float(v) for i, v in pairs}
            if not math.isfinite(label) or len(values) < len(parts) - 1:
                raise ValueError
        except ValueError:
            raise DataError(
                f"{place}: expected LABEL [qid:QUERY] INDEX:VALUE ..., with each index once, not {brief(line.decode())}"
            ) from None
        if not query:
            queries = queries or _queries(source, place)
            query = next(queries, None)
            if query is None:
                raise DataError(f"{place}: the sizes in the .query file add up to fewer lines than there are")
        named = _ID.match(comment)
        yield place, query, named[1] if named else None, label, values
    if queries and next(queries, None):
        raise DataError(f"{source}: the sizes in the .query file add up to more lines than there are")


def _queries(source: Path, place: str) -> Iterator[str]:
    """Each line's query, from a file of their sizes."""
    stems = (source, source.with_suffix(""))
    beside = (Path(f"{stem}{suffix}") for stem in stems for suffix in (".query", ".group"))
    path = next(filter(Path.is_file, beside), None)
    if path is None:
        raise DataError(f"{place}: the line has no qid:, and there is no {source.name}.query beside the file")
    sizes = []
    for size_place, line in read_lines(path):
        if not (line.isdigit() and len(line) < 10):
            raise DataError(f"{size_place}: expected a query's number of lines, not {brief(line.decode())}")
        sizes.append(int(line))
    return chain.from_iterable(repeat(str(number), size) for number, size in enumerate(sizes, 1))
