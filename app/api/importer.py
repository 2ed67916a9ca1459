"""The function `import_log`, which turns a log into a data directory."""

import dataclasses
import math
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from rankstream.api.notebook_progress import shown
from rankstream.api.results import Result, Rows
from rankstream.features.errors import BadArgument, suggest
from rankstream.offline.data.column_types import Conventions
from rankstream.offline.data.remote import Location
from rankstream.offline.data.table_reader import read_table
from rankstream.offline.importers import metarank, movielens, open_bandit, svmlight
from rankstream.offline.importers.interactions import import_interactions
from rankstream.offline.importers.roles import Columns
from rankstream.offline.importers.table import import_table
from rankstream.offline.importers.writer import REWARDED, copy_table
from rankstream.offline.progress import Progress
from rankstream.options.fields import takes
from rankstream.options.frames import Source, as_file
from rankstream.options.importing import GROUPS_BY_FORMAT, ImportOptions
from rankstream.options.values import duration_ms, listed

_HISTORY = 200


class ImportedLog(Result, os.PathLike[str]):
    """A data directory that `import_log` wrote. It can be given wherever a path can."""

    def __init__(self, path: Path, found: dict[str, Any]) -> None:
        self.path = path
        self.columns: dict[str, str] = found.pop("columns", {})
        """What each column of the log became."""
        self.rewarded_share: float | None = found.pop(REWARDED)
        """The share of the shown actions that earned something, if the log shows any."""
        self.counts: dict[str, int] = found

    def tables(self) -> Mapping[str, Rows]:
        """The tables `columns` and `counts`."""
        return {
            "columns": [{"column": name, "became": role} for name, role in self.columns.items()],
            "counts": [{"what": name, "count": count} for name, count in self.counts.items()],
        }

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        if self.rewarded_share is None:
            return f"{self.counts['examples']:,} examples with no actions."
        return f"{self.counts['examples']:,} examples, in which {self.rewarded_share:.1%} of the shown actions earned."


@takes(ImportOptions)
def import_log(options: ImportOptions) -> ImportedLog:
    """Turn a log into a data directory. The arguments mean what the options of `rankstream import` mean.

    The log, each of its lookup `tables` and each table of `events` is a path, a URL, a pandas or Polars DataFrame or
    an Arrow table. With no `output`, the directory is temporary, and lasts as long as the result.

    >>> import pyarrow
    >>> log = pyarrow.table({"search": [1, 1, 2, 2], "sku": ["a", "b", "a", "c"], "click": [0, 1, 0, 0]})
    >>> import_log(log, request="search", action="sku", outcome="click")
    2 examples, in which 25.0% of the shown actions earned.
    """
    _check(options)
    with ExitStack() as stack, ExitStack() as on_failure:
        folder = Path(tempfile.mkdtemp(prefix="rankstream-") if options.output is None else options.output)
        if options.output is None:
            on_failure.callback(shutil.rmtree, folder)
        tables = {
            name: stack.enter_context(as_file(table, is_keyed=True)) for name, table in (options.tables or {}).items()
        }
        row_counts = {name: _row_count(path) for name, path in tables.items()}
        found = _import(options, folder, stack)
        for name, path in tables.items():
            copy_table(path, folder, name)
        imported = ImportedLog(folder, found | row_counts)
        weakref.finalize(imported, on_failure.pop_all().close)
        return imported


def _row_count(table: Path) -> int:
    with read_table(table, with_others=True) as file:
        return sum(map(len, file.rows()))


def _import(options: ImportOptions, folder: Path, stack: ExitStack) -> dict[str, Any]:
    """Run the importer of the format, and return what it has found."""

    def opened(sources: Source | list[Source]) -> list[Path]:
        return [stack.enter_context(as_file(part)) for part in (sources if isinstance(sources, list) else [sources])]

    progress, conventions = stack.enter_context(shown(options.progress)), _conventions(options)
    files, liked, rewards = opened(options.source), listed(options.liked), dict(options.reward or {})
    history = _HISTORY if options.history is None else options.history
    match options.format:
        case "metarank":
            return metarank.import_metarank(
                files, folder, history=history, liked_events=liked, rewards=rewards, progress=progress
            )
        case "svmlight":
            return svmlight.import_svmlight(files, folder, progress)
        case "open-bandit":
            return open_bandit.import_open_bandit(files, folder, conventions, progress)
        case "movielens":
            return movielens.import_movielens(
                files,
                folder,
                conventions,
                negatives=options.negatives,
                history=history,
                seed=options.seed,
                progress=progress,
            )
    columns = Columns(
        request=options.request,
        action=options.action,
        time=options.time,
        position=options.position,
        outcomes=listed(options.outcome),
        shared=listed(options.shared),
        text=listed(options.text),
        ignored=listed(options.ignore),
        conventions=conventions,
        outcome_times=listed(options.outcome_time),
        user=options.user,
        impressions=options.impressions,
        rewards=rewards,
        repeats=options.repeats,
    )
    if options.format == "interactions":
        return import_interactions(files, folder, columns, options.event, history, progress)
    events = {path: name for name, parts in (options.events or {}).items() for path in opened(parts)}
    window_ms = duration_ms(options.window, "window") or 0
    return import_table(
        files,
        folder,
        columns,
        progress,
        events=events,
        window_ms=window_ms,
        history=options.history,
        liked_events=liked,
    )


def _conventions(options: ImportOptions) -> Conventions:
    if options.dates not in (None, "dmy", "mdy"):
        raise BadArgument("dates", "use dmy or mdy")
    try:
        return Conventions(None if options.dates is None else options.dates == "dmy", ZoneInfo(options.zone))
    except (ZoneInfoNotFoundError, ValueError):
        raise BadArgument("zone", "use a name such as Europe/Berlin") from None


def _check(options: ImportOptions) -> None:
    if options.format not in GROUPS_BY_FORMAT:
        raise BadArgument("format", f"there is no {options.format!r}; {suggest(options.format, GROUPS_BY_FORMAT)}")
    other_groups = set(chain(*GROUPS_BY_FORMAT.values())) - set(GROUPS_BY_FORMAT[options.format])
    for option in (option for group in other_groups for option in dataclasses.fields(group)):
        if getattr(options, option.name) not in (option.default, [], {}):
            raise BadArgument(option.name, f"it does not apply to {options.format}")
    for argument, names in (("tables", options.tables), ("events", options.events)):
        if not all(re.fullmatch(r"\w[\w.-]*", name) for name in names or ()):
            raise BadArgument(argument, "a name has only letters, digits and _.-")
    if not all(event and math.isfinite(value) for event, value in (options.reward or {}).items()):
        raise BadArgument("reward", "give each event a finite number, such as Exact=3")


@contextmanager
def as_data(data: Source, progress: Progress) -> Iterator[Location]:
    """A data directory. A table in memory is imported first, with its columns found by their usual names."""
    if isinstance(data, str | os.PathLike):
        yield data
    else:
        with tempfile.TemporaryDirectory(prefix="rankstream-") as folder:
            yield import_log(data, folder, progress=progress).path
