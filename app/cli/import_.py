"""Commands that turn a user's files into a data directory, and that into a first algorithm."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typer import Argument, BadParameter, Option

from rankstream.cli.options import Json, comma_separated
from rankstream.cli.output import print_json, print_table, printable, progress

Format = Literal["table", "metarank", "svmlight", "open-bandit", "movielens"]


def _column(help: str) -> Any:
    return Option(metavar="COLUMN", help=f"table: {help}")


def import_(
    format: Annotated[Format, Argument(metavar="FORMAT", help=", ".join(get_args(Format)))],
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
    from rankstream.api.importer import import_log
    from rankstream.offline.importers.writer import REWARDED

    files = _named(events, "--events")
    with progress() as report:
        imported = import_log(
            list(sources),
            output,
            format=format,
            request=request,
            action=action,
            time=time,
            position=position,
            outcome=comma_separated(outcome),
            outcome_time=comma_separated(outcome_time),
            reward=_rewards(reward),
            events={event: [file for name, file in files if name == event] for event, _ in files},
            window=window,
            user=user,
            impressions=impressions,
            tables=dict(_named(table, "--table")),
            shared=comma_separated(shared),
            text=comma_separated(text),
            ignore=comma_separated(ignore),
            dates=dates,
            zone=zone,
            history=history,
            liked=liked or (),
            negatives=negatives,
            seed=seed,
            progress=report,
        )
    if json:
        described = {"columns": imported.columns} if imported.columns else {}
        print_json(imported.counts | described | {REWARDED: imported.rewarded_share})
        return
    if imported.columns:
        print_table(("column", "became"), imported.columns.items())
        print()
    print_table((f"wrote {output}", "count"), ((name, f"{count:,}") for name, count in imported.counts.items()))
    print(f"\n{imported.rewarded_share:.1%} of the shown actions earned something.")


def _named(entries: list[str] | None, option: str) -> list[tuple[str, str]]:
    pairs = [entry.partition("=")[::2] for entry in entries or ()]
    if not all(place for _, place in pairs):
        raise BadParameter("use NAME=FILE", param_hint=option)
    return pairs


def _rewards(entries: list[str] | None) -> dict[str, float]:
    try:
        return {word.strip(): float(number) for word, _, number in (entry.rpartition("=") for entry in entries or ())}
    except ValueError:
        raise BadParameter("use EVENT=NUMBER, such as Exact=3", param_hint="--reward") from None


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
