"""The importer of the Open Bandit Dataset. A row is one shown item, chosen from all of its campaign's."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow

from rankstream.offline.data.column_types import Conventions, Kind
from rankstream.offline.data.files import DataError
from rankstream.offline.importers.named_files import beside, files_in, is_named, read_named
from rankstream.offline.importers.writer import write_data
from rankstream.offline.progress import Progress, no_progress

_AFFINITY = "user-item_affinity_"
_COLUMNS: dict[str, Kind] = {
    "timestamp": "time",
    "item_id": "text",
    "position": "number",
    "click": "number",
    "propensity_score": "number",
}


def import_open_bandit(
    sources: Sequence[Path], output: Path, conventions: Conventions, progress: Progress = no_progress
) -> dict[str, Any]:
    """Every item is a candidate, and the `ranking` holds the one that was shown, with its position and propensity."""
    logs = [file for file in files_in(sources) if not is_named(file, "item_context")]
    if len({log.parent for log in logs}) != 1:
        found = ", ".join(map(str, logs)) or "no log"
        raise DataError(f"import one policy and campaign at a time, such as random/all; found {found}")
    context = beside(logs[0], "item_context")
    if context is None:
        raise DataError(f"there is no item_context.csv beside {logs[0]}")
    items = [row for _, row in read_named([context], {"item_id": "text"}, conventions)]
    ids = [item["item_id"] for item in items]

    def examples() -> Iterator[dict[str, Any]]:
        for number, (place, row) in enumerate(read_named(logs, _COLUMNS, conventions), 1):
            item, position, propensity = row["item_id"], row["position"], row["propensity_score"]
            if item not in ids:
                raise DataError(f"{place}: item {item!r} is not in {context}")
            if not (position % 1 == 0 and position >= 1 and 0 < propensity <= 1):
                raise DataError(f"{place}: a position is 1 or more, and a propensity is above 0 and at most 1")
            yield {
                "id": number,
                "timestamp": row["timestamp"],
                "shared": {name: value for name, value in row.items() if name.startswith("user_feature")},
                "actions": [{"id": item_id, "affinity": row.get(_AFFINITY + item_id)} for item_id in ids],
                "ranking": [{"id": item, "position": int(position), "propensity": propensity}],
                "outcomes": [{"action": item, "event": "click"}] if row["click"] else [],
            }

    table = pyarrow.Table.from_pylist([{"item_id": item["item_id"]} | item for item in items])
    return write_data(output, examples(), {"items": table}, progress)
