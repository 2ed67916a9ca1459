"""The `table` commands, which change and show live tables."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from rankstream.cli.options import Json, with_settings
from rankstream.cli.output import print_json, print_table

if TYPE_CHECKING:
    from rankstream.features.columns.types import DataType
    from rankstream.models.stores.views import View
    from rankstream.stream.settings import Settings

app = typer.Typer(help="Load and look into live tables.", no_args_is_help=True, rich_markup_mode=None)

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

    Example: rankstream table load stock stock.csv --replace
    """
    import difflib
    import re

    from rankstream.features.errors import RankstreamError
    from rankstream.features.graph.tables import LIVE_NAME
    from rankstream.offline.data.tables import current_rows
    from rankstream.stream.kafka.cluster import Kafka
    from rankstream.stream.tools.tables import load_table

    if not re.fullmatch(LIVE_NAME, name):
        raise RankstreamError(f"{name!r} cannot name a live table: use up to 40 ASCII letters, digits and _.-")
    views = _views(settings)
    declared, known = views.get(name), _declared_columns(views[name]) if name in views else {}
    if not (declared or yes) and (meant := difflib.get_close_matches(name, list(views), 1, 0.75)):
        raise RankstreamError(f"no worker has a live table {name!r}; did you mean {meant[0]!r}? If not, add --yes")
    parts = key or (declared.declaration.key if declared else ())
    batches, size = current_rows(file, parts, known), len(parts) or 1
    if not sum(map(len, batches)):
        raise RankstreamError(f"{file} has no rows")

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

    counts = load_table(Kafka(settings), name, rows, replace, confirm)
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

    from rankstream.features.errors import RankstreamError
    from rankstream.models.errors import Stale
    from rankstream.models.stores.live_tables import stored_row
    from rankstream.models.wire.rows import read_key
    from rankstream.stream.kafka.cluster import Kafka
    from rankstream.stream.tools.tables import row_in_topic

    def row() -> dict[str, Any] | None:
        text = key.encode(errors="surrogateescape")
        if view := _views(settings).get(name):
            with suppress(Stale):
                return stored_row(view, read_key(text, len(view.declaration.key) or 1))
        return row_in_topic(Kafka(settings), name, text)

    if (found := row()) is None:
        raise RankstreamError(f"{name} has no row with the key {key!r}")
    print_json(found)


@app.command("list", short_help="Show each live table's rows, age and lag.")
@_with_settings
def list_(settings: "Settings", json: Json = False) -> None:
    """Show each live table's number of rows, the time since its last change, and the records that Redis lacks.

    Example: rankstream table list
    """
    from rankstream.stream.kafka.cluster import Kafka
    from rankstream.stream.tools.tables import summaries

    found = list(summaries(Kafka(settings), _views(settings)))
    if json:
        print_json(found)
    elif found:
        print_table(
            ("table", "topic", "rows", "age in s", "lag"), ((s.name, s.topic, s.rows, s.age_s, s.lag) for s in found)
        )
    else:
        print("There is no live table.")


def _views(settings: "Settings") -> "dict[str, View]":
    from rankstream.models.stores.views import declared_views
    from rankstream.stream.stores import Stores
    from rankstream.stream.tools.tables import table_views

    return table_views(declared_views(redis)) if (redis := Stores(settings).cache) else {}


def _declared_columns(view: "View") -> "dict[str, DataType]":
    from rankstream.models.packages.table_file import named_type

    return {column: named_type(name) for column, name in view.declaration.columns.items()}
