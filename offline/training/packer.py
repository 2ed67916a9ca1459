"""A new package from an old one, with some members replaced and no training."""

import io
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow.parquet
from msgspec.structs import replace

from rankstream.features.columns.frame import REVISION
from rankstream.features.compiler.planner import check_graph
from rankstream.features.errors import RankstreamError, brief, suggest
from rankstream.features.graph.sources import ColumnBlob
from rankstream.features.transforms.terms import Terms
from rankstream.models.backends.backend import ModelFile
from rankstream.models.errors import PackageError
from rankstream.models.packages.distributions import SCORE, Distributions
from rankstream.models.packages.lineage import origin_of
from rankstream.models.packages.manifest import GOLDENS, Origin, blob_member, table_member
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import Log
from rankstream.offline.data.logged import ExampleReader, Logged
from rankstream.offline.materialize.chunks import with_found_actions
from rankstream.offline.materialize.derived_blobs import packaged_cells
from rankstream.offline.materialize.log_sources import rebuild_counters, stage_histories
from rankstream.offline.materialize.package_builder import PackageBuilder
from rankstream.offline.training.golden_requests import from_logged
from rankstream.offline.training.live_checks import golden_faults, model_faults
from rankstream.offline.training.migrations import former_model_copy, recomputed_goldens
from rankstream.offline.training.model_files import check_ranked_classes, describe_file, ranked_terms
from rankstream.offline.training.trainer import GOLDEN_CANDIDATES, log_warning
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.blend import blend_of
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.goldens.records import Golden, read_goldens
from rankstream.ranking.goldens.replay import verified
from rankstream.ranking.pipeline.binding import BoundProgram, load_package, rebind


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What a new package has that its source lacks."""

    tables: Mapping[str, Path] = field(default_factory=dict)
    blobs: Mapping[str, Path] = field(default_factory=dict)
    models: Mapping[str, ModelFile] = field(default_factory=dict)
    removed_models: Collection[str] = ()
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    taken: Mapping[str, Package] = field(default_factory=dict)
    """The tables and blobs to take from other packages, by member."""
    label: str | None = None
    is_retrained: bool = False
    """Whether to mark the models as `retrain`'s."""


def repack(
    algorithm: Algorithm, source: Package, output: Path, changes: Changes, log: Log | None = None, force: bool = False
) -> Package:
    """Write a new package from `source`. Its golden requests are made from the `log`, or else are the old one's.

    Without `force`, it refuses a table that loses most of its keys, a new model under a stacked one, and a model that
    would go wrong live.
    """
    with tempfile.TemporaryDirectory() as folder:
        return _Packer(algorithm, source, changes, Path(folder), force).write(output, log)


