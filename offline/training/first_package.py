"""The first package of models that were trained elsewhere."""

import tempfile
from itertools import islice
from pathlib import Path

from rankstream.features.errors import brief
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import WHOLE, Log, Span
from rankstream.offline.materialize.materializer import Materializer
from rankstream.offline.training.diagnosis import UnmatchedTable
from rankstream.offline.training.fitter import Fitter
from rankstream.offline.training.live_checks import model_faults
from rankstream.offline.training.model_files import check_ranked_classes, describe_file
from rankstream.offline.training.packer import Changes, refuse
from rankstream.offline.training.trainer import GOLDEN_CANDIDATES, log_warning, write_package
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.pipeline.binding import BoundProgram


def first_package(
    algorithm: Algorithm,
    log: Log,
    output: Path,
    changes: Changes,
    *,
    force: bool = False,
    span: Span = WHOLE,
    will_serve: bool = True,
) -> Package:
    """Write a package of models that were trained elsewhere, with the data directory's tables."""
    with tempfile.TemporaryDirectory() as folder:
        materializer = Materializer(algorithm, log, Path(folder), span=span, overrides=changes.hyperparameters)
        for name, file in changes.models.items():
            materializer.builder.add_model(name, *describe_file(algorithm, materializer.hyperparameters, name, file))
        check_ranked_classes(algorithm, materializer.hyperparameters, materializer.builder.models)
        evaluator = materializer.evaluator()
        for chunk in materializer.log.chunks():
            evaluator.evaluate(list(map(evaluator.read, chunk)))
            if not any(evaluator.unmatched.values()):
                break
        for table, key in evaluator.unmatched.items():
            if key is not None:
                refuse(f"{UnmatchedTable(table, brief(key))}; check its key column", force)
        fitter = Fitter(materializer, 1, log_warning)
        for name, model in algorithm.models(materializer.hyperparameters).items():
            if callable(model.model.scorer) and name not in changes.models:
                fitter.fit(name)
        sample = list(map(evaluator.read, islice(materializer.log.entries(), GOLDEN_CANDIDATES)))

        def check(bound: BoundProgram) -> None:
            for fault in model_faults(bound, changes.models, sample):
                refuse(fault, force or not will_serve)

        return write_package(materializer, output, sample, changes.label, None, {}, will_serve, check)
