"""A new package from an old one, with some members replaced and no training."""

import dataclasses
import io
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow.parquet
from msgspec.structs import replace

from rankstream.features.columns.frame import REVISION
from rankstream.features.compiler.planner import check_graph
from rankstream.features.errors import RankstreamError, brief, suggest
from rankstream.features.transforms.search import StatisticsBlob
from rankstream.features.transforms.terms import Terms
from rankstream.models.backends.backend import ModelFile
from rankstream.models.errors import PackageError
from rankstream.models.packages.distributions import SCORE
from rankstream.models.packages.lineage import origin_of
from rankstream.models.packages.manifest import GOLDENS, Origin, blob_member, table_member
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import WHOLE, ExampleReader, Log, Span
from rankstream.offline.materialize.dated_tables import DatedTables
from rankstream.offline.materialize.derived_blobs import packaged_cells
from rankstream.offline.materialize.log_sources import rebuild_counters, with_histories
from rankstream.offline.materialize.materializer import Materializer
from rankstream.offline.materialize.package_builder import PackageBuilder
from rankstream.offline.training.diagnosis import UnmatchedTable
from rankstream.offline.training.fitter import Fitter
from rankstream.offline.training.golden_requests import from_goldens, from_logged
from rankstream.offline.training.live_checks import golden_faults, model_faults
from rankstream.offline.training.model_files import check_ranked_classes, describe_file, ranked_terms
from rankstream.offline.training.trainer import GOLDEN_CANDIDATES, log_warning, write_package
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.blend import blend_of
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.goldens.records import Golden, read_goldens
from rankstream.ranking.goldens.replay import verified
from rankstream.ranking.pipeline.context import Context, package_context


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
    taken: Mapping[str, Package] | None = None,
    retrained: bool = False,
    force: bool = False,
) -> Package:
    """Write a new package from `source`. Its golden requests are the old one's, or else made from `data`.

    `taken` names the tables and blobs to take from other packages. `retrained` marks the models as `retrain`'s.
    Without `force`, it refuses a table that loses most of its keys, a new model under a stacked one, and a model
    that would go wrong live.
    """
    manifest, graph = source.manifest, algorithm.graph
    for kind, given, known in (
        ("table", tables, graph.tables),
        ("blob", blobs, graph.blobs),
        ("model", dict.fromkeys(without), manifest.models),
    ):
        for name in given.keys() - set(known):
            raise RankstreamError(f"{algorithm} has no {kind} {name!r}; {suggest(name, known)}")
    for table in (table for table in algorithm.live_tables if table.name in tables):
        raise RankstreamError(f"table {table.name!r} is live, and so in no package; use `rankstream table load`")
    source.check_members()
    # New goldens would vouch for any code, so the old ones must vouch for this code first.
    without_rules = Hyperparameters.of(manifest).adjusted({"policies": []})
    verified(package_context(algorithm.without_rules(), source, hyperparameters=without_rules), with_rules=False)
    # A second model must not take the ranking from the one that has it by being the only one.
    if len(manifest.models) == 1 and models.keys() - manifest.models.keys() and not Hyperparameters.of(manifest).score:
        ((only, info),) = manifest.models.items()
        changes = ({} if len(info.classes or ()) > 2 or only in without else {"score": only}) | dict(changes or {})
    recorded = read_goldens(source)
    # Terms are in the keys of log tables and in the statistics of text, which stay.
    keeps_terms = any(isinstance(step.op, Terms) for step in check_graph(graph).steps)
    revision = manifest.revision if keeps_terms or manifest.models.keys() - {*models, *without} else REVISION

    def make_goldens(context: Context) -> Sequence[Golden]:
        if data:
            return _from_log(context, Log(data).of(algorithm.name), models, force)
        goldens = kept_goldens(context)
        for fault in golden_faults(context, models, goldens, recorded):
            _refuse(fault, force)
        return goldens

    def kept_goldens(context: Context) -> Sequence[Golden]:
        try:
            return from_goldens(context, recorded, with_rules=True)
        except PackageError as error:
            if recorded[0].rules is None and algorithm.rules:  # Its goldens may lack the fields that the rules read.
                with suppress(PackageError):
                    return from_goldens(context, recorded, with_rules=False)
            raise PackageError(f"{error}; give --data, for new ones") from None

    with tempfile.TemporaryDirectory() as folder:
        builder = PackageBuilder(Path(folder))
        builder.tables |= manifest.tables
        builder.backfills |= manifest.backfills
        builder.live_rows |= {name: info.rows for name, info in (manifest.tables | manifest.live_tables).items()}
        builder.models |= {name: info for name, info in manifest.models.items() if name not in without}
        for name, path in tables.items():
            builder.add_table_file(graph.tables[name], path)
            if name in manifest.tables and (loss := _loss(source, builder, name)):
                _refuse(f"{path} {loss}; check the file and its key column", force)
        for name, path in blobs.items():
            builder.add_blob(name, path)
        for member in list(builder.origins):
            before = manifest.members[member].sha256 if member in manifest.members else None
            builder.origins[member] = Origin(unix_ms(), origin_of(manifest, member).trained_with or before)
        for member, other in (taken or {}).items():
            builder.tables |= {
                name: info for name, info in other.manifest.tables.items() if table_member(name) == member
            }
            builder.origins[member] = replace(
                origin_of(other.manifest, member), trained_with=manifest.members[member].sha256
            )
            with other.open(member) as content:
                builder.add_member(member, content)
        for op in check_graph(graph).blob_ops:  # BM25's statistics follow their table.
            if isinstance(op, StatisticsBlob) and table_member(op.table) in builder:
                cells = packaged_cells(builder.open(table_member(op.table)), op.column)
                builder.add_member(blob_member(op.name), io.BytesIO(op.build(cells, revision)))
        builder.origins = manifest.origins | builder.origins
        for name, file in models.items():
            builder.add_model(name, *describe_file(algorithm, Hyperparameters.of(manifest), name, file))
        gone = (
            member
            for name, info in manifest.models.items()
            if name in (*models, *without)
            for member in (*info.members(name), f"models/{name}.flat.cbm")  # Format 1 has such a copy of a model.
        )
        for member in manifest.members.keys() - {GOLDENS, *gone}:
            if member not in builder:
                with source.open(member) as content:
                    builder.add_member(member, content)
        replaced, settings = (
            models.keys() & manifest.models.keys(),
            Hyperparameters.of(manifest).adjusted(changes or {}),
        )
        for name in manifest.models.keys() - {*models, *without} if replaced else ():
            read = algorithm.plan([feature.name for feature in manifest.models[name].features], settings).models
            for base in sorted(replaced & read.keys()):
                _refuse(f"model {name!r} has learnt from the scores of the old {base!r}; train it again", force)
        ranked = ranked_terms(algorithm, Hyperparameters.of(manifest), manifest.models)
        check_ranked_classes(algorithm, settings, builder.models, [term for term in ranked if term.model not in models])
        metrics = {} if replaced else dict(manifest.metrics)
        if blend_of(settings, builder.models) != blend_of(Hyperparameters.of(manifest), manifest.models):
            metrics.pop("validation", None)
        if "importance" in metrics:
            metrics["importance"] = {
                name: shares for name, shares in metrics["importance"].items() if name not in without
            }
        was = Hyperparameters.of(manifest)
        has_same_scores = not (models or without) and (settings.score, settings.first_stage) == (
            was.score,
            was.first_stage,
        )
        if (distributions := manifest.distributions) and not has_same_scores:
            kept = {name: shares for name, shares in distributions.features.items() if name != SCORE}
            distributions = replace(distributions, features=kept)
        packed = builder.write(
            output,
            algorithm,
            make_goldens,
            hyperparameters=settings,
            label=label,
            training=None if replaced else manifest.training,
            metrics=metrics,
            trained=None if models else manifest.trained or manifest.created,
            revision=revision,
            retrained=retrained or (manifest.retrained and not models),
            distributions=lambda context: distributions,
        )
    if not (models or without) and (lost := _present(recorded) - _present(read_goldens(packed))):
        log_warning(f"now missing in every golden request: {', '.join(sorted(lost))}; check the new keys")
    return packed


