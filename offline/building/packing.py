"""A new package from an old one, with some members replaced and no training."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from rankstream.features.errors import RankstreamError, suggest
from rankstream.models.algorithm import Algorithm
from rankstream.models.blend import blend_of
from rankstream.models.errors import PackageError
from rankstream.models.packages import goldens
from rankstream.models.packages.manifest import GOLDENS
from rankstream.models.packages.package import Package
from rankstream.models.scoring import Scoring
from rankstream.offline.building.fitting import Fitter
from rankstream.offline.building.model_files import ModelFile, describe_file
from rankstream.offline.building.staging import Staging
from rankstream.offline.building.training import GOLDEN_CANDIDATES, log_warning, write_package
from rankstream.offline.compute.passes import Passes
from rankstream.offline.data.log import ExampleReader, Log


def pack(
    algorithm: Algorithm,
    source: Package,
    output: Path,
    *,
    tables: Mapping[str, Path],
    blobs: Mapping[str, Path],
    models: Mapping[str, ModelFile],
    without: Collection[str] = (),
    changes: Mapping[str, Any] | None = None,
    data: Path | None = None,
    label: str | None = None,
) -> Package:
    """The golden requests are the old package's, or else the first examples in `data`."""
    manifest, graph = source.manifest, algorithm.graph
    for kind, given, known in (
        ("table", tables, graph.tables),
        ("blob", blobs, graph.blobs),
        ("model", dict.fromkeys(without), manifest.models),
    ):
        for name in given.keys() - set(known):
            raise RankstreamError(f"{algorithm} has no {kind} {name!r}; {suggest(name, known)}")
    source.check_members()
    # New goldens would vouch for any code, so the old ones must vouch for this code first.
    goldens.verify(Scoring(algorithm, source, rules=False))
    # A second model must not take the ranking from the one that has it by being the only one.
    if len(manifest.models) == 1 and models.keys() - manifest.models.keys() and not manifest.hyperparameters.score:
        ((only, info),) = manifest.models.items()
        changes = ({} if len(info.classes or ()) > 2 or only in without else {"score": only}) | dict(changes or {})
    recorded = goldens.read_goldens(source)
    requests = [golden.inputs for golden in recorded]

    def candidates(scoring: Scoring) -> Sequence[goldens.Inputs]:
        if data:
            read = ExampleReader(graph)
            return [
                goldens.inputs_of(scoring, read(one).example) for one in islice(Log(data).entries(), GOLDEN_CANDIDATES)
            ]
        try:
            return [goldens.without_unread(scoring, inputs) for inputs in requests]
        except PackageError as error:
            raise PackageError(f"{error}; give --data, for new ones") from None

    with tempfile.TemporaryDirectory() as folder:
        staging = Staging(Path(folder))
        staging.tables |= manifest.tables
        staging.models |= {name: info for name, info in manifest.models.items() if name not in without}
        for name, path in tables.items():
            staging.add_table_file(graph.tables[name], path)
        for name, path in blobs.items():
            staging.add_blob(name, path)
        for name, file in models.items():
            staging.add_model(name, *describe_file(algorithm, manifest.hyperparameters, name, file))
        gone = (
            own for name, info in manifest.models.items() if name in (*models, *without) for own in info.members(name)
        )
        for member in manifest.members.keys() - {GOLDENS, *gone}:
            if member not in staging:
                with source.open(member) as content:
                    staging.add_member(member, content)
        replaced, settings = models.keys() & manifest.models.keys(), manifest.hyperparameters.adjusted(changes or {})
        for name in manifest.models.keys() - {*models, *without} if replaced else ():
            read = algorithm.plan([one.name for one in manifest.models[name].features], settings).models
            for other in sorted(replaced & read.keys()):
                log_warning(f"model {name!r} has learnt from the scores of the old {other!r}; train it again")
        metrics = {} if replaced else dict(manifest.metrics)
        if blend_of(settings, staging.models) != blend_of(manifest.hyperparameters, manifest.models):
            metrics.pop("validation", None)
        if "importance" in metrics:
            metrics["importance"] = {name: own for name, own in metrics["importance"].items() if name not in without}
        packed = staging.write(
            output,
            algorithm,
            candidates,
            hyperparameters=settings,
            label=label,
            training=None if replaced else manifest.training,
            metrics=metrics,
        )
    if not (models or without) and (lost := _present(recorded) - _present(goldens.read_goldens(packed))):
        log_warning(f"now missing in every golden request: {', '.join(sorted(lost))}; check the new keys")
    return packed


def _present(recorded: Sequence[goldens.Golden]) -> set[str]:
    return {name for one in recorded for name, values in one.features.items() if any(v is not None for v in values)}


def first_package(
    algorithm: Algorithm,
    data: Path,
    output: Path,
    models: Mapping[str, ModelFile],
    changes: Mapping[str, Any],
    label: str | None,
) -> Package:
    """Of models that were trained elsewhere, with the data directory's tables."""
    with tempfile.TemporaryDirectory() as folder:
        passes = Passes(algorithm, Log(data), Path(folder), overrides=changes)
        for name, file in models.items():
            passes.staging.add_model(name, *describe_file(algorithm, passes.hyperparameters, name, file))
        fitter = Fitter(passes, 1, log_warning)
        for name, own in algorithm.models(passes.hyperparameters).items():
            if callable(own.model.scorer):
                fitter.fit(name)
        return write_package(passes, output, (), label, None, {})
