"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from rankstream.cli import (
    auditing,
    building,
    experiments,
    explaining,
    exporting,
    importing,
    inspecting,
    judging,
    learning,
    letters,
    looking,
    publishing,
    serving,
    trying,
)
from rankstream.cli.output import printable

app = typer.Typer(
    help="A streaming re-ranker: Kafka in, lazy features, CatBoost, Kafka out. Start with `rankstream demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": trying.demo,
    "simulate": trying.simulate,
    "import": importing.import_,
    "init": importing.init,
    "features": inspecting.features,
    "train": building.train,
    "pack": building.pack,
    "rank": inspecting.rank,
    "backtest": judging.backtest,
    "tune": judging.tune,
    "audit": auditing.audit,
    "compare-audit": auditing.compare_audit,
    "explain": explaining.explain,
    "profile": explaining.profile,
    "ui": looking.ui,
    "publish": publishing.publish,
    "refresh": publishing.refresh,
    "rollback": publishing.rollback,
    "retire": publishing.retire,
    "status": publishing.status,
    "serve": serving.serve,
    "send": serving.send,
    "tail": serving.tail,
    "dead-letters": letters.dead_letters,
    "load": serving.load,
    "embed": exporting.embed,
    "dataset": exporting.dataset,
    "collect": learning.collect,
    "retrain": learning.retrain,
    "evaluate": learning.evaluate,
    "forget": learning.forget,
}
for name, command in _COMMANDS.items():
    app.command(name, short_help=(command.__doc__ or "").partition("\n")[0])(command)
app.add_typer(experiments.app, name="experiment")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("rankstream"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="rankstream")
    except Exception as error:
        from rankstream.features.errors import RankstreamError

        if os.environ.get("RANKSTREAM_TRACEBACK") or not isinstance(error, RankstreamError | OSError):
            raise
        sys.exit("error: " + "\n".join(map(printable, str(error).split("\n"))))
