"""Commands that turn a user's files into a data directory, and that into a first algorithm."""

import math
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Context, Option

from rankstream.cli.options import Json, duration_ms
from rankstream.cli.output import print_json, print_table, printable, progress

Format = Literal["table", "metarank", "svmlight", "open-bandit", "movielens"]

_DATES = ("dates", "zone")
_COLUMNS = ("request", "action", "time", "position", "outcome", "outcome_time", "impressions", "user", "shared")
_OWN_OPTIONS = {
    "table": (*_COLUMNS, "text", "ignore", "events", "window", "reward", "history", "liked", *_DATES),
    "metarank": ("reward", "history", "liked"),
    "svmlight": (),
    "open-bandit": _DATES,
    "movielens": ("history", "negatives", "seed", *_DATES),
}
_HISTORY = 200


def _column(help: str) -> Any:
    return Option(metavar="COLUMN", help=f"table: {help}")


def import_(
    context: Context,
    format: Annotated[Format, Argument(metavar="FORMAT", help=", ".join(_OWN_OPTIONS))],
    sources: Annotated[
        list[str], Argument(metavar="SRC...", help="Files, folders of parts or URLs, plain or compressed.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The data directory to write.")],
    request: Annotated[str | None, _column("the request's id.")] = None,
    action: Annotated[str | None, _column("the action's id.")] = None,
    time: Annotated[str | None, _column("when the request was made.")] = None,
    position: Annotated[str | None, _column("where the action was shown. By default, in the rows' order.")] = None,
    outcome: Annotated[list[str] | None, _column("numbers, booleans or events. EVENT=COLUMN renames it.")] = None,
    outcome_time: Annotated[list[str] | None, _column("when an outcome happened. EVENT=COLUMN is for one.")] = None,
    reward: Annotated[
        list[str] | None, Option(metavar="EVENT=NUMBER", help="table, metarank: what a word or an event is worth.")
    ] = None,
    events: Annotated[
        list[str] | None, Option(metavar="EVENT=FILE", help="table: a file of outcomes, such as clicks or orders.")
    ] = None,
    window: Annotated[
        str, Option(metavar="DURATION", help="table: how long after a showing an event that names no request counts.")
    ] = "1d",
    user: Annotated[str | None, _column("who made the request, for --history and --events.")] = None,
    impressions: Annotated[str | None, _column("how often the action was shown, where outcomes are counts.")] = None,
    table: Annotated[list[str] | None, Option(metavar="NAME=FILE", help="A lookup table to add.")] = None,
    shared: Annotated[list[str] | None, _column("holds for a whole request. By default, all that do.")] = None,
    text: Annotated[list[str] | None, _column("stays text, whatever it looks like.")] = None,
    ignore: Annotated[list[str] | None, _column("is left out.")] = None,
    dates: Annotated[Literal["dmy", "mdy"] | None, Option(help="How to read a date such as 01/02/2026.")] = None,
    zone: Annotated[str, Option(help="Of times that name none, such as Europe/Berlin.")] = "UTC",
    history: Annotated[
        int | None,
        Option(min=0, help="How many items a user's history keeps. By default 200, and for a table there is none."),
    ] = None,
    liked: Annotated[
        list[str] | None,
        Option(metavar="EVENT", help="table, metarank: what counts as liking. By default, all that earns."),
    ] = None,
    negatives: Annotated[int, Option(min=0, max=5000, help="movielens: unrated films to add to an example.")] = 20,
    seed: Annotated[int, Option(min=0, help="movielens: of those samples.")] = 0,
    json: Json = False,
) -> None:
    """Turn a log into a data directory. A table is CSV, TSV, Parquet or JSON.

    Example: rankstream import table log.csv --request search --action sku --time at --outcome click -o data
    """
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    from rankstream.offline.data.column_types import Conventions
    from rankstream.offline.data.remote import local_copy
    from rankstream.offline.data.tables import table_batches
    from rankstream.offline.importers import metarank, movielens, open_bandit, svmlight
    from rankstream.offline.importers.roles import Columns
    from rankstream.offline.importers.table import import_table
    from rankstream.offline.importers.writer import REWARDED, copy_table

    for option in context.command.params:
        foreign = option.name not in _OWN_OPTIONS[format] and any(
            option.name in names for names in _OWN_OPTIONS.values()
        )
        if foreign and context.params[option.name or ""] not in (option.default, (), []):
            raise BadParameter(f"it does not apply to {format}", param_hint=option.opts[0])
    try:
        conventions = Conventions(None if dates is None else dates == "dmy", ZoneInfo(zone))
    except (ZoneInfoNotFoundError, ValueError):
        raise BadParameter("use a name such as Europe/Berlin", param_hint="--zone") from None
    with ExitStack() as stack:
        files, report = [stack.enter_context(local_copy(source)) for source in sources], stack.enter_context(progress())
        tables, outcomes = (
            [(name, stack.enter_context(local_copy(place))) for name, place in _named(given, option)]
            for given, option in ((table, "--table"), (events, "--events"))
        )
        rows = {name: sum(map(len, table_batches(path))) for name, path in tables}
        size, rewards = _HISTORY if history is None else history, _rewards(reward)
        found: dict[str, Any]
        if format == "table":
            lists = _split(outcome), _split(shared), _split(text), _split(ignore)
            later = _split(outcome_time), user, impressions, rewards
            found = import_table(
                files,
                output,
                Columns(request, action, time, position, *lists, conventions, *later),
                report,
                events={path: name for name, path in outcomes},
                window_ms=duration_ms(window, "--window") or 0,
                history=history,
                liked_events=liked or (),
            )
        elif format == "metarank":
            found = metarank.import_metarank(
                files, output, history=size, liked_events=liked or (), rewards=rewards, progress=report
            )
        elif format == "svmlight":
            found = svmlight.import_svmlight(files, output, report)
        elif format == "open-bandit":
            found = open_bandit.import_open_bandit(files, output, conventions, report)
        else:
            found = movielens.import_movielens(
                files, output, conventions, negatives=negatives, history=size, seed=seed, progress=report
            )
        for name, path in tables:
            copy_table(path, output, name)
    share = found.pop(REWARDED)
    found |= rows
    if json:
        print_json(found | {REWARDED: share})
        return
    described: Any = found.pop("columns", None)
    if described:
        print_table(("column", "became"), described.items())
        print()
    print_table((f"wrote {output}", "count"), ((name, f"{count:,}") for name, count in found.items()))
    print(f"\n{share:.1%} of the shown actions earned something.")


