"""The `evaluate` and `retrain` commands."""

from typing import TYPE_CHECKING, Any

from typer import Exit

from rankstream.cli.backtest import print_report
from rankstream.cli.flags import with_flags
from rankstream.cli.options import (
    Json,
    with_settings,
)
from rankstream.cli.output import print_json, print_table, printable, progress
from rankstream.cli.publish import print_change
from rankstream.options.judging import EvaluateOptions
from rankstream.options.training import RetrainOptions

if TYPE_CHECKING:
    from rankstream.stream.settings import Settings


@with_flags(EvaluateOptions)
def evaluate(arguments: dict[str, Any], json: Json = False) -> None:
    """Estimate what a package, with its rules and exploration, would have earned on a log that explored.

    Exits with 1 if the log cannot tell.

    Example: rankstream evaluate algorithm.py --parameters new.zip --data data/shop --set exploration.policy=none
    """
    from rankstream.api import evaluator

    with progress() as tell:
        result = evaluator.evaluate(**arguments, progress=tell)
    found = result.report
    if json:
        print_json(found)
        return
    left_out = "".join(f"; {count:,} {reason} are left out" for reason, count in found.skipped.items())
    print(f"Reward for a request in the top {found.top}, from {found.examples:,} examples{left_out}\n")
    lines = ((name, format(e, "+.5f" if e is found.difference else ".5f")) for name, e in result.estimates.items())
    print_table(("", "estimate [95% interval]"), lines)
    print(f"\nEffective sample size {found.effective_sample_size:,.0f}; mean weight {found.mean_weight:.2f}")
    if found.refusal:
        print(f"warning: {found.refusal}")


@with_settings()
@with_flags(RetrainOptions)
def retrain(settings: "Settings", arguments: dict[str, Any], json: Json = False) -> None:
    """Train on the latest data, and publish if a backtest against the serving package passes the gate. It suits cron.

    During an experiment it retrains every arm, and publishes all or none. Exits with 1 if the gate fails, and with 0
    if it published or nothing was new.

    Example: rankstream retrain algorithm.py --data data/shop --train 30d
    """
    from rankstream.api import retrainer

    with progress() as tell:
        result = retrainer.retrain(**arguments, settings=settings, progress=tell)
    if json:
        print_json({"published": result.published, "report": result.report, "variants": result.variant_reports})
    elif result.report:
        print_report(result.report, gate=True)
        for name, report in result.variant_reports.items():
            print(f"\nVariant {printable(name)}:")
            print_report(report, gate=True)
        if result.change:
            print_change(result.change, json=False)
    else:
        print("Nothing is new since the serving package was trained.")
    raise Exit(bool(result.report and not result.published))
