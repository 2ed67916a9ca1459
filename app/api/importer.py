"""The function `import_log`, which turns a log into a data directory."""

import math
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from rankstream.api.arguments import Duration, Names, duration_ms, listed
from rankstream.api.frames import Frame, as_file
from rankstream.api.notebook_progress import shown
from rankstream.api.results import Result, Rows
from rankstream.features.errors import BadArgument, suggest
from rankstream.offline.data.column_types import Conventions
from rankstream.offline.data.remote import Location
from rankstream.offline.data.tables import table_batches
from rankstream.offline.importers import metarank, movielens, open_bandit, svmlight
from rankstream.offline.importers.roles import Columns
from rankstream.offline.importers.table import import_table
from rankstream.offline.importers.writer import REWARDED, copy_table
from rankstream.offline.progress import Progress

Source = Location | Frame

_DATES = ("dates", "zone")
_COLUMNS = (
    "request",
    "action",
    "time",
    "position",
    "outcome",
    "outcome_time",
    "impressions",
    "repeats",
    "user",
    "shared",
)
_OWN_ARGUMENTS = {
    "table": (*_COLUMNS, "text", "ignore", "events", "window", "reward", "history", "liked", *_DATES),
    "metarank": ("reward", "history", "liked"),
    "svmlight": (),
    "open-bandit": _DATES,
    "movielens": ("history", "negatives", "seed", *_DATES),
}
_HISTORY = 200


class ImportedLog(Result, os.PathLike[str]):
    """A data directory that `import_log` wrote. It can be given wherever a path can."""

    def __init__(self, path: Path, found: dict[str, Any]) -> None:
        self.path = path
        self.columns: dict[str, str] = found.pop("columns", {})
        """What each column of the log became."""
        self.rewarded_share: float = found.pop(REWARDED)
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
        return f"{self.counts['examples']:,} examples, in which {self.rewarded_share:.1%} of the shown actions earned."


def import_log(
    source: Source | list[Source],
    output: Location | None = None,
    *,
    format: str = "table",
    request: str | None = None,
    action: str | None = None,
    time: str | None = None,
    position: str | None = None,
    outcome: Names = (),
    outcome_time: Names = (),
    reward: Mapping[str, float] | None = None,
    events: Mapping[str, Source | list[Source]] | None = None,
    window: Duration = "1d",
    user: str | None = None,
    impressions: str | None = None,
    repeats: Literal["add", "largest"] | None = None,
    tables: Mapping[str, Source] | None = None,
    shared: Names = (),
    text: Names = (),
    ignore: Names = (),
    dates: Literal["dmy", "mdy"] | None = None,
    zone: str = "UTC",
    history: int | None = None,
    liked: Names = (),
    negatives: int = 20,
    seed: int = 0,
    progress: Progress | None = None,
) -> ImportedLog:
    """Turn a log into a data directory. The arguments mean what the options of `rankstream import` mean.

    The log, each of its lookup `tables` and each table of `events` is a path, a URL, a pandas or Polars DataFrame or
    an Arrow table. With no `output`, the directory is temporary, and lasts as long as the result.

    >>> import pyarrow
    >>> log = pyarrow.table({"search": [1, 1, 2, 2], "sku": ["a", "b", "a", "c"], "click": [0, 1, 0, 0]})
    >>> import_log(log, request="search", action="sku", outcome="click")
    2 examples, in which 25.0% of the shown actions earned.
    """
    _check(format, locals())
    try:
        conventions = Conventions(None if dates is None else dates == "dmy", ZoneInfo(zone))
    except (ZoneInfoNotFoundError, ValueError):
        raise BadArgument("zone", "use a name such as Europe/Berlin") from None
    size, rewards = _HISTORY if history is None else history, dict(reward or {})
    with ExitStack() as stack, ExitStack() as on_failure:
        folder = Path(tempfile.mkdtemp(prefix="rankstream-") if output is None else output)
        if output is None:
            on_failure.callback(shutil.rmtree, folder)
        report = stack.enter_context(shown(progress))

        def opened(sources: Source | list[Source]) -> list[Path]:
            parts = sources if isinstance(sources, list) else [sources]
            return [stack.enter_context(as_file(part)) for part in parts]

        files = opened(source)
        lookups = {name: stack.enter_context(as_file(table, is_keyed=True)) for name, table in (tables or {}).items()}
        rows = {name: sum(map(len, table_batches(path))) for name, path in lookups.items()}
        if format == "table":
            columns = Columns(
                request=request,
                action=action,
                time=time,
                position=position,
                outcomes=listed(outcome),
                shared=listed(shared),
                text=listed(text),
                ignored=listed(ignore),
                conventions=conventions,
                outcome_times=listed(outcome_time),
                user=user,
                impressions=impressions,
                rewards=rewards,
                repeats=repeats,
            )
            found = import_table(
                files,
                folder,
                columns,
                report,
                events={path: name for name, parts in (events or {}).items() for path in opened(parts)},
                window_ms=duration_ms(window, "window") or 0,
                history=history,
                liked_events=listed(liked),
            )
        elif format == "metarank":
            found = metarank.import_metarank(
                files, folder, history=size, liked_events=listed(liked), rewards=rewards, progress=report
            )
        elif format == "svmlight":
            found = svmlight.import_svmlight(files, folder, report)
        elif format == "open-bandit":
            found = open_bandit.import_open_bandit(files, folder, conventions, report)
        else:
            found = movielens.import_movielens(
                files, folder, conventions, negatives=negatives, history=size, seed=seed, progress=report
            )
        for name, path in lookups.items():
            copy_table(path, folder, name)
        weakref.finalize(imported := ImportedLog(folder, found | rows), on_failure.pop_all().close)
        return imported


def _check(format: str, given: Mapping[str, Any]) -> None:
    if format not in _OWN_ARGUMENTS:
        raise BadArgument("format", f"there is no {format!r}; {suggest(format, _OWN_ARGUMENTS)}")
    for name in {name for names in _OWN_ARGUMENTS.values() for name in names} - set(_OWN_ARGUMENTS[format]):
        if given[name] not in ((import_log.__kwdefaults__ or {})[name], [], {}):
            raise BadArgument(name, f"it does not apply to {format}")
    for argument, names in (("table", given["tables"]), ("events", given["events"])):
        if not all(re.fullmatch(r"\w[\w.-]*", name) for name in names or ()):
            raise BadArgument(argument, "a name has only letters, digits and _.-")
    if not all(event and math.isfinite(value) for event, value in (given["reward"] or {}).items()):
        raise BadArgument("reward", "give each event a finite number, such as Exact=3")
    if given["dates"] not in (None, "dmy", "mdy"):
        raise BadArgument("dates", "use dmy or mdy")


@contextmanager
def as_data(data: Source, progress: Progress) -> Iterator[Location]:
    """A data directory. A table in memory is imported first, with its columns found by their usual names."""
    if isinstance(data, str | os.PathLike):
        yield data
    else:
        with tempfile.TemporaryDirectory(prefix="rankstream-") as folder:
            yield import_log(data, folder, progress=progress).path
