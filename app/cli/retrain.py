"""The `evaluate` and `retrain` commands."""

import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from rankstream.api.arguments import duration_ms
from rankstream.cli.backtest import AllowDrop, AllowSlowdown, Train, User, print_report
from rankstream.cli.options import (
    Algo,
    AllowLeaks,
    AllowUnmatched,
    Data,
    Features,
    Json,
    MaybePackage,
    Processes,
    Set,
    Since,
    TrainedUntil,
    Until,
    Wait,
    comma_separated,
    with_settings,
)
from rankstream.cli.output import print_json, print_table, printable, progress
from rankstream.cli.publish import print_change

if TYPE_CHECKING:
    from rankstream.models.packages.package import Package
    from rankstream.ranking.messages.states import DesiredState
    from rankstream.stream.settings import Settings


def evaluate(
    algo: Algo,
    data: Data,
    parameters: MaybePackage = None,
    model: Annotated[
        Path | None, Option(metavar="FILE", help="A model that was trained elsewhere, to use in place of a package.")
    ] = None,
    features: Features = None,
    trained_until: TrainedUntil = None,
    top: Annotated[
        int | None,
        Option(
            min=1,
            max=100,
            help="How many of the top positions count. By default it is 1, or up to 10 if the log has propensities.",
        ),
    ] = None,
    set_: Set = None,
    since: Since = None,
    until: Until = None,
    user: User = None,
    force: Annotated[bool, Option("--force", help="Print estimates even where the overlap is too thin.")] = False,
    json: Json = False,
) -> None:
    """Estimate what a package, with its rules and exploration, would have earned on a log that explored.

    Exits with 1 if the log cannot tell.

    Example: rankstream evaluate algorithm.py --parameters new.zip --data data/shop --set exploration.policy=none
    """
    from rankstream.api import evaluator
    from rankstream.ranking.algorithms.hyperparameters import parse_assignments

    with progress() as tell:
        result = evaluator.evaluate(
            algo,
            data,
            parameters,
            model=model,
            features=comma_separated([features]) if features else None,
            trained_until=trained_until,
            top=top,
            hyperparameters=parse_assignments(set_ or ()),
            since=since,
            until=until,
            user=user,
            force=force,
            progress=tell,
        )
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
def retrain(
    settings: "Settings",
    algo: Algo,
    data: Data,
    train: Train = None,
    set_: Set = None,
    allow_drop: AllowDrop = 0.0,
    allow_slowdown: AllowSlowdown = 2.0,
    allow_leaks: AllowLeaks = False,
    allow_unmatched: AllowUnmatched = False,
    user: User = None,
    processes: Processes = None,
    during_experiment: Annotated[
        bool, Option("--during-experiment", help="Also replace the control of a running experiment.")
    ] = False,
    timeout: Wait = 300,
    json: Json = False,
) -> None:
    """Train on the latest data, and publish if a backtest against the serving package passes the gate. It suits cron.

    Exits with 1 if the gate fails, and with 0 if it published, nothing was new or an experiment is running.

    Example: rankstream retrain algorithm.py --data data/shop --train 30d
    """
    from rankstream.offline.backtest.comparison import Gate
    from rankstream.offline.data.remote import local_copy
    from rankstream.offline.learning import retrainer
    from rankstream.ranking.algorithms.hyperparameters import parse_assignments
    from rankstream.ranking.algorithms.loader import Code
    from rankstream.stream.deployment.publisher import Publisher

    code, publisher = Code.of(algo), Publisher(settings, timeout)
    algorithm = code.load()

    def published(state: "DesiredState") -> "Package | None":
        if state.running and not during_experiment:
            note = f"The experiment {state.experiment} is running, so its control stays; see --during-experiment."
            if json:
                print_json({"published": None, "report": None})
            print(printable(note), file=sys.stderr if json else sys.stdout)
            raise Exit
        return publisher.package_of(state)

    serving, change = published(publisher.state(algorithm.name, algorithm.version)), None
    with local_copy(data) as path, tempfile.TemporaryDirectory() as folder, progress() as tell:
        report, package = retrainer.retrain(
            code,
            path,
            serving,
            Path(folder, "package.zip"),
            changes=parse_assignments(set_ or ()),
            train_ms=duration_ms(train, "--train"),
            gate=Gate(allow_drop, allow_slowdown, allow_leaks),
            user=user,
            processes=processes,
            allow_unmatched=allow_unmatched,
            progress=tell,
        )
        if package:
            output = Path(folder, "successor.zip")
            change = publisher.publish_over(
                algorithm.name,
                algorithm.version,
                lambda state: retrainer.successor(algorithm, package, serving, published(state), output),
            )
    if json:
        print_json({"published": change and change.state.parameters, "report": report})
    elif report:
        print_report(report, gate=True)
        if change:
            print_change(change, json=False)
    else:
        print("Nothing is new since the serving package was trained.")
    raise Exit(bool(report and not package))
