"""The `experiment` commands."""

import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Exit, Option, Typer

from rankstream.cli.flags import with_flags
from rankstream.cli.options import (
    Data,
    Json,
    Since,
    Until,
    Wait,
    one_log,
    with_settings,
)
from rankstream.cli.output import print_json, print_table, printable
from rankstream.cli.publish import Name, Version, print_change
from rankstream.options.groups import Objectives
from rankstream.options.values import time_ms

if TYPE_CHECKING:
    from rankstream.offline.learning.experiment_report import ExperimentReport
    from rankstream.stream.deployment.experiments import VariantSpec
    from rankstream.stream.settings import Settings

app = Typer(
    help="Start, ramp, stop and judge A/B tests, with no restart.\n\n"
    "Example: rankstream experiment start shop --variant b=new.zip:10 --by user",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command()
@with_settings()
def start(
    settings: "Settings",
    algorithm: Name,
    variant: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=PKG[:PERCENT]",
            help="A package that answers this percentage of the users. By default it is 10.",
        ),
    ] = None,
    shadow: Annotated[
        list[str] | None,
        Option(metavar="NAME=PKG[:PERCENT]", help="A package that is scored and audited, and never answers."),
    ] = None,
    by: Annotated[str, Option(metavar="FIELD", help="The shared field that names the unit of assignment.")] = "user",
    name: Annotated[str | None, Option(help="A name for the experiment. By default it is the present time.")] = None,
    version: Version = None,
    timeout: Wait = 300,
    json: Json = False,
) -> None:
    """Give some users other packages. The published one is the control.

    Example: rankstream experiment start shop --variant b=new.zip:10 --shadow c=newer.zip
    """
    from rankstream.ranking.experiments import Assigner
    from rankstream.ranking.messages.states import Experiment
    from rankstream.stream.deployment import experiments
    from rankstream.stream.deployment.publisher import Publisher
    from rankstream.stream.kafka.cluster import Kafka
    from rankstream.stream.tools import search

    specs = [
        _variant_spec(entry, is_shadow)
        for entries, is_shadow in ((variant, False), (shadow, True))
        for entry in entries or ()
    ]
    if not specs:
        raise BadParameter("an experiment needs at least one", param_hint="--variant or --shadow")
    publisher = Publisher(settings, timeout)
    name = name or time.strftime("%Y-%m-%d-%H%M%S", time.gmtime())
    print_change(experiments.start(publisher, algorithm, version, name, by, specs), json)
    latest, assigner = search.latest(Kafka(settings), "requests", 100), Assigner(Experiment(name, by, ()))
    if latest and not any(assigner.names_unit(arrival.value) for arrival in latest):
        warning = f"none of the latest {len(latest)} requests has shared.{by}, without which it takes no part"
        print(printable(f"warning: {warning}; see --by"), file=sys.stderr)


@app.command()
@with_settings()
def ramp(
    settings: "Settings",
    algorithm: Name,
    shares: Annotated[
        list[str],
        Argument(metavar="VARIANT=PERCENT...", help="The new percentage of each variant. The control gets the rest."),
    ],
    version: Version = None,
    timeout: Wait = 300,
    json: Json = False,
) -> None:
    """Change variants' shares. Users move only between the control and a variant that changes.

    Example: rankstream experiment ramp shop b=50
    """
    from rankstream.stream.deployment import experiments
    from rankstream.stream.deployment.publisher import Publisher

    percents = {name: _percent(text) for name, _, text in (entry.partition("=") for entry in shares)}
    publisher = Publisher(settings, timeout)
    print_change(experiments.ramp(publisher, algorithm, version, percents), json)


