"""Commands that write and compare feature values."""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

from rankstream.cli.options import (
    Algo,
    Cluster,
    Json,
    LogFile,
    MaybeData,
    MaybePackage,
    Processes,
    Set,
    Since,
    Until,
    one_log,
)
from rankstream.cli.output import print_json, printable, progress
from rankstream.options.values import output_file, time_ms


def audit(
    algo: Algo,
    file: LogFile = None,
    data: MaybeData = None,
    parameters: MaybePackage = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="The file to write, which is compressed if its name ends in .gz. By default it is standard output.",
        ),
    ] = None,
    since: Since = None,
    until: Until = None,
    set_: Set = None,
    processes: Processes = None,
    cluster: Cluster = None,
) -> None:
    """Write logged requests' feature values as the audit topic has them, as JSON Lines.

    With --parameters they are what a worker computes, with scores. Without, they are what training sees.

    Example: rankstream audit algorithm.py --data data/shop -o before.jsonl.gz
    """
    from rankstream.offline.data.files import replacing
    from rankstream.offline.data.log import Span
    from rankstream.offline.debugging import audits
    from rankstream.offline.materialize.materializer import Materializer
    from rankstream.offline.materialize.runners import open_runner
    from rankstream.ranking.algorithms.hyperparameters import parse_assignments
    from rankstream.ranking.algorithms.loader import Code

    if parameters and set_:
        raise BadParameter("a package has its own hyperparameters", param_hint="--set")
    code, span = Code.of(algo), Span(time_ms(since, "--since"), time_ms(until, "--until"))
    with ExitStack() as stack:
        log, folder = stack.enter_context(one_log(file, data)), Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log.require_times(since=since, until=until)
        runner, tell = stack.enter_context(open_runner(processes, cluster)), stack.enter_context(progress())
        target = stack.enter_context(replacing(output_file(output))) if output else sys.stdout.buffer
        if parameters:
            chunks = audits.audits_as_served(code, parameters, log, span, folder, runner, tell)
        else:
            changes = parse_assignments(set_ or ())
            chunks = audits.audits_as_trained(
                Materializer(code, log, folder, span=span, overrides=changes, runner=runner, progress=tell)
            )
        for lines in chunks:
            target.write(lines)


def compare_audit(
    before: Annotated[
        Path, Argument(metavar="BEFORE", help="A file of audits, from `audit`, `rank --audit` or `tail audits`.")
    ],
    after: Annotated[Path, Argument(metavar="AFTER", help="The file of audits to compare it with.")],
    tolerance: Annotated[
        float | None,
        Option(
            min=0,
            help="How far two numbers may differ, absolutely or relatively. By default it is one part in a million.",
        ),
    ] = None,
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="A feature that has a new name.")] = None,
    json: Json = False,
) -> None:
    """Show what differs between two sets of audits, by feature. Exits with 1 if anything does.

    Example: rankstream compare-audit before.jsonl.gz after.jsonl.gz --rename cost=price
    """
    from rankstream.offline.debugging.audit_diff import AuditDiff, compare_files

    if any("=" not in entry for entry in rename or ()):
        raise BadParameter("use OLD=NEW", param_hint="--rename")
    diff = AuditDiff(tolerance, dict(entry.split("=", 1) for entry in rename or ()))
    compare_files(before, after, diff)
    if json:
        print_json(diff.summary())
    else:
        counts = diff.requests
        print("\n".join(map(printable, diff.lines())) or "No feature differs.")
        apart = {
            f"only in {before}": "only_before",
            f"only in {after}": "only_after",
            "without features (degraded, or not sampled)": "degraded",
        }
        others = "".join(f"; {counts[key]:,} are {text}" for text, key in apart.items() if counts[key])
        print(printable(f"{counts['compared']:,} requests were compared{others}"))
    raise Exit(diff.differs)
