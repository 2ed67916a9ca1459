"""The `table` commands, which change and show live tables."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rankstream.cli.options import Json, with_settings
from rankstream.cli.output import print_json, print_table

if TYPE_CHECKING:
    from rankstream.features.columns.types import DataType
    from rankstream.stream.settings import Settings
    from rankstream.stream.telemetry.live import Declaration

app = typer.Typer(help="Load, look into and drop live tables.", no_args_is_help=True, rich_markup_mode=None)

Name = Annotated[str, Argument(metavar="NAME", help="The live table.")]
_with_settings = with_settings("brokers", "redis", "prefix", "kafka")


@app.command(short_help="Send the rows of a file that differ from the table's.")
@_with_settings
def load(
    settings: "Settings",
    name: Name,
    file: Annotated[Path, Argument(metavar="FILE", help="A CSV, JSON or Parquet file, or a folder of such parts.")],
    replace: Annotated[bool, Option("--replace", help="Also delete the rows that the file lacks.")] = False,
    yes: Annotated[
        bool, Option("--yes", help="Go on if --replace deletes most of the table, or the name is like another table's.")
    ] = False,
    key: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN",
            help="A column that is part of the key. By default the key is the declared one, or the first column.",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Send the rows of a file that differ from the table's. The columns that running workers declare are checked first.

    A row that has ended or is marked as deleted is deleted. A file with no rows declares the table empty.

    Example: rankstream table load stock stock.csv --replace
    """
    import difflib
    import re

    from rankstream.features.errors import RankstreamError
    from rankstream.features.graph.tables import LIVE_NAME
    from rankstream.stream.deployment.heartbeats import read_heartbeats
    from rankstream.stream.kafka.cluster import Kafka
    from rankstream.stream.live.table_topic import TableTopic
    from rankstream.stream.stores.stores import Stores
    from rankstream.stream.tools.tables import running_declarations, table_views

    if not re.fullmatch(LIVE_NAME, name):
        raise RankstreamError(f"{name!r} cannot name a live table: use up to 40 ASCII letters, digits and _.-")
    stores = Stores(settings)
    views, running = table_views(stores), running_declarations(read_heartbeats(stores.serving)).get(name, [])
    declared = views[name].declaration if name in views else None
    similar = difflib.get_close_matches(name, list(views), 1, 0.75)
    if similar and not (declared or yes):
        raise RankstreamError(f"no worker has a live table {name!r}; did you mean {similar[0]!r}? If not, add --yes")
    key_names = key or (declared.key if declared else ())
    batches, removed_keys = _checked_rows(file, key_names, running, declared)
    size = len(key_names) or 1

    def rows() -> Iterator[tuple[Any, dict[str, Any]]]:
        for batch in batches:
            keys = zip(*(column.to_pylist() for column in batch.columns[:size]), strict=True)
            cells = batch.select(range(size, batch.num_columns)).to_pylist()
            yield from zip(keys, cells or [{}] * len(batch), strict=True)

    def confirm(deleted: int, before: int) -> None:
        question = f"{file} lacks {deleted:,} of the {before:,} rows of {name}, and --replace would delete them"
        if 2 * deleted > before and not (
            yes or (sys.stdin.isatty() and typer.confirm(f"{question}. Go on?", err=True))
        ):
            raise RankstreamError(f"{question}; check the file and its key column, or add --yes")

    counts = TableTopic(Kafka(settings), name, key_names).load(rows, replace, confirm, removed_keys)
    if json:
        print_json(counts)
    else:
        print_table((f"rows of {name}", "count"), ((fate, f"{count:,}") for fate, count in counts.items()))
    if views and not declared:
        print(f"warning: no worker has a live table {name!r} yet; they have {', '.join(views)}", file=sys.stderr)