@app.command()
@with_settings()
def stop(
    settings: "Settings",
    algorithm: Name,
    keep: Annotated[
        str, Option(metavar="VARIANT", help="The variant whose package and code everyone gets afterwards.")
    ] = "control",
    version: Version = None,
    timeout: Wait = 300,
    json: Json = False,
) -> None:
    """End the experiment.

    Example: rankstream experiment stop shop --keep b
    """
    from rankstream.stream.deployment import experiments
    from rankstream.stream.deployment.publisher import Publisher

    publisher = Publisher(settings, timeout)
    print_change(experiments.stop(publisher, algorithm, version, keep), json)


@app.command()
@with_flags(Objectives)
def report(
    arguments: dict[str, Any],
    data: Data,
    algo: Annotated[
        str | None,
        Argument(
            metavar="[ALGO]",
            help="The algorithm whose reward counts. By default the reward is the sum of the outcomes' values.",
        ),
    ] = None,
    name: Annotated[str | None, Option(help="The experiment's name. By default it is the latest experiment.")] = None,
    since: Since = None,
    until: Until = None,
    json: Json = False,
) -> None:
    """Give a verdict on each variant from the collected log. Exits with 1 for an unsound split or a broken guard.

    Example: rankstream experiment report algorithm.py --data data/shop --guard order
    """
    from rankstream.offline.data.log import Span
    from rankstream.offline.learning.experiment_report import Judging, report_experiment
    from rankstream.offline.objectives import Objective, parse_guards
    from rankstream.ranking.algorithms.loader import load_algorithm
    from rankstream.ranking.algorithms.model import total_value

    span, objective = Span(time_ms(since, "--since"), time_ms(until, "--until")), arguments.get("objective")
    judging = Judging(
        load_algorithm(algo).reward if algo else total_value,
        Objective.parse(objective) if objective else None,
        parse_guards(arguments.get("guards", ())),
    )
    with one_log(None, data) as log:
        found = report_experiment(log, span, judging, name)
    if json:
        print_json(found)
    else:
        _print_report(found)
    raise Exit(not found.has_passed)


def _print_report(found: "ExperimentReport") -> None:
    print(printable(f"experiment {found.name}, by {found.by}"))
    for phase in found.phases:
        print(f"\nFrom {phase.first} to {phase.last}:\n")
        print_table(
            ("variant", "package", "share", "units", "requests", "degraded", "reward a request", "less the control's"),
            (
                (
                    *(arm.variant, " ".join(arm.packages), f"{arm.percent:g}%", arm.units, arm.requests, arm.degraded),
                    *(arm.reward and f"{arm.reward:.4f}", arm.difference and f"{arm.difference:+.4f}"),
                )
                for arm in phase.arms
            ),
        )
        facts = f"p = {phase.split_p_value:.2g}; {phase.units_in_two_variants} units are in two variants"
        print(f"The split is {'sound' if phase.split_is_sound else 'UNSOUND, so there is no verdict'} ({facts}).")
    print("\nOver all phases, with 95% intervals that hold however often you look:\n")
    print_table(
        ("variant", "in", "less the control's, for a request", ""),
        (
            (finding.variant, effect.reward, effect.difference and f"{effect.difference:+.4f}", effect.verdict or "")
            for finding in found.findings
            for effect in finding.effects
        ),
    )
    print()
    for finding in found.findings:
        print(printable(finding.sentence))


def _variant_spec(entry: str, shadow: bool) -> "VariantSpec":
    from rankstream.models.packages.package import Package
    from rankstream.stream.deployment.experiments import VariantSpec

    name, _, file = entry.partition("=")
    if not file:
        raise BadParameter(f"{entry!r} should be NAME=PKG or NAME=PKG:PERCENT")
    file, share = (
        file.rsplit(":", 1) if ":" in file and not file.endswith(".zip") else (file, "100" if shadow else "10")
    )
    return VariantSpec(name, Package(file), _percent(share), shadow)


def _percent(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent <= 100:
        raise BadParameter(f"{text!r} is not a percentage from 0 to 100")
    if 0 < percent < 1 and not text.endswith("%"):
        raise BadParameter(f"write {percent * 100:g} or {text}%: shares are percentages")
    return percent
