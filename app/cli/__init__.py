"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from rankstream.cli import (
    audit,
    backtest,
    collect,
    counter,
    dataset,
    dead_letters,
    demo,
    drift,
    experiment,
    explain,
    import_,
    publish,
    rank,
    retrain,
    schema,
    serve,
    table,
    train,
    ui,
)
from rankstream.cli.flags import flag_name, with_flag_names
from rankstream.cli.output import printable

app = typer.Typer(
    help="A re-ranker whose Python features train, backtest and serve. Start with `rankstream demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "simulate": demo.simulate,
    "import": import_.import_,
    "init": import_.init,
    "features": rank.features,
    "train": train.train,
    "pack": train.pack,
    "rank": rank.rank,
    "backtest": backtest.backtest,
    "tune": backtest.tune,
    "audit": audit.audit,
    "compare-audit": audit.compare_audit,
    "drift": drift.drift,
    "explain": explain.explain,
    "profile": explain.profile,
    "ui": ui.ui,
    "publish": publish.publish,
    "refresh": publish.refresh,
    "rollback": publish.rollback,
    "retire": publish.retire,
    "status": publish.status,
    "serve": serve.serve,
    "send": serve.send,
    "tail": serve.tail,
    "dead-letters": dead_letters.dead_letters,
    "load": serve.load,
    "schema": schema.schema,
    "embed": dataset.embed,
    "dataset": dataset.dataset,
    "collect": collect.collect,
    "retrain": retrain.retrain,
    "evaluate": retrain.evaluate,
    "forget": collect.forget,
}
for name, command in _COMMANDS.items():
    app.command(name, short_help=(command.__doc__ or "").partition("\n")[0])(command)
app.add_typer(table.app, name="table")
app.add_typer(counter.app, name="counter")
app.add_typer(experiment.app, name="experiment")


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
    """Run a command, and print an error that the user can act on as one line."""
    try:
        app(prog_name="rankstream")
    except Exception as error:
        from rankstream.features.errors import BadArgument, RankstreamError

        if isinstance(error, BadArgument):
            message = f"Error: Invalid value for {flag_name(error.name)}: {with_flag_names(error.cause)}"
            print(printable(message), file=sys.stderr)
            sys.exit(2)  # As for the options that Typer refuses.
        if os.environ.get("RANKSTREAM_TRACEBACK") or not isinstance(error, RankstreamError | OSError):
            raise
        sys.exit("error: " + "\n".join(map(printable, with_flag_names(str(error)).split("\n"))))
