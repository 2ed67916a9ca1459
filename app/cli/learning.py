"""Commands of the learning loop: collect, forget, evaluate and retrain."""

import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from rankstream.cli.judging import AllowDrop, AllowSlowdown, Train, User, print_report
from rankstream.cli.options import (
    Algo,
    AllowLeaks,
    AllowUnmatched,
    Data,
    Json,
    MaybePackage,
    Processes,
    Set,
    Since,
    Until,
    Wait,
    duration_ms,
    milliseconds,
    one_log,
    with_settings,
)
from rankstream.cli.output import print_json, print_table, printable, progress
from rankstream.cli.publishing import print_change

if TYPE_CHECKING:
    from rankstream.models.packages.package import Package
    from rankstream.models.wire.messages import DesiredState
    from rankstream.stream.settings import Settings


@with_settings("brokers", "prefix", "kafka")
def collect(
    settings: "Settings",
    data: Annotated[Path, Option("--data", "--output", "-o", metavar="DIR", help="The data directory to add to.")],
    window: Annotated[str, Option(metavar="DURATION", help="How long after a response its feedback counts.")] = "1h",
    flush: Annotated[bool, Option("--flush", help="Also write the examples whose window is still open.")] = False,
    every: Annotated[str | None, Option(metavar="DURATION", help="Go on collecting, at this interval.")] = None,
    algorithm: Annotated[str | None, Option(metavar="NAME", help="Needed where the topics carry several.")] = None,
    json: Json = False,
) -> None:
    """Join requests, responses, audits and feedback into examples, going on from where it last stopped.

    Example: rankstream collect --data data/shop --window 30m --every 5m
    """
    from functools import partial

    from rankstream.models.errors import Unavailable
    from rankstream.offline.learning import collecting
    from rankstream.stream.kafka import Kafka
    from rankstream.stream.tools.catching_up import read_new

    window_ms, every_ms = duration_ms(window, "--window") or 0, duration_ms(every, "--every")
    if flush and every:
        raise BadParameter("it would lose the feedback that comes after each round", param_hint="--flush with --every")
    read, stopping = partial(read_new, Kafka(settings)), threading.Event()
    if every:
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    while True:
        try:
            counts = collecting.collect(data, read, window_ms, algorithm=algorithm, flush=flush)
            if json:
                print_json(counts)
            else:
                print_table((f"collected into {data}", "count"), ((name, f"{n:,}") for name, n in counts.items()))
                sys.stdout.flush()
        except Unavailable as error:
            if not every:
                raise
            print(f"warning: {printable(str(error))}", file=sys.stderr)
        if every_ms is None or stopping.wait(every_ms / 1000):
            return


@with_settings("redis", "prefix")
def forget(
    settings: "Settings",
    who: Annotated[str, Argument(metavar="FIELD=VALUE", help="A shared field or a feedback key, such as user=u-17.")],
    data: Annotated[list[Path] | None, Option(metavar="DIR", help="A data directory to delete them from.")] = None,
    no_log: Annotated[bool, Option("--no-log", help="There is no data directory: delete only counters.")] = False,
    json: Json = False,
) -> None:
    """Delete one user's live counters, and their examples and audits.

    Example: rankstream forget user=u-17 --data data/shop
    """
    from collections import Counter

    from rankstream.features.errors import RankstreamError
    from rankstream.offline.learning import forgetting
    from rankstream.stream.parameters.stores import open_counters

    field, _, value = who.partition("=")
    if not (field and value):
        raise BadParameter("use FIELD=VALUE, such as user=u-17", param_hint="FIELD=VALUE")
    counters, counts = open_counters(settings), Counter[str]()
    counts["counters"] = counters.forget(field, value) if counters else 0
    for folder in data or ():
        counts.update(forgetting.forget(folder, field, value))
    if json:
        print_json(counts)
    else:
        print_table(("deleted", "count"), counts.items())
    if not (data or no_log):
        raise RankstreamError(
            "their examples and audits are not deleted; name each data directory with --data, or give --no-log if "
            "there is none"
        )
    if not counts.total():
        print(f"warning: nothing has {who!r}; check the field's name, and --data", file=sys.stderr)


def evaluate(
    algo: Algo,
    data: Data,
    parameters: MaybePackage = None,
    top: Annotated[
        int | None, Option(min=1, max=100, help="How many positions. By default 1, or up to 10 with propensities.")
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
    from rankstream.features.errors import RankstreamError
    from rankstream.models.hyperparameters import parse_assignments
    from rankstream.models.loading import load_algorithm
    from rankstream.models.packages.package import Package
    from rankstream.offline.data.log import Span
    from rankstream.offline.learning.candidates import evaluate_candidate

    algorithm, package = load_algorithm(algo), Package(parameters) if parameters else None
    span, changes = Span(milliseconds(since, "--since"), milliseconds(until, "--until")), parse_assignments(set_ or ())
    with one_log(None, data) as log, progress() as tell:
        log.require_times(since=since, until=until)
        found = evaluate_candidate(algorithm, package, log, span, changes=changes, top=top, user=user, progress=tell)
    if found.refusal and not force:
        raise RankstreamError(found.refusal)
    if json:
        print_json(found)
        return
    left_out = "".join(f"; {count:,} {reason} are left out" for reason, count in found.skipped.items())
    print(f"Reward for a request in the top {found.top}, from {found.examples:,} examples{left_out}\n")
    rows = {"logged": found.logged, "candidate, IPS": found.ips, "candidate, SNIPS": found.snips}
    lines = [(name, f"{one:.5f}") for name, one in rows.items()] + [("SNIPS less logged", f"{found.difference:+.5f}")]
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
    """Train on the latest data, and publish if a backtest against the serving package passes the gate. For cron.

    Exits with 1 if the gate fails, and with 0 if it published, nothing was new or an experiment is running.

    Example: rankstream retrain algorithm.py --data data/shop --train 30d
    """
    from rankstream.models.hyperparameters import parse_assignments
    from rankstream.offline.backtest.comparing import Gate
    from rankstream.offline.compute.code import Code
    from rankstream.offline.data.remote import local_copy
    from rankstream.offline.learning import retraining
    from rankstream.stream.parameters.publishing import Publisher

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
        report, package = retraining.retrain(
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
                lambda state: retraining.successor(algorithm, package, serving, published(state), output),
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