def _from_log(context: Context, log: Log, new_models: Collection[str], force: bool) -> list[Golden]:
    """Goldens that are made from a log's first examples, on which the new models are also tried."""
    examples = list(map(ExampleReader(context.algorithm.graph), islice(log.entries(), GOLDEN_CANDIDATES)))
    with tempfile.TemporaryDirectory() as folder:
        dated = with_histories(context, log, Path(folder), packaged=False)
        histories = dated.live.histories if isinstance(dated.live, DatedTables) else {}
        goldens = from_logged(context, examples, {name: history.sample() for name, history in histories.items()})
        if new_models:
            dated = dataclasses.replace(dated, counters=rebuild_counters(dated, log, Path(folder)))
            for fault in model_faults(dated, new_models, examples):
                _refuse(fault, force)
    return goldens


def _refuse(cause: str, force: bool) -> None:
    if not force:
        raise PackageError(f"{cause}, or add --force")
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


def first_package(
    algorithm: Algorithm,
    log: Log,
    output: Path,
    models: Mapping[str, ModelFile],
    changes: Mapping[str, Any],
    label: str | None,
    force: bool = False,
    span: Span = WHOLE,
    will_serve: bool = True,
) -> Package:
    """Write a package of models that were trained elsewhere, with the data directory's tables."""
    with tempfile.TemporaryDirectory() as folder:
        materializer = Materializer(algorithm, log, Path(folder), span=span, overrides=changes)
        for name, file in models.items():
            materializer.builder.add_model(name, *describe_file(algorithm, materializer.hyperparameters, name, file))
        check_ranked_classes(algorithm, materializer.hyperparameters, materializer.builder.models)
        evaluator = materializer.evaluator()
        for chunk in materializer.log.chunks():
            evaluator.evaluate(list(map(evaluator.read, chunk)))
            if not any(evaluator.unmatched.values()):
                break
        for table, key in evaluator.unmatched.items():
            if key is not None:
                _refuse(f"{UnmatchedTable(table, brief(key))}; check its key column", force)
        fitter = Fitter(materializer, 1, log_warning)
        for name, model in algorithm.models(materializer.hyperparameters).items():
            if callable(model.model.scorer) and name not in models:
                fitter.fit(name)
        sample = list(map(evaluator.read, islice(materializer.log.entries(), GOLDEN_CANDIDATES)))

        def check(context: Context) -> None:
            for fault in model_faults(context, models, sample):
                _refuse(fault, force or not will_serve)

        return write_package(materializer, output, sample, label, None, {}, will_serve, check)
