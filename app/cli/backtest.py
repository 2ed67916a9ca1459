"""Commands that judge algorithms on a log: backtest and tune."""

import json as json_module
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from rankstream.cli import options
from rankstream.cli.options import (
    Algo,
    Cluster,
    Data,
    Json,
    Processes,
    SageMaker,
    Set,
    Until,
)
from rankstream.cli.output import print_json, print_table, printable, progress

if TYPE_CHECKING:
    from rankstream.offline.backtest.backtester import Report

Windows = Annotated[
    int | None,
    Option(min=1, help="The number of windows. By default there are 3, and each tests a tenth of the examples."),
]
Test = Annotated[str | None, Option(metavar="DURATION", help="A test window's length, such as 10m, 6h or 1d.")]
Lag = Annotated[
    str | None, Option(metavar="DURATION", help="The time between the end of training and the start of the test.")
]
Train = Annotated[
    str | None, Option(metavar="DURATION", help="The length of time to train on. By default it is all of the past.")
]
TestFrom = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help="The time at which the test starts, or in a log with no times the number of examples before it.",
    ),
]
K = Annotated[
    int, Option("--k", "-k", min=1, help="How many of the top positions NDCG, coverage and diversity look at.")
]
Metric = Annotated[
    str | None,
    Option(help="The metric that decides. By default it is NDCG, or log_loss where no request has two actions."),
]
User = Annotated[
    str | None,
    Option(
        metavar="FIELD",
        help="The shared field that names a user, for the intervals. By default it is one with a usual name.",
    ),
]
Cache = Annotated[
    str | None,
    Option(
        metavar="DIR",
        envvar="RANKSTREAM_CACHE",
        help="The folder that keeps finished windows, or `none`. By default it is in your cache folder.",
    ),
]
AllowDrop = Annotated[float, Option(min=0, help="The loss in the metric that the gate allows.")]
AllowSlowdown = Annotated[float, Option(min=0, help="The ratio of cost per request that the gate allows.")]


def backtest(
    algos: Annotated[
        list[str], Argument(metavar="ALGO...", help="The algorithms to compare. The others must beat the first.")
    ],
    data: Data,
    against: Annotated[
        str | None,
        Option(
            metavar="[ALGO=]FILE",
            help="A package or a model's file to beat instead, which is tested as it is. ALGO names its own code.",
        ),
    ] = None,
    features: options.Features = None,
    trained_until: options.TrainedUntil = None,
    set_: Set = None,
    try_: Annotated[
        list[str] | None,
        Option(
            "--try", metavar="'KEY=VALUE ...'", help="One more candidate: the last ALGO with these hyperparameters."
        ),
    ] = None,
    windows: Windows = None,
    test: Test = None,
    lag: Lag = None,
    train: Train = None,
    test_from: TestFrom = None,
    until: Until = None,
    k: K = 10,
    metric: Metric = None,
    objective: Annotated[
        str | None,
        Option(
            metavar="EVENT[:value]", help="Decide by this event alone. With :value, its values count, as for revenue."
        ),
    ] = None,
    guard: Annotated[
        list[str] | None,
        Option(
            metavar="EVENT[:value][=DROP]", help="Also fail the gate if a candidate is clearly worse in this event."
        ),
    ] = None,
    user: User = None,
    segment: Annotated[list[str] | None, Option(metavar="FIELD", help="Also report by this shared field.")] = None,
    diverse_by: Annotated[
        str | None, Option(metavar="TABLE.COLUMN", help="Also report how much the top actions differ in this column.")
    ] = None,
    gate: Annotated[bool, Option("--gate", help="Exit with 1 if a candidate is worse or slower than allowed.")] = False,
    allow_drop: AllowDrop = 0.0,
    allow_slowdown: AllowSlowdown = 2.0,
    allow_leaks: options.AllowLeaks = False,
    html: Annotated[
        Path | None, Option("--html", "--report", "-o", metavar="FILE", help="Write the report as a page, with plots.")
    ] = None,
    cache: Cache = None,
    processes: Processes = None,
    cluster: Cluster = None,
    sagemaker: SageMaker = False,
    json: Json = False,
) -> None:
    """Train on the past, test on the future, and compare with the shown order, popularity and each other.

    Example: rankstream backtest old.py new.py --data data/shop --gate --html report.html
    """

    from rankstream.api import backtester
    from rankstream.ranking.algorithms.hyperparameters import parse_assignments

    if html:
        options.check_output(html)
    code, _, file = ("", "", against) if not against or Path(against).exists() else against.rpartition("=")
    with progress() as tell:
        result = backtester.backtest(
            algos,
            data,
            against=file,
            against_code=code or None,
            features=options.comma_separated([features]) if features else None,
            trained_until=trained_until,
            hyperparameters=parse_assignments(set_ or ()),
            tries={text: parse_assignments(text.split() if text.count("=") > 1 else [text]) for text in try_ or ()},
            windows=windows,
            test=test,
            lag=lag,
            train=train,
            test_from=test_from,
            until=until,
            k=k,
            metric=metric,
            objective=objective,
            guards=_guards(guard),
            user=user,
            segments=segment or (),
            diverse_by=diverse_by,
            allow_drop=allow_drop,
            allow_slowdown=allow_slowdown,
            allow_leaks=allow_leaks,
            cache=cache,
            processes=processes,
            cluster=cluster,
            sagemaker=sagemaker,
            progress=tell,
        )
    report = result.report
    if html:
        result.save(html)
    if json:
        print_json(report)
    else:
        print_report(report, gate)
        print("\n" + printable(f"wrote {html}" if html else "--html FILE writes this as a page, with plots."))
    raise Exit(gate and not report.passed)


