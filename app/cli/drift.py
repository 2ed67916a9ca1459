"""The `drift` command."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

from rankstream.cli.options import Algo, Json, PackageOption, Since, Until
from rankstream.cli.output import print_json, print_table, printable
from rankstream.options.values import output_file, time_ms

_LEAST_ROWS = 10


def drift(
    algo: Algo,
    parameters: PackageOption,
    file: Annotated[
        Path | None, Argument(metavar="[AUDITS]", help="A file from `tail audits`, in place of those in --data.")
    ] = None,
    data: Annotated[str | None, Option(metavar="DIR|URL", help="A data directory that `collect` has written.")] = None,
    last: Annotated[int, Option(min=100, help="How many of the latest audited requests to compare.")] = 2_000,
    since: Since = None,
    until: Until = None,
    threshold: Annotated[float, Option(min=0, max=1, help="The distance past which a feature has drifted.")] = 0.15,
    skew_threshold: Annotated[
        float, Option(min=0, max=1, help="The share of a feature's values that may differ offline.")
    ] = 0.01,
    report: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report with plots.")] = None,
    json: Json = False,
) -> None:
    """Compare served features with those of training, and with what the same requests give offline.

    It exits with 1 if any feature is past a threshold.

    Example: rankstream drift algorithm.py --parameters shop.zip --data data/shop --report drift.html
    """
    from rankstream.models.packages.package import Package
    from rankstream.offline.data.log import Log, Span
    from rankstream.offline.data.remote import local_copy
    from rankstream.offline.debugging import drift_page
    from rankstream.offline.debugging.drift import audit_files, drift_report
    from rankstream.ranking.algorithms.loader import load_algorithm

    if not (file or data):
        raise BadParameter("give a file of audits, or a data directory", param_hint="AUDITS or --data")
    span = Span(time_ms(since, "--since"), time_ms(until, "--until"))
    report = report and output_file(report)
    with ExitStack() as stack:
        folder = stack.enter_context(local_copy(data)) if data else None
        found = drift_report(
            load_algorithm(algo),
            Package(parameters),
            [file] if file else audit_files(folder or Path()),
            Log(folder) if folder else None,
            last=last,
            span=span,
            threshold=threshold,
            skew_threshold=skew_threshold,
        )
    if report:
        report.write_text(drift_page.render(found), "utf-8")
    flagged = {*found.drifted, *found.skewed}
    if json:
        print_json(found)
    else:
        rows = (
            (
                feature.name,
                f"{feature.distance:.2f}" + " (missing share only)" * feature.varies_with_time,
                f"{feature.missing:.1%}",
                f"{feature.missing_in_training:.1%}",
                None if feature.skew is None else f"{feature.skew:.1%}",
            )
            for at, feature in enumerate(found.features)
            if at < _LEAST_ROWS or feature.name in flagged
        )
        print_table(("feature", "distance", "missing", "in training", "differs offline"), rows)
        print(f"\nCompared {found.requests:,} requests with training, and {found.recomputed:,} with offline.")
        print(printable(f"Drifted: {', '.join(found.drifted) or 'none'}."))
        if found.recomputed:
            print(printable(f"Different offline: {', '.join(found.skewed) or 'none'}."))
    raise Exit(bool(flagged))