@app.command(short_help="Print one row.")
@_with_settings
def get(
    settings: "Settings",
    name: Name,
    key: Annotated[str, Argument(metavar="KEY", help='A key of several parts is a JSON array, such as ["u1", "b2"].')],
) -> None:
    """Print one row as JSON: as the workers have it, or if they have not caught up, as the topic has it.

    Example: rankstream table get stock sku-17
    """
    from contextlib import suppress

    from rankstream.features.errors import RankstreamError, Stale
    from rankstream.ranking.formats.row_keys import read_key
    from rankstream.stream.kafka.cluster import Kafka
    from rankstream.stream.live.table_topic import TableTopic
    from rankstream.stream.live.table_view import stored_row
    from rankstream.stream.stores.stores import Stores
    from rankstream.stream.tools.tables import table_views

    def row() -> dict[str, Any] | None:
        spelling, view = key.encode(errors="surrogateescape"), table_views(Stores(settings)).get(name)
        if view:
            with suppress(Stale):
                return stored_row(view, read_key(spelling, view.declaration.key))
        return TableTopic(Kafka(settings), name, view.declaration.key if view else ()).row(spelling)

    found = row()
    if found is None:
        raise RankstreamError(f"{name} has no row with the key {key!r}")
    print_json(found)


@app.command("list", short_help="Show each live table's rows, age and lag.")
@_with_settings
def list_(settings: "Settings", json: Json = False) -> None:
    """Show each live table's number of rows, the time since its last change, and the records that Redis lacks.

    Example: rankstream table list
    """
    from rankstream.stream.kafka.cluster import Kafka
    from rankstream.stream.stores.stores import Stores
    from rankstream.stream.tools.tables import summaries, table_views

    found = list(summaries(Kafka(settings), table_views(Stores(settings))))
    if json:
        print_json(found)
    elif found:
        print_table(
            ("table", "topic", "rows", "age in s", "lag"), ((s.name, s.topic, s.rows, s.age_s, s.lag) for s in found)
        )
    else:
        print("There is no live table.")


@app.command(short_help="Remove a live table that no running worker declares.")
@_with_settings
def drop(
    settings: "Settings",
    name: Name,
    yes: Annotated[bool, Option("--yes", help="Do not ask first, as it does on a terminal.")] = False,
) -> None:
    """Remove a live table that no running worker declares: its rows in Redis, and its topic.

    A topic that --topic names is another team's, and stays. So does the table's history in a data directory.

    Example: rankstream table drop stock
    """
    from rankstream.stream.kafka.cluster import Kafka
    from rankstream.stream.stores.stores import Stores
    from rankstream.stream.tools.tables import drop_table

    if sys.stdin.isatty() and not yes:
        typer.confirm(f"Delete every row of {name}?", abort=True, err=True)
    removed = drop_table(Kafka(settings), Stores(settings), name)
    print(f"Removed {' and '.join(removed)}." if removed else f"{name} has only another team's topic, which stays.")


def _checked_rows(
    path: Path, key_names: Sequence[str], running: Sequence["Declaration"], remembered: "Declaration | None"
) -> tuple[list[Any], list[tuple[str, ...]]]:
    """A file's rows as Arrow batches, and the keys that it removes.

    They fit what each running worker declares. With none, the types of an earlier one are a guide.
    """
    from rankstream.offline.data.files import NoRows
    from rankstream.offline.data.table_reader import read_table

    optional = _column_types([remembered] if remembered and not running else [])
    try:
        for declaration in running[1:]:  # Two may give one column different types.
            with read_table(path, _column_types([declaration]), key_names) as file:
                list(file.rows())
        with read_table(path, _column_types(running[::-1]), key_names, optional=optional, with_others=True) as file:
            file.check_keys()
            return list(file.rows()), file.removed_keys()
    except NoRows:
        return [], []


def _column_types(declarations: Sequence["Declaration"]) -> "dict[str, DataType]":
    from rankstream.models.packages.table_file import named_type

    return {column: named_type(name) for declared in declarations for column, name in declared.columns.items()}
