"""A new package from an old one, with some members replaced and no training."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from rankstream.features.errors import RankstreamError, suggest
from rankstream.features.kinds import FeatureSpec
from rankstream.models import goldens
from rankstream.models.algorithm import Algorithm
from rankstream.models.catboost import CatBoostScorer
from rankstream.models.errors import PackageError
from rankstream.models.manifest import GOLDENS, flat_model_member
from rankstream.models.package import Package
from rankstream.models.scoring import Scoring
from rankstream.offline.log import ExampleReader, Log
from rankstream.offline.staging import Staging

log = logging.getLogger(__name__)

_CANDIDATES = 200


def pack(
    algorithm: Algorithm,
    source: Package,
    output: Path,
    *,
    tables: Mapping[str, Path],
    blobs: Mapping[str, Path],
    models: Mapping[str, Path],
    changes: Mapping[str, Any] | None = None,
    data: Path | None = None,
    label: str | None = None,
) -> Package:
    """The golden requests are the old package's, or else the first examples in `data`."""
    manifest, graph = source.manifest, algorithm.graph
    for kind, given, known in (
        ("table", tables, graph.tables),
        ("blob", blobs, graph.blobs),
        ("model", models, manifest.models),
    ):
        for name in given.keys() - set(known):
            raise RankstreamError(f"{algorithm} has no {kind} {name!r}; {suggest(name, known)}")
    source.check_members()
    # New goldens would vouch for any code, so the old ones must vouch for this code first.
    goldens.verify(Scoring(algorithm, source, rules=False))
    recorded = goldens.read_goldens(source)
    requests = [golden.inputs for golden in recorded]

    def candidates(scoring: Scoring) -> Sequence[goldens.Inputs]:
        if data:
            read = ExampleReader(graph)
            return [goldens.inputs_of(scoring, read(one).example) for one in islice(Log(data).entries(), _CANDIDATES)]
        try:
            return [goldens.without_unread(scoring, inputs) for inputs in requests]
        except PackageError as error:
            raise PackageError(f"{error}; give --data, for new ones") from None

    with tempfile.TemporaryDirectory() as folder:
        staging = Staging(Path(folder))
        staging.tables |= manifest.tables
        staging.models |= manifest.models
        for name, path in tables.items():
            staging.add_table_file(graph.tables[name], path)
        for name, path in blobs.items():
            staging.add_blob(name, path)
        for path in models.values():
            content = path.read_bytes()
            staging.add_model(content, _features_of(content, algorithm, source))
        for member in manifest.members.keys() - {GOLDENS, *map(flat_model_member, models)}:
            if member not in staging:
                with source.open(member) as file:
                    staging.add_member(member, file)
        packed = staging.write(
            output,
            algorithm,
            candidates,
            hyperparameters=manifest.hyperparameters.adjusted(changes or {}),
            label=label,
            training=None if models else manifest.training,
            metrics={} if models else manifest.metrics,
        )
    if not models and (lost := _present(recorded) - _present(goldens.read_goldens(packed))):
        log.warning("warning: now missing in every golden request: %s; check the new keys", ", ".join(sorted(lost)))
    return packed


def _present(recorded: Sequence[goldens.Golden]) -> set[str]:
    return {name for one in recorded for name, values in one.features.items() if any(v is not None for v in values)}


def _features_of(model: bytes, algorithm: Algorithm, source: Package) -> list[FeatureSpec]:
    columns = CatBoostScorer(model).columns
    for name in columns:
        if name not in algorithm.feature_names:
            hint = "train it with named columns" if name.isdigit() else suggest(name, algorithm.feature_names)
            raise PackageError(f"the model has a column {name!r}, which is no feature of {algorithm}; {hint}")
    plan = algorithm.plan(columns, source.manifest.hyperparameters)
    for name, kind in columns.items():
        if plan.spec(name).type != kind:
            raise PackageError(f"feature {name!r} is {kind} in the model, but {plan.spec(name).type} in the code")
    return list(map(plan.spec, columns))