def print_report(report: "Report", gate: bool) -> None:
    """Print a backtest's report as tables, with the gate's verdict if it is asked for."""
    first, last = report.windows[0], report.windows[-1]
    windows = f"{len(report.windows)} test window{'s' * (first is not last)}"
    print(f"{windows}, from {first.tested_from} to {last.tested_until}", end="")
    print(f" ({report.reused} results were cached)" if report.reused else "")
    print(f"{report.requests:,} requests count; {report.left_out:,} have no reward or one action, and are left out\n")
    print_table(
        ("", *(name.replace("_", " ") for name in report.metrics), "µs"),
        (
            (
                result.name,
                *(_number(result.metrics.get(name)) for name in report.metrics),
                result.cost_us and round(result.cost_us),
            )
            for result in report.results
        ),
    )
    print(f"\nPaired differences in {report.metric}, with 95% intervals, resampled by {printable(report.unit)}:\n")
    main = (difference for difference in report.differences if difference.metric == report.metric)
    print_table(("candidate", "against", "difference", ""), ((d.candidate, d.against, d.text, d.verdict) for d in main))
    if guarded := [difference for difference in report.decisive if difference.metric != report.metric]:
        print()
        rows = ((d.metric, d.candidate, d.against, d.text, d.verdict) for d in guarded)
        print_table(("guard", "candidate", "against", "difference", ""), rows)
    if report.segments:
        print()
        print_table(
            (f"{report.metric} by segment", "requests", "candidate", "", "against", "", "difference", ""),
            (
                (
                    *(f"{s.field}={s.value}", s.requests, d.candidate, _number(s.means.get(d.candidate))),
                    *(d.against, _number(s.means.get(d.against)), d.text, d.verdict),
                )
                for s in report.segments
                for d in s.differences
            ),
        )
    for line in (f"{result.name}: {text}" for result in report.results for text in result.warnings):
        print(f"\nwarning: {printable(line)}")
    if gate:
        print(
            "\nThe gate passes." if report.passed else "\nThe gate fails:", *map(printable, report.failures), sep="\n  "
        )


