"""Feature values for logged requests, in the audit topic's form."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from rankstream.models.packages.package import Package
from rankstream.offline.data.log import Entry, ExampleReader, Log, Logged, Span
from rankstream.offline.data.shown import action_rows, narrowed
from rankstream.offline.materialize.chunks import ChunkEvaluator, scored
from rankstream.offline.materialize.dated_tables import staged_tables
from rankstream.offline.materialize.log_sources import context_for_log
from rankstream.offline.materialize.log_tables import RebuiltCounters
from rankstream.offline.materialize.materializer import Materializer
from rankstream.offline.materialize.runners import Runner
from rankstream.offline.progress import Progress
from rankstream.ranking.algorithms.loader import Code
from rankstream.ranking.formats.audits import AuditValues
from rankstream.ranking.messages.responses import Audit
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.context import package_context

_ATTEMPT = "offline"
_PACKAGE = "package.zip"


def audits_as_trained(materializer: Materializer) -> Iterator[bytes]:
    """JSON Lines with no scores, from the data directory's tables and from log tables as each example found them."""
    return (lines for _, lines in materializer.run("computing features", _as_trained))


def audits_as_served(
    code: Code, package: Path, log: Log, span: Span, folder: Path, runner: Runner, progress: Progress
) -> Iterator[bytes]:
    """JSON Lines, as a worker with this package would write them. `folder` is empty, for scratch files."""
    rebuilt = context_for_log(code.load(), Package(package), log, folder).counters is not None
    (folder / _PACKAGE).symlink_to(package.absolute())
    done = 0
    for lines in runner.map(partial(_serving, code, rebuilt), log.chunks(span), folder, light=True):
        progress("computing features", done := done + lines.count(b"\n"), None)
        yield lines


def _as_trained(evaluator: ChunkEvaluator, chunk: Sequence[Entry]) -> bytes:
    examples = list(map(evaluator.read, chunk))
    return _lines(examples, evaluator.evaluate(examples))


def _serving(code: Code, rebuilt: bool, folder: Path) -> Callable[[Sequence[Entry]], bytes]:
    counters = RebuiltCounters(folder) if rebuilt else None
    context = package_context(code.load(), Package(folder / _PACKAGE), counters=counters)
    context = replace(context, live=staged_tables(context.tables_read, folder))
    read = ExampleReader(context.algorithm.graph)

    def work(chunk: Sequence[Entry]) -> bytes:
        examples = list(map(read, chunk))
        return _lines(examples, scored(context, examples))

    return work


def _lines(examples: Sequence[Logged], batch: Batch) -> bytes:
    return msgspec.json.Encoder().encode_lines(audits_of(examples, batch))


def audits_of(examples: Sequence[Logged], batch: Batch) -> list[Audit]:
    """The audits, with each action's values in the slot where it was shown."""
    context, values, audits = batch.context, AuditValues(batch.features, packed=False), []
    name, version, package_id = context.algorithm.name, context.algorithm.version, context.package_id
    for number, logged in enumerate(narrowed(examples, batch)):
        request, rows = logged.example, action_rows(logged, number, batch.features.frame)
        ids, scores = (
            [action.id for action in request.actions],
            batch.scores[rows].tolist() if context.package else [None] * len(rows),
        )
        content = (ids, values.shared(number), values.features(rows), scores, batch.readings(number))
        audits.append(Audit(request.id, _ATTEMPT, request.timestamp, name, version, package_id, *content))
    return audits
