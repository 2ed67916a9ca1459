"""Commands that judge algorithms on a log: backtest and tune."""

import json as json_module
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from rankstream.cli.flags import with_flag_names, with_flags
from rankstream.cli.options import (
    Json,
)
from rankstream.cli.output import print_json, print_table, printable, progress
from rankstream.options.judging import BacktestOptions, TuneOptions
from rankstream.options.values import output_file

if TYPE_CHECKING:
    from rankstream.offline.backtest.backtester import Report


@with_flags(BacktestOptions)
def backtest(
    arguments: dict[str, Any],
    gate: Annotated[bool, Option("--gate", help="Exit with 1 if a candidate is worse or slower than allowed.")] = False,
    html: Annotated[
        Path | None, Option("--html", "--report", "-o", metavar="FILE", help="Write the report as a page, with plots.")
    ] = None,
    json: Json = False,
) -> None:
    """Train on the past, test on the future, and compare with the shown order, popularity and each other.

    Example: rankstream backtest old.py new.py --data data/shop --gate --html report.html
    """
    from rankstream.api import backtester

    if html:
        output_file(html)
    against = arguments.get("against")
    if against and not Path(against).exists():
        code, _, file = against.rpartition("=")
        arguments |= {"against": file, "against_code": code or None}
    with progress() as tell:
        result = backtester.backtest(**arguments, progress=tell)
    if html:
        result.save(html)
    if json:
        print_json(result.report)
    else:
        print_report(result.report, gate)
        print("\n" + printable(f"wrote {html}" if html else "--html FILE writes this as a page, with plots."))
    raise Exit(gate and not result.passed)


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
    guarded = [difference for difference in report.decisive if difference.metric != report.metric]
    if guarded:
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
    warnings = (f"{result.name}: {text}" for result in report.results for text in result.warnings)
    for line in (*warnings, *report.segment_warnings):
        print(f"\nwarning: {printable(line)}")
    if gate:
        failures = (printable(with_flag_names(failure)) for failure in report.failures)
        print("\nThe gate passes." if report.passed else "\nThe gate fails:", *failures, sep="\n  ")


@with_flags(TuneOptions)
def tune(arguments: dict[str, Any], json: Json = False) -> None:
    """Search hyperparameters, or try features off, on a backtest's windows. The last one is kept for the verdict.

    Example: rankstream tune algorithm.py --data data/shop --space model.depth=3..8 --trials 12
    """
    from rankstream.api import tuner

    with progress() as tell:
        found = tuner.tune(**arguments, progress=tell).report
    if json:
        print_json(found)
        return
    print(
        f"{found.metric} is {found.current:.4f} as it stands, over {found.windows} window{'s' * (found.windows != 1)}\n"
    )
    rows = []
    for trial in found.trials:
        difference = (trial.difference.text, trial.difference.verdict) if trial.difference else (None, None)
        rows.append((" ".join(_assignments(trial.settings)), _number(trial.value), *difference))
    print_table(("settings", found.metric, "difference", ""), rows)

    command = ["rankstream", "backtest", arguments["algorithm"], "--data", arguments["data"]]
    command += ["--test-from", str(found.held_back_from)]
    for name in ("until", "lag", "train"):
        command += [f"--{name}", arguments[name]] if name in arguments else []
    command += ["--try", " ".join(_assignments(found.trials[0].settings))]
    for assignment in _assignments(arguments.get("hyperparameters", {})):
        command += ["--set", assignment]
    print("\nThe best of many looks better than it is. Judge it on the window that was held back:\n")
    print(printable("  " + shlex.join(command)))


def _assignments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={json_module.dumps(value, separators=(',', ':'))}" for key, value in settings.items()]


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:.4f}"