def _named(entries: list[str] | None, option: str) -> list[tuple[str, str]]:
    pairs = [entry.partition("=")[::2] for entry in entries or ()]
    if not all(re.fullmatch(r"\w[\w.-]*", name) and place for name, place in pairs):
        raise BadParameter("use NAME=FILE, with a name of letters, digits and _.-", param_hint=option)
    return pairs


def _rewards(entries: list[str] | None) -> dict[str, float]:
    try:
        rewards = {
            word.strip(): float(number) for word, _, number in (entry.rpartition("=") for entry in entries or ())
        }
    except ValueError:
        rewards = {"": 0}
    if "" in rewards or not all(map(math.isfinite, rewards.values())):
        raise BadParameter("use EVENT=NUMBER, such as Exact=3", param_hint="--reward")
    return rewards


def _split(entries: list[str] | None) -> list[str]:
    """An option may be repeated, or list its columns with commas."""
    return [name.strip() for entry in entries or () for name in entry.split(",")]


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Gets algorithm.py and test_algorithm.py.")],
    data: Annotated[
        str | None, Option("--from", metavar="DATA", help="A data directory, to propose features from.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace those files if they are there.")] = False,
    json: Json = False,
) -> None:
    """Write an algorithm and its test: a starter, or one with a feature for each usable field of your data.

    Example: rankstream init ranker --from data/ranklens
    """
    from rankstream.offline.scaffold.project import write_project

    with progress() as report:
        project = write_project(folder, data, force=force, progress=report)
    if json:
        print_json(project)
        return
    print(printable(f"wrote {' and '.join(project.files)}, with {project.features} features"))
    for note in project.notes:
        print(f"  {printable(note)}")
    print(printable(f"Next: rankstream backtest {project.files[0]} --data {data or 'DIR'}"))
