"""Makes docs/reference.md from the command line's own definitions, and docs/api.md from the docstrings."""

import inspect
import re
import textwrap
from contextlib import suppress

import typer

import rankstream
from rankstream import candidates, features, policies, testing, text_models
from rankstream.api.backtester import BacktestResult
from rankstream.api.evaluator import EvaluationResult
from rankstream.api.explainer import ExplanationResult
from rankstream.api.importer import ImportedLog
from rankstream.api.results import Result
from rankstream.api.retrainer import RetrainResult
from rankstream.api.tuner import TuningResult
from rankstream.cli import app
from rankstream.offline.training.export import LabelledFeatures
from rankstream.ranking.slate.rules import Rule
from tests.support.servers import ROOT

PAGE, API_PAGE = ROOT / "docs/reference.md", ROOT / "docs/api.md"
SETTINGS = (
    "brokers",
    "redis",
    "packages",
    "prefix",
    "kafka",
    "topic",
    "create_topics",
    "schema_registry",
    "token_provider",
    "config",
)
INTRODUCTION = """# Commands and settings

`scripts/reference` generates this page from the command line. `ALGO` is `file.py`, `file.py:name` or `module:name`.

## Settings

Commands that reach Kafka, Redis or the package store take these options. A flag overrides its variable, and both
override the [TOML file](platform.md#one-file-of-options).

{settings}

| variable with no flag | what it does |
|---|---|
| `RANKSTREAM_REGISTRY_*` | configures the [schema registry's client](platform.md#avro-protobuf-and-json-schema) |
| `RANKSTREAM_HTTP_TOKEN` | gives the [bearer token](http.md#who-may-call) of `serve --http` |
| `RANKSTREAM_TRACEBACK` | shows an error's traceback |
| `RANKSTREAM_UPDATE_SNAPSHOTS` | lets [`assert_snapshot`](debugging.md#unit-tests) write |
| `RANKSTREAM_SAGEMAKER_*` | describe the [SageMaker job](backtesting.md#beyond-one-machine) |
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
    return "\n".join(["| option | meaning |", "|---|---|", *lines]) if rows else ""


def text():
    named = dict(commands(typer.main.get_command(app)))
    parts = [INTRODUCTION.format(settings=table(named["serve"], SETTINGS.__contains__)).strip()]
    for name, command in named.items():
        about, _, example = inspect.cleandoc(command.help).partition("Example: ")
        shared = [f"`{option.opts[0]}`" for option in command.params if option.name in SETTINGS]
        parts += [
            f"## {name}",
            about.strip(),
            f"    {' '.join(example.split())}",
            table(command, lambda name: name not in SETTINGS),
            shared and f"Settings: {', '.join(shared)}.",
        ]
    return "\n\n".join(filter(None, parts)) + "\n"


def described(name, member, level):
    prose, _, example = inspect.getdoc(member).partition(">>> ")
    parts = [f"{'#' * level} {name}"]
    if inspect.isfunction(member) or (inspect.isclass(member) and not issubclass(member, Exception)):
        with suppress(ValueError):
            given = [
                p.replace(annotation=p.empty) for n, p in inspect.signature(member).parameters.items() if n != "self"
            ]
            call = re.sub(r"<(?:function )?([\w.]+)[^>]*>", r"\1", f"{name}{inspect.Signature(given)}")
            parts.append(f"```text\n{textwrap.fill(call, 110, subsequent_indent='    ')}\n```")
    parts += [prose.strip(), example and f"```pycon\n>>> {example}\n```"]
    for inner, method in vars(member).items() if inspect.isclass(member) else ():
        if inspect.isfunction(method) and method.__doc__ and not inner.startswith("_") and not issubclass(member, Rule):
            parts += described(f"{name}.{inner}", method, level + 1)
    return parts


def api_text():
    parts = ["# Python API", "`scripts/reference` generates this page from the docstrings."]
    for module in (rankstream, features, text_models, candidates, policies, testing):
        parts += described(module.__name__, module, 2)
        for name in sorted(module.__all__, key=str.casefold):
            member = getattr(module, name)
            is_ours = getattr(member, "__module__", "").startswith("rankstream")
            if is_ours and (module is rankstream or name not in rankstream.__all__):
                parts += described(name, member, 3)
    parts += ["## Results", "These are the classes that the functions above return."]
    for result in (
        Result,
        ImportedLog,
        BacktestResult,
        TuningResult,
        RetrainResult,
        EvaluationResult,
        ExplanationResult,
        LabelledFeatures,
    ):
        parts += [
            part
            for part in described(result.__name__, result, 3)
            if not part.startswith(f"```text\n{result.__name__}(")
        ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
    API_PAGE.write_text(api_text())
