"""Commands that run an algorithm's code here, with no Kafka."""

import os
import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from rankstream.cli.options import Algo, Json, PackageOption, Prefix, Requests, Set
from rankstream.cli.output import print_json, print_table, printable, warn_of_unknown_fields
from rankstream.options.spellings import named_files
from rankstream.options.values import output_file

if TYPE_CHECKING:
    from rankstream.features.compiler.outline import Entry


def features(
    algo: Algo,
    set_: Set = None,
    graph: Annotated[bool, Option("--graph", help="Draw what each feature is computed from, as a tree.")] = False,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Draw the graph as SVG.")] = None,
    json: Json = False,
) -> None:
    """List an algorithm's features and values: type, scope, inputs, on or off.

    Example: rankstream features algorithm.py --set 'features.*_share=false'
    """
    from rankstream.features.compiler.outline import list_definitions
    from rankstream.ranking.algorithms.hyperparameters import parse_assignments
    from rankstream.ranking.algorithms.loader import load_algorithm

    algorithm = load_algorithm(algo)
    settings = algorithm.hyperparameters(parse_assignments(set_ or ()))
    entries = list_definitions(algorithm.graph, algorithm.features_used(settings))
    if output:
        from rankstream.features.compiler.diagram import draw

        output_file(output).write_text(draw(entries), encoding="utf-8")
    elif json:
        print_json(entries)
    elif graph:
        _print_tree(entries)
    else:
        rows = ((e.name, e.kind, e.type, e.scope, "on" if e.on else "off", ", ".join(e.inputs)) for e in entries)
        print_table(("name", "kind", "type", "scope", "on", "inputs"), rows)


def _print_tree(entries: "list[Entry]") -> None:
    """A node that has been opened once is not opened again."""
    unopened = {entry.name: entry for entry in entries}

    def branches(entry: "Entry", indent: str) -> None:
        for name in entry.inputs:
            last = name == entry.inputs[-1]
            print(indent + ("└── " if last else "├── ") + printable(name))
            inner = unopened.pop(name, None)
            if inner:
                branches(inner, indent + ("    " if last else "│   "))

    for entry in (entry for entry in entries if entry.kind == "feature"):
        print(printable(f"{entry.name}: {entry.type}, {entry.scope}{'' if entry.on else ', off'}"))
        unopened.pop(entry.name, None)
        branches(entry, "")


def rank(
    algo: Algo,
    parameters: PackageOption,
    file: Requests = Path("-"),
    audit: Annotated[bool, Option("--audit", help="Print each request's features instead of its response.")] = False,
    redis: Annotated[
        str | None,
        Option(
            metavar="URL", help="The workers' Redis, for live tables and counters. The variable is RANKSTREAM_REDIS."
        ),
    ] = None,
    prefix: Prefix = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Take live tables and counters from this data directory.")
    ] = None,
    table: Annotated[list[str] | None, Option(metavar="NAME=FILE", help="Take a live table from this file.")] = None,
) -> None:
    """Rank requests from a file, as a worker would, and print the responses as JSON Lines.

    Exits with 1 if any request is invalid or cannot be scored.

    Example: rankstream rank algorithm.py --parameters shop.zip requests.jsonl
    """
    from rankstream.offline.data.files import read_records
    from rankstream.ranker import Ranker
    from rankstream.ranking.clock import unix_ms
    from rankstream.ranking.formats.json_codec import JSON
    from rankstream.ranking.pipeline import runner
    from rankstream.ranking.pipeline.routes import Routes

    redis = redis or (None if data or table else os.environ.get("RANKSTREAM_REDIS"))
    ranker = Ranker(algo, parameters, redis=redis, prefix=prefix, data=data, tables=named_files(table))
    unknown_fields = set[str]()
    routes = Routes({ranker.algorithm.name: ranker.bound}, audit_rate=audit, max_audit_bytes=sys.maxsize)
    lines, failed = ((f"{file}:{number}", text.encode()) for number, text in read_records(file)), False
    # Someone who types or pipes a request at a time expects its answer at once.
    while batch := list(islice(lines, 32 if file.is_file() else 1)):
        now_ms = unix_ms()
        records = [(line if JSON.recognises(line) else b" " + line, now_ms) for _, line in batch]
        answers = runner.answer(records, routes)
        for (place, _), answer in zip(batch, answers, strict=True):
            for output in answer.audits if audit else filter(None, [answer.response]):
                sys.stdout.buffer.write(output + b"\n")
            unknown_fields.update(answer.unknown_fields if len(unknown_fields) < 100 else ())
            if answer.problem:
                print(f"{place}: {printable(answer.problem.message)}", file=sys.stderr)
                failed = True
        sys.stdout.buffer.flush()
    warn_of_unknown_fields(unknown_fields)
    raise Exit(failed)
