"""Whether a package fits an algorithm's code."""

from collections.abc import Sequence

from rankstream.features.compiler.plan import Plan
from rankstream.features.errors import GraphError, suggest
from rankstream.features.graph.feature_types import FeatureSpec
from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import Manifest, blob_member
from rankstream.models.packages.table_file import type_name
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters


def check_package(algorithm: Algorithm, manifest: Manifest) -> dict[str, list[str]]:
    """Refuse a package whose models do not fit the code, and return the names of each model's features."""
    if (manifest.algorithm, manifest.version) != (algorithm.name, algorithm.version):
        raise PackageError(
            f"the package is for {manifest.algorithm} version {manifest.version}, but the code is {algorithm}"
        )
    settings = Hyperparameters.of(manifest)
    owners = {name: str(model.owner) for name, model in algorithm.models(settings).items()}
    features = {name: [feature.name for feature in info.features] for name, info in manifest.models.items()}
    for name, info in manifest.models.items():
        if info.owner and owners.get(name) != info.owner:
            raise PackageError(
                f"model {name!r} is from {info.owner}, but the code uses {owners.get(name, 'no such model')}"
            )
        _check_names(name, features[name], algorithm.feature_names)
        try:
            plan = algorithm.plan(features[name], settings, models=features)
        except GraphError as error:
            raise PackageError(str(error)) from None
        _check_types(info.features, plan)
        lack = lacking(plan, manifest)
        if lack:
            readers = (one for one in features[name] if lacking(algorithm.plan([one], settings), manifest) == lack)
            raise PackageError(f"feature {next(readers, features[name][0])!r} reads {lack}, which the package lacks")
    return features


def _check_names(model: str, features: Sequence[str], defined: Sequence[str]) -> None:
    if not features:
        raise PackageError(f"model {model!r} names no feature; {suggest('', defined)}")
    undefined = [feature for feature in features if feature not in defined]
    if undefined:
        raise PackageError(
            f"model {model!r} needs features that the code does not define: {', '.join(undefined)}; "
            f"{suggest(undefined[0], defined)}"
        )


def _check_types(features: Sequence[FeatureSpec], plan: Plan) -> None:
    for feature in features:
        in_code = plan.spec(feature.name)
        if in_code != feature:
            raise PackageError(
                f"feature {feature.name!r} is {feature.type_name} in the package, but {in_code.type_name} in the code"
            )


def lacking(plan: Plan, manifest: Manifest) -> str | None:
    """A description of the first table, column or blob that a plan reads and a package lacks, if there is one."""
    for name, columns in plan.packaged_columns.items():
        stored = manifest.tables.get(name)
        if stored is None or stored.key_size != plan.tables[name].key_size:
            return f"a table {name!r} with a key of {plan.tables[name].key_size} parts"
        for column, kind in columns.items():
            if stored.columns.get(column) != type_name(kind):
                return f"a column {name}.{column} of {type_name(kind)}"
    return next((f"a blob {name!r}" for name in plan.blobs if blob_member(name) not in manifest.members), None)