class _Packer:
    """One such repacking."""

    def __init__(self, algorithm: Algorithm, source: Package, changes: Changes, folder: Path, force: bool) -> None:
        self._algorithm, self._source, self._changes, self._force = algorithm, source, changes, force
        self._manifest, self._builder = source.manifest, PackageBuilder(folder)
        self._old_settings = Hyperparameters.of(source.manifest)
        self._replaced_models = changes.models.keys() & source.manifest.models.keys()
        self._kept_models = source.manifest.models.keys() - {*changes.models, *changes.removed_models}

    def write(self, output: Path, log: Log | None) -> Package:
        manifest, changes = self._manifest, self._changes
        self._check_names()
        self._check_source()
        settings, revision, old_goldens = self._settings(), self._revision(), read_goldens(self._source)
        self._add_records()
        self._add_files()
        self._add_taken()
        self._add_column_blobs(revision)
        self._add_models()
        self._add_remaining_members()
        self._check_models(settings)
        packed = self._builder.write(
            output,
            self._algorithm,
            partial(self._goldens_from_log, log) if log else partial(self._goldens_from_old, old_goldens),
            hyperparameters=settings,
            label=changes.label,
            training=None if self._replaced_models else manifest.training,
            metrics=self._metrics(settings),
            trained=None if changes.models else manifest.trained or manifest.created,
            revision=revision,
            retrained=changes.is_retrained or (manifest.retrained and not changes.models),
            distributions=lambda bound: self._distributions(settings),
        )
        lost_features = _present(old_goldens) - _present(read_goldens(packed))
        if lost_features and not (changes.models or changes.removed_models):
            log_warning(f"now missing in every golden request: {', '.join(sorted(lost_features))}; check the new keys")
        return packed

    def _check_names(self) -> None:
        algorithm, changes = self._algorithm, self._changes
        named: list[tuple[str, Collection[str], Collection[str]]] = [
            ("table", changes.tables, algorithm.graph.tables),
            ("blob", changes.blobs, algorithm.graph.blobs),
            ("model", changes.removed_models, self._manifest.models),
        ]
        for kind, given, known in named:
            for name in set(given) - set(known):
                raise RankstreamError(f"{algorithm} has no {kind} {name!r}; {suggest(name, known)}")
        for table in algorithm.live_tables:
            if table.name in changes.tables:
                raise RankstreamError(
                    f"table {table.name!r} is live, and so in no package; use `rankstream table load`"
                )

    def _check_source(self) -> None:
        """New goldens would accept any code, so the old ones must accept this code first."""
        self._source.check_members()
        without_rules = self._old_settings.adjusted({"policies": []})
        verified(
            load_package(self._algorithm.without_rules(), self._source, hyperparameters=without_rules), with_rules=False
        )

    def _settings(self) -> Hyperparameters:
        """A second model must not take the ranking from one that has it by being the only one."""
        old_models, changes = self._manifest.models, dict(self._changes.hyperparameters)
        gains_model = bool(self._changes.models.keys() - old_models.keys())
        if len(old_models) == 1 and gains_model and not self._old_settings.score:
            ((name, info),) = old_models.items()
            if len(info.classes or ()) <= 2 and name not in self._changes.removed_models:
                changes = {"score": name} | changes
        return self._old_settings.adjusted(changes)

    def _revision(self) -> int:
        """The built-ins must stay as they were for a model that stays, and for the terms in keys and in statistics."""
        has_terms = check_graph(self._algorithm.graph).has(Terms)
        return self._manifest.revision if has_terms or self._kept_models else REVISION

    def _add_records(self) -> None:
        builder, manifest = self._builder, self._manifest
        builder.tables |= manifest.tables
        builder.backfills |= manifest.backfills
        builder.live_rows |= {name: info.rows for name, info in (manifest.tables | manifest.live_tables).items()}
        removed = self._changes.removed_models
        builder.models |= {name: info for name, info in manifest.models.items() if name not in removed}

    def _add_files(self) -> None:
        builder, manifest = self._builder, self._manifest
        for name, path in self._changes.tables.items():
            builder.add_table_file(self._algorithm.graph.tables[name], path)
            loss = _loss(self._source, builder, name) if name in manifest.tables else None
            if loss:
                refuse(f"{path} {loss}; check the file and its key column", self._force)
        for name, path in self._changes.blobs.items():
            builder.add_blob(name, path)
        for member in builder.origins:
            old_checksum = manifest.members[member].sha256 if member in manifest.members else None
            builder.origins[member] = Origin(unix_ms(), origin_of(manifest, member).trained_with or old_checksum)
        builder.origins = manifest.origins | builder.origins

    def _add_taken(self) -> None:
        builder = self._builder
        for member, other in self._changes.taken.items():
            builder.tables |= {
                name: info for name, info in other.manifest.tables.items() if table_member(name) == member
            }
            trained_with = self._manifest.members[member].sha256
            builder.origins[member] = replace(origin_of(other.manifest, member), trained_with=trained_with)
            with other.open(member) as content:
                builder.add_member(member, content)

    def _add_column_blobs(self, revision: int) -> None:
        """BM25's statistics and the indexes of vectors follow their table."""
        builder = self._builder
        for op in check_graph(self._algorithm.graph).blob_ops:
            if isinstance(op, ColumnBlob) and table_member(op.table) in builder:
                cells = packaged_cells(builder.open(table_member(op.table)), op.column)
                builder.add_member(blob_member(op.name), io.BytesIO(op.build(cells, revision)))

    def _add_models(self) -> None:
        for name, file in self._changes.models.items():
            self._builder.add_model(name, *describe_file(self._algorithm, self._old_settings, name, file))

    def _add_remaining_members(self) -> None:
        dropped = {GOLDENS}
        for name in self._manifest.models.keys() - self._kept_models:
            dropped |= {*self._manifest.models[name].members(name), former_model_copy(name)}
        for member in self._manifest.members.keys() - dropped:
            if member not in self._builder:
                with self._source.open(member) as content:
                    self._builder.add_member(member, content)

    def _check_models(self, settings: Hyperparameters) -> None:
        algorithm, old_models = self._algorithm, self._manifest.models
        for name in self._kept_models:
            read_models = algorithm.plan([feature.name for feature in old_models[name].features], settings).models
            for base in sorted(self._replaced_models & read_models.keys()):
                refuse(f"model {name!r} has learnt from the scores of the old {base!r}; train it again", self._force)
        old_terms = ranked_terms(algorithm, self._old_settings, old_models)
        known_terms = [term for term in old_terms if term.model not in self._changes.models]
        check_ranked_classes(algorithm, settings, self._builder.models, known_terms)

    def _goldens_from_log(self, log: Log, bound: BoundProgram) -> list[Golden]:
        """The goldens are made from the log's first examples, on which the new models are also tried."""
        log = log.of(bound.algorithm.name)
        examples: Sequence[Logged] = list(
            map(ExampleReader(bound.algorithm.graph), islice(log.entries(), GOLDEN_CANDIDATES))
        )
        with tempfile.TemporaryDirectory() as folder:
            tables = stage_histories(bound, log, Path(folder), packaged=False)
            dated = rebind(bound, tables.as_sources())
            if self._changes.models or bound.program.candidates:
                dated = rebind(dated, rebuild_counters(dated, log, Path(folder)))
            examples = with_found_actions(dated, examples)
            goldens = from_logged(
                bound, examples, {name: history.sample() for name, history in tables.histories.items()}
            )
            if self._changes.models:
                for fault in model_faults(dated, self._changes.models, examples):
                    refuse(fault, self._force)
        return goldens

    def _goldens_from_old(self, old_goldens: Sequence[Golden], bound: BoundProgram) -> list[Golden]:
        try:
            goldens = recomputed_goldens(bound, old_goldens)
        except PackageError as error:
            raise PackageError(f"{error}; give `data=`, for new ones") from None
        for fault in golden_faults(bound, self._changes.models, goldens, old_goldens):
            refuse(fault, self._force)
        return goldens

    def _metrics(self, settings: Hyperparameters) -> dict[str, Any]:
        """Those of training's figures that still hold."""
        metrics = {} if self._replaced_models else dict(self._manifest.metrics)
        if blend_of(settings, self._builder.models) != blend_of(self._old_settings, self._manifest.models):
            metrics.pop("validation", None)
        if "importance" in metrics:
            removed = self._changes.removed_models
            metrics["importance"] = {
                name: shares for name, shares in metrics["importance"].items() if name not in removed
            }
        return metrics

    def _distributions(self, settings: Hyperparameters) -> Distributions | None:
        """Those of training, without the score's if that has changed."""
        distributions, old = self._manifest.distributions, self._old_settings
        has_same_models = not (self._changes.models or self._changes.removed_models)
        if not distributions or (
            has_same_models and (settings.score, settings.first_stage) == (old.score, old.first_stage)
        ):
            return distributions
        of_features = {name: shares for name, shares in distributions.features.items() if name != SCORE}
        return replace(distributions, features=of_features)


def refuse(cause: str, force: bool) -> None:
    """Raise `PackageError`, or with `force` only warn."""
    if not force:
        raise PackageError(f"{cause}, or add `force=True`")
    log_warning(cause)


def _loss(source: Package, builder: PackageBuilder, name: str) -> str | None:
    """Says so, if the staged table lacks most of the keys that the package's has."""
    with source.open(table_member(name)) as old_file, builder.open(table_member(name)) as new_file:
        keys = [
            f"<key {part + 1}>"
            for part in range(min(source.manifest.tables[name].key_size, builder.tables[name].key_size))
        ]
        old, new = (pyarrow.parquet.read_table(file, columns=keys) for file in (old_file, new_file))
    lost = old.join(new, keys, join_type="left anti", use_threads=False)
    if 2 * len(lost) <= len(old):
        return None
    return (
        f"lacks {len(lost):,} of the {len(old):,} keys that table {name!r} has now, such as {brief(lost[0][0].as_py())}"
    )


def _present(recorded: Sequence[Golden]) -> set[str]:
    return {
        name for golden in recorded for name, values in golden.features.items() if any(v is not None for v in values)
    }