def tune(
    algo: Algo,
    data: Data,
    space: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=RANGE",
            help="A hyperparameter to search, and its range: 3..8, 0.01..0.3:log or a|b|c. By default it "
            "searches depth, learning rate and L2.",
        ),
    ] = None,
    trials: Annotated[int, Option(min=1, help="How many settings to try.")] = 20,
    ablate: Annotated[
        bool, Option("--ablate", help="Do not search, but try the algorithm without each feature in turn.")
    ] = False,
    without: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN",
            help="Do not search, but try the algorithm without all the features that match this pattern.",
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, help="The random seed of the search.")] = 0,
    set_: Set = None,
    windows: Windows = None,
    test: Test = None,
    lag: Lag = None,
    train: Train = None,
    test_from: TestFrom = None,
    until: Until = None,
    k: K = 10,
    metric: Metric = None,
    user: User = None,
    cache: Cache = None,
    processes: Processes = None,
    cluster: Cluster = None,
    json: Json = False,
) -> None:
    """Search hyperparameters, or try features off, on a backtest's windows. The last one is kept for the verdict.

    Example: rankstream tune algorithm.py --data data/shop --space model.depth=3..8 --trials 12
    """
    from rankstream.api.backtester import cache_folder, schedule_of
    from rankstream.offline.backtest.backtester import contenders_of, open_window_runner
    from rankstream.offline.backtest.measurement import MetricSettings
    from rankstream.offline.backtest.tuner import Tuner
    from rankstream.offline.materialize.runners import open_runner
    from rankstream.ranking.algorithms.hyperparameters import parse_assignments

    if space and (ablate or without):
        raise BadParameter("search a space or take features away, not both at once", param_hint="--space")
    (contender,) = contenders_of([algo], parse_assignments(set_ or ()), {})
    assert contender.code
    schedule, metric_settings = (
        schedule_of(windows, test, lag, train, test_from, until),
        MetricSettings(contender.code, k, user),
    )
    with (
        progress() as tell,
        open_runner(processes, cluster) as runner,
        open_window_runner(data, metric_settings, runner, cache_folder(cache), tell) as window_runner,
    ):
        tuner = Tuner(window_runner, contender, schedule, metric)
        found = tuner.ablate(without or ()) if ablate or without else tuner.search(space or (), trials, seed)
    if json:
        print_json(found)
        return
    spelt = [
        " ".join(f"{key}={json_module.dumps(value, separators=(',', ':'))}" for key, value in trial.settings.items())
        for trial in found.trials
    ]
    print(f"{found.metric} is {found.current:.4f} as it stands, over {found.windows} windows\n")
    print_table(
        ("settings", found.metric, "difference", ""),
        (
            (
                text,
                _number(trial.value),
                trial.difference and trial.difference.text,
                trial.difference and trial.difference.verdict,
            )
            for text, trial in zip(spelt, found.trials, strict=True)
        ),
    )
    print("\nThe best of many looks better than it is. Judge it on the window that was held back:\n")
    kept = {"--test-from": found.held_back_from, "--until": until, "--lag": lag, "--train": train, "--try": spelt[0]}
    given = [part for pair in (*kept.items(), *(("--set", entry) for entry in set_ or ())) if pair[1] for part in pair]
    print(printable("  " + shlex.join(["rankstream", "backtest", algo, "--data", data, *map(str, given)])))


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:.4f}"


def _guards(entries: list[str] | None) -> dict[str, float]:
    try:
        parts = (entry.partition("=") for entry in options.comma_separated(entries))
        drops = {event: float(drop or 0) for event, _, drop in parts}
    except ValueError:
        drops = {"": -1}
    if not all(drop >= 0 for drop in drops.values()):
        raise BadParameter(
            "use EVENT, or EVENT=DROP with a drop of 0 or more, such as order=0.01", param_hint="--guard"
        )
    return drops
