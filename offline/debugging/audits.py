"""Feature values for logged requests, in the audit topic's form."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import msgspec

from rankstream.features.runtime.garbage import without_collections
from rankstream.features.runtime.sources import from_source
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import Entry, Log, Span
from rankstream.offline.data.logged import ExampleReader, Logged
from rankstream.offline.data.shown import action_rows, narrowed
from rankstream.offline.materialize.chunks import ChunkEvaluator, scored
from rankstream.offline.materialize.dated_tables import staged_tables
from rankstream.offline.materialize.log_sources import load_for_log
from rankstream.offline.materialize.log_tables import RebuiltCounters
from rankstream.offline.materialize.materializer import Materializer
from rankstream.offline.materialize.runners import Runner
from rankstream.offline.progress import Progress
from rankstream.ranking.algorithms.loader import Code
from rankstream.ranking.formats.audit_values import AuditValues
from rankstream.ranking.messages.responses import Audit
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import load_package

_ATTEMPT = "offline"
_PACKAGE = "package.zip"


def audits_as_trained(materializer: Materializer) -> Iterator[bytes]:
    """JSON Lines with no scores, from the data directory's tables and from log tables as each example found them."""
    return (lines for _, lines in materializer.run("computing features", _as_trained))


def audits_as_served(
    code: Code, package: Path, log: Log, span: Span, folder: Path, runner: Runner, progress: Progress
) -> Iterator[bytes]:
    """JSON Lines, as a worker with this package would write them. `folder` is empty, for scratch files."""
    load_for_log(code.load(), Package(package), log, folder)  # It stages the live data in the folder.
    (folder / _PACKAGE).symlink_to(package.absolute())
    done = 0
    for lines in runner.map(partial(_serving, code, log.timed), log.chunks(span), folder, light=True):
        done += lines.count(b"\n")
        progress("computing features", done, None)
        yield lines


def _as_trained(evaluator: ChunkEvaluator, chunk: Sequence[Entry]) -> bytes:
    examples = list(map(evaluator.read, chunk))
    return _lines(examples, evaluator.evaluate(examples))


def _serving(code: Code, has_counters: bool, folder: Path) -> Callable[[Sequence[Entry]], bytes]:
    algorithm = code.load()
    live = staged_tables(algorithm.graph.tables.values(), folder).as_sources()
    if has_counters:
        live |= from_source(RebuiltCounters(folder), algorithm.counter_tables)
    bound = load_package(algorithm, Package(folder / _PACKAGE), live)
    read = ExampleReader(bound.algorithm.graph)

    def work(chunk: Sequence[Entry]) -> bytes:
        examples = list(map(read, chunk))
        return _lines(examples, scored(bound, examples))

    return without_collections(work)


def _lines(examples: Sequence[Logged], batch: Batch) -> bytes:
    return msgspec.json.Encoder().encode_lines(audits_of(examples, batch))


def audits_of(examples: Sequence[Logged], batch: Batch) -> list[Audit]:
    """The audits, with each action's values in the slot where it was shown."""
    bound, values, audits = batch.bound, AuditValues(batch.features), []
    name, version, package_id = bound.algorithm.name, bound.algorithm.version, bound.parameters.package_id
    frame = batch.features.frame
    for number, logged in enumerate(narrowed(examples, batch)):
        request = logged.example
        rows = action_rows(logged, number, frame) if frame.layers else slice(*frame.bounds[number : number + 2])
        ids = [action.id for action in request.actions]
        scores = batch.scores[rows].tolist() if bound.parameters.package else [None] * len(ids)
        counters = batch.reader.counter_readings(number) if batch.reader.counts else None
        content = (ids, values.shared(number), values.features(rows), scores, counters)
        audits.append(Audit(request.id, _ATTEMPT, request.timestamp, name, version, package_id, *content))
    return audits
