"""The importer of a log that has named columns, with a row for each action, slate or event."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rankstream.offline.data.database import scratch_database
from rankstream.offline.importers.examples import examples_of
from rankstream.offline.importers.histories import with_histories
from rankstream.offline.importers.outcomes import join_outcomes
from rankstream.offline.importers.plan import infer_plan
from rankstream.offline.importers.roles import Columns
from rankstream.offline.importers.writer import write_data
from rankstream.offline.progress import Progress, no_progress

DAY_MS = 86_400_000


def import_table(
    sources: Sequence[Path],
    output: Path,
    columns: Columns,
    progress: Progress = no_progress,
    *,
    events: Mapping[Path, str] | None = None,
    window_ms: int = DAY_MS,
    history: int | None = None,
    liked_events: Sequence[str] = (),
) -> dict[str, Any]:
    """Write a data directory, and return what each column became, with counts of what was read.

    `events` has files of outcomes, each with its event.
    """
    with scratch_database() as database:
        progress("reading rows", 0, None)
        plan = infer_plan(database, sources, events or {}, columns, shares_user=history is not None)
        counts = Counter(plan.requests.counts)
        for file in (plan.log, *plan.event_files):
            counts.update(file.counts)
        outcomes = join_outcomes(plan.log, plan.requests, plan.event_files, window_ms, counts, columns.repeats)
        examples = examples_of(plan, outcomes)
        if history is not None:
            examples = with_histories(database, examples, [plan.user_field()], history, liked_events)
        written = write_data(output, examples, {}, progress)
        return dict(+counts) | written | {"columns": plan.describe()}
