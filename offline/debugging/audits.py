"""Feature values for logged requests, in the audit topic's form."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import msgspec

from rankstream.features.columns.types import Floats
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.packages.package import Package
from rankstream.models.ranker import Ranker
from rankstream.models.wire.audits import AuditValues
from rankstream.models.wire.messages import Audit
from rankstream.offline.data.log import Entry, ExampleReader, Log, Logged, Span
from rankstream.offline.data.shown import action_rows, narrowed
from rankstream.offline.materialize.chunks import ChunkEvaluator, located
from rankstream.offline.materialize.code import Code
from rankstream.offline.materialize.counters import rebuild_counters
from rankstream.offline.materialize.log_tables import RebuiltCounters
from rankstream.offline.materialize.materializer import Materializer
from rankstream.offline.materialize.runners import Runner
from rankstream.offline.progress import Progress

_ATTEMPT = "offline"
_PACKAGE = "package.zip"


def audits_as_trained(materializer: Materializer) -> Iterator[bytes]:
    """JSON Lines with no scores, from the data directory's tables and from log tables as each example found them."""
    return (lines for _, lines in materializer.run("computing features", _as_trained))


def audits_as_served(
    code: Code, package: Path, log: Log, span: Span, folder: Path, runner: Runner, progress: Progress
) -> Iterator[bytes]:
    """JSON Lines, as a worker with this package would write them. `folder` is empty, for scratch files."""
    Ranker(code.load(), opened := Package(package))
    rebuilt = rebuild_counters(code.load(), opened, log, folder) is not None
    (folder / _PACKAGE).symlink_to(package.absolute())
    done = 0
    for lines in runner.map(partial(_serving, code, rebuilt), log.chunks(span), folder, light=True):
        progress("computing features", done := done + lines.count(b"\n"), None)
        yield lines


def _as_trained(evaluator: ChunkEvaluator, chunk: Sequence[Entry]) -> bytes:
    batch = list(map(evaluator.read, chunk))
    return _lines(evaluator.algorithm, None, batch, evaluator.evaluate(batch), None)


def _serving(code: Code, rebuilt: bool, folder: Path) -> Callable[[Sequence[Entry]], bytes]:
    ranker = Ranker(code.load(), Package(folder / _PACKAGE), counters=RebuiltCounters(folder).read if rebuilt else None)
    read = ExampleReader(ranker.algorithm.graph)

    def work(chunk: Sequence[Entry]) -> bytes:
        batch = list(map(read, chunk))
        evaluated, scores = located(lambda some: ranker.scoring.score([one.example for one in some]), batch)
        return _lines(ranker.algorithm, ranker.parameters.id, batch, evaluated, scores)

    return work


def _lines(
    algorithm: Algorithm,
    parameters: str | None,
    batch: Sequence[Logged],
    evaluated: FeatureBatch,
    scores: Floats | None,
) -> bytes:
    batch = narrowed(batch, evaluated)
    values = AuditValues(evaluated, packed=False)
    rows = [action_rows(logged, number, evaluated.frame) for number, logged in enumerate(batch)]
    audits = (
        Audit(
            request.id,
            _ATTEMPT,
            request.timestamp,
            algorithm.name,
            algorithm.version,
            parameters,
            [action.id for action in request.actions],
            values.shared(row),
            values.features(rows[row]),
            [None] * len(rows[row]) if scores is None else scores[rows[row]].tolist(),
            evaluated.readings(row),
        )
        for row, request in enumerate(logged.example for logged in batch)
    )
    return msgspec.json.Encoder().encode_lines(audits)
