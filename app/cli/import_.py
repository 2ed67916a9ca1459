"""Commands that turn a user's files into a data directory, and that into a first algorithm."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typer import Argument, BadParameter, Option

from rankstream.cli.options import Json, comma_separated
from rankstream.cli.output import print_json, print_table, printable, progress

Format = Literal["table", "metarank", "svmlight", "open-bandit", "movielens"]


def _column(help: str) -> Any:
    return Option(metavar="COLUMN", help=f"For table: a column {help}")


def import_(
    format: Annotated[Format, Argument(metavar="FORMAT", help=", ".join(get_args(Format)))],
    sources: Annotated[
        list[str], Argument(metavar="SRC...", help="Files, folders of parts or URLs, plain or compressed.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The data directory to write.")],
    request: Annotated[str | None, _column("that has the request's id.")] = None,
    action: Annotated[str | None, _column("that has the action's id.")] = None,
    time: Annotated[str | None, _column("that has the request's time.")] = None,
    position: Annotated[
        str | None, _column("that has the action's position. By default the rows' order counts.")
    ] = None,
    outcome: Annotated[
        list[str] | None, _column("that has an outcome, as numbers, booleans or events. EVENT=COLUMN names it.")
    ] = None,
    outcome_time: Annotated[
        list[str] | None, _column("that has the outcomes' time. EVENT=COLUMN gives it for one event.")
    ] = None,
    reward: Annotated[
        list[str] | None,
        Option(metavar="EVENT=NUMBER", help="For table and metarank: what a word or an event is worth."),
    ] = None,
    events: Annotated[
        list[str] | None,
        Option(metavar="EVENT=FILE", help="For table: a separate file of outcomes, such as clicks or orders."),
    ] = None,
    window: Annotated[
        str,
        Option(metavar="DURATION", help="For table: how long after a showing an event counts, if it names no request."),
    ] = "1d",
    user: Annotated[str | None, _column("that names the user, for --history and --events.")] = None,
    impressions: Annotated[str | None, _column("that counts the action's showings, where outcomes are counts.")] = None,
    repeats: Annotated[
        Literal["add", "largest"] | None,
        Option(
            help="For table: whether the values of one action's event in several rows are added, or the largest counts."
        ),
    ] = None,
    table: Annotated[list[str] | None, Option(metavar="NAME=FILE", help="A lookup table to add.")] = None,
    shared: Annotated[
        list[str] | None, _column("that holds for a whole request. By default all such columns are found.")
    ] = None,
    text: Annotated[list[str] | None, _column("that stays text, whatever it looks like.")] = None,
    ignore: Annotated[list[str] | None, _column("that is left out.")] = None,
    dates: Annotated[Literal["dmy", "mdy"] | None, Option(help="How to read a date such as 01/02/2026.")] = None,
    zone: Annotated[str, Option(help="The time zone of times that name none, such as Europe/Berlin.")] = "UTC",
    history: Annotated[
        int | None,
        Option(min=0, help="How many items a user's history keeps. By default 200, and for a table there is none."),
    ] = None,
    liked: Annotated[
        list[str] | None,
        Option(
            metavar="EVENT",
            help="For table and metarank: an event that counts as liking. By default all rewarded events do.",
        ),
    ] = None,
    negatives: Annotated[
        int, Option(min=0, max=5000, help="For movielens: how many unrated films to add to each example.")
    ] = 20,
    seed: Annotated[int, Option(min=0, help="For movielens: the random seed of the unrated films.")] = 0,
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
            repeats=repeats,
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
    folder: Annotated[
        Path, Argument(metavar="DIR", help="The folder to write algorithm.py and test_algorithm.py into.")
    ],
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
