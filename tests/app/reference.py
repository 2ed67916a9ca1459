"""Makes docs/reference.md from the command line's own definitions."""

import inspect
import re

import typer

from rankstream.cli import app
from tests.support.servers import ROOT

PAGE = ROOT / "docs/reference.md"
SETTINGS = ("brokers", "redis", "packages", "prefix", "kafka")
INTRODUCTION = """# Commands and settings

`scripts/reference` generates this page from the command line. `ALGO` is `file.py`, `file.py:name` or `module:name`.

## Settings

A flag beats its variable. Commands that reach Kafka, Redis or the package store take these:

{settings}

| variable only | does |
|---|---|
| `RANKSTREAM_HTTP_TOKEN` | the [bearer token](http.md#who-may-call) of `serve --http` |
| `RANKSTREAM_TRACEBACK` | shows an error's traceback |
| `RANKSTREAM_UPDATE_SNAPSHOTS` | lets [`assert_snapshot`](debugging.md#unit-tests) write |
| `RANKSTREAM_SAGEMAKER_*` | the [SageMaker job](backtesting.md#beyond-one-machine) |
"""


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def table(command, wanted):
    context = typer.Context(command)
    records = filter(None, (one.get_help_record(context) for one in command.params if wanted(one.name)))
    rows = [
        [f"`{re.sub(' <[^|>]*>', '', name)}`", " ".join(text.split()).replace("*", r"\*")] for name, text in records
    ]
    lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
    return "\n".join(["| option | |", "|---|---|", *lines]) if rows else ""


def text():
    named = dict(commands(typer.main.get_command(app)))
    parts = [INTRODUCTION.format(settings=table(named["serve"], SETTINGS.__contains__)).strip()]
    for name, command in named.items():
        about, _, example = inspect.cleandoc(command.help).partition("Example: ")
        shared = [f"`--{one.name}`" for one in command.params if one.name in SETTINGS]
        parts += [
            f"## {name}",
            about.strip(),
            f"    {' '.join(example.split())}",
            table(command, lambda name: name not in SETTINGS),
            shared and f"Settings: {', '.join(shared)}.",
        ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
