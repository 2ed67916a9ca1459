"""The off-policy evaluation of an algorithm, with a package or with none, on a log."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rankstream.models.packages.package import Package
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Log, Span
from rankstream.offline.data.logged import ExampleReader, Logged
from rankstream.offline.learning.estimators import Evaluation, evaluate
from rankstream.offline.materialize.chunks import scored
from rankstream.offline.materialize.log_sources import load_for_log, with_histories
from rankstream.offline.progress import Progress, no_progress
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import without_package
from rankstream.ranking.pipeline.fallback import fall_back
from rankstream.ranking.pipeline.runner import run
from rankstream.ranking.slate.builder import SlateBuilder
from rankstream.ranking.slate.policy import apply_rules


def evaluate_candidate(
    algorithm: Algorithm,
    package: Package | None,
    log: Log,
    span: Span,
    *,
    changes: Mapping[str, Any] | None = None,
    top: int | None = None,
    user: str | None = None,
    progress: Progress = no_progress,
) -> Evaluation:
    """Evaluate an algorithm with `changes` to its rules and exploration."""
    settings = (Hyperparameters.of(package.manifest) if package else algorithm.hyperparameters()).adjusted(
        changes or {}
    )
    first = next(log.entries(span), None)
    if first is None:
        since = "" if span.since is None else f" from {log.moment(span.since)} on"
        raise DataError(f"{log.path} has no example{since}; those that the package was trained on do not count")
    typed, plain = ExampleReader(algorithm.graph), ExampleReader(None)
    if top is None:
        top = 10 if any(entry.propensity for entry in plain(first).example.ranking or ()) else 1
    with tempfile.TemporaryDirectory() as folder:
        bound = (
            load_for_log(algorithm, package, log, Path(folder), settings)
            if package
            else with_histories(without_package(algorithm, settings), log, Path(folder), packaged=False)
        )

        def builders(examples: Sequence[Logged]) -> Iterable[SlateBuilder]:
            if package is None:
                batches = (run(Batch.of(bound, [logged.example]), [fall_back]) for logged in examples)
                return (builder for batch in batches for builder in batch.builders or ())
            batch = scored(bound, examples)
            return apply_rules(batch.features, batch.scores, bound.program.policy.rules)

        def batches() -> Iterable[tuple[list[Logged], list[Logged]]]:
            done = 0
            for chunk in log.chunks(span):
                yield list(map(typed, chunk)), list(map(plain, chunk))
                progress("weighing examples", done := done + len(chunk), None)

        return evaluate(batches(), builders, settings.exploration, algorithm.reward, top, user)
