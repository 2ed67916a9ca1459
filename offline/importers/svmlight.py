"""Imports SVMlight files, as LETOR, MSLR, XGBoost and LightGBM have them."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from rankstream.features.errors import brief
from rankstream.offline.data.files import DataError, read_lines
from rankstream.offline.data.scratch import Groups, scratch_database
from rankstream.offline.importers.writing import write_data
from rankstream.offline.progress import Progress, no_progress

MAX_FEATURES = 5_000


def import_svmlight(sources: Sequence[Path], output: Path, progress: Progress = no_progress) -> dict[str, Any]:
    """Feature 7 becomes the field `f7`, which is 0 where a line leaves it out. A label is the outcome `relevance`."""
    indexes: set[int] = set()

    def rows() -> Iterator[tuple[str, None, Any]]:
        lines = ((number, *line) for number, source in enumerate(sources, 1) for line in _lines(source))
        for done, (number, place, query, label, values) in enumerate(lines, 1):
            indexes.update(values)
            if len(indexes) > MAX_FEATURES:
                raise DataError(f"{place}: there are more than {MAX_FEATURES} features")
            progress("reading lines", done, None)
            yield (query if len(sources) == 1 else f"{number}:{query}"), None, (done, label, values)

    with scratch_database() as database:
        groups = Groups(database, rows())
        names = {index: f"f{index}" for index in sorted(indexes)}
        examples = (
            {
                "id": query,
                "actions": [
                    {"id": row} | {name: values.get(index, 0) for index, name in names.items()}
                    for row, _, values in own
                ],
                "outcomes": [{"action": row, "event": "relevance", "value": label} for row, label, _ in own if label],
            }
            for query, own in groups
        )
        return write_data(output, examples, {}, progress) | {"features": len(names)}


def _lines(source: Path) -> Iterator[tuple[str, str, float, dict[int, float]]]:
    queries: Iterator[str] | None = None
    for place, line in read_lines(source):
        if not (parts := line.decode().partition("#")[0].split()):
            continue
        query = parts.pop(1)[4:] if len(parts) > 1 and parts[1].lower().startswith("qid:") else None
        try:
            label, values = float(parts[0]), {int(i): float(v) for i, v in (part.split(":") for part in parts[1:])}
            if not math.isfinite(label) or len(values) < len(parts) - 1:
                raise ValueError
        except ValueError:
            raise DataError(
                f"{place}: expected LABEL [qid:QUERY] INDEX:VALUE ..., with each index once, not {brief(line.decode())}"
            ) from None
        if not query:
            queries = queries or _queries(source, place)
            if (query := next(queries, None)) is None:
                raise DataError(f"{place}: the sizes in the .query file add up to fewer lines than there are")
        yield place, query, label, values
    if queries and next(queries, None):
        raise DataError(f"{source}: the sizes in the .query file add up to more lines than there are")


def _queries(source: Path, place: str) -> Iterator[str]:
    """Each line's query, from a file of their sizes."""
    stems = (source, source.with_suffix(""))
    beside = (Path(f"{stem}{suffix}") for stem in stems for suffix in (".query", ".group"))
    if (path := next(filter(Path.is_file, beside), None)) is None:
        raise DataError(f"{place}: the line has no qid:, and there is no {source.name}.query beside the file")
    sizes = []
    for own, line in read_lines(path):
        if not (line.isdigit() and len(line) < 10):
            raise DataError(f"{own}: expected a query's number of lines, not {brief(line.decode())}")
        sizes.append(int(line))
    return chain.from_iterable(repeat(str(number), size) for number, size in enumerate(sizes, 1))
