"""Commands that turn a user's files into a data directory, and that into a first algorithm."""

from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from rankstream.cli.flags import with_flags
from rankstream.cli.options import Json
from rankstream.cli.output import print_json, print_table, printable, progress
from rankstream.options.importing import Format, ImportOptions


@with_flags(ImportOptions)
def import_(
    arguments: dict[str, Any],
    format: Annotated[Format, Argument(metavar="FORMAT", help=", ".join(get_args(Format)))],
    sources: Annotated[
        list[str], Argument(metavar="SRC...", help="Files, folders of parts or URLs, plain or compressed.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The data directory to write.")],
    json: Json = False,
) -> None:
    """Turn a log into a data directory. A table is CSV, TSV, Parquet or JSON.

    Example: rankstream import table log.csv --request search --action sku --time at --outcome click -o data
    """
    from rankstream.api.importer import import_log
    from rankstream.offline.importers.writer import REWARDED

    with progress() as tell:
        imported = import_log(list(sources), output, format=format, **arguments, progress=tell)
    if json:
        described = {"columns": imported.columns} if imported.columns else {}
        print_json(imported.counts | described | {REWARDED: imported.rewarded_share})
        return
    if imported.columns:
        print_table(("column", "became"), imported.columns.items())
        print()
    print_table((f"wrote {output}", "count"), ((name, f"{count:,}") for name, count in imported.counts.items()))
    if imported.rewarded_share is not None:
        print(f"\n{imported.rewarded_share:.1%} of the shown actions earned something.")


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
