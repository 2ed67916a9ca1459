"""The `schema` command."""

from typing import Annotated, Literal

from typer import Option

from rankstream.cli.options import Algo


def schema(
    algo: Algo,
    format_: Annotated[Literal["avro", "protobuf", "json"], Option("--format", help="The language of the schema.")],
    role: Annotated[
        str, Option(help="The topic whose messages it describes: requests, responses, audits, feedback or tables.NAME.")
    ] = "requests",
) -> None:
    """Print the schema of an algorithm's requests, or of another of its topics, for a schema registry.

    Example: rankstream schema algorithm.py --format avro > request.avsc
    """
    from rankstream.ranking.algorithms.loader import load_algorithm
    from rankstream.ranking.formats.schemas.catalog import schema_class
    from rankstream.ranking.formats.schemas.message_types import schema_text

    schema_class(format_.upper())  # Before the user's code, whose folder may shadow a module that it needs.
    print(schema_text(format_.upper(), role, load_algorithm(algo)).rstrip())
