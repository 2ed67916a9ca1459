"""Whether a package fits an algorithm's code."""

from rankstream.features.compiler.plan import Plan
from rankstream.features.errors import GraphError, suggest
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
    settings, known = Hyperparameters.of(manifest), algorithm.feature_names
    owners = {name: str(model.owner) for name, model in algorithm.models(settings).items()}
    features = {name: [feature.name for feature in info.features] for name, info in manifest.models.items()}
    for name, info in manifest.models.items():
        if info.owner and owners.get(name) != info.owner:
            raise PackageError(
                f"model {name!r} is from {info.owner}, but the code uses {owners.get(name, 'no such model')}"
            )
        if not info.features:
            raise PackageError(f"model {name!r} names no feature; {suggest('', known)}")
        if gone := [feature for feature in features[name] if feature not in known]:
            raise PackageError(
                f"model {name!r} needs features that the code does not define: {', '.join(gone)}; "
                f"{suggest(gone[0], known)}"
            )
        try:
            plan = algorithm.plan(features[name], settings, models=features)
        except GraphError as error:
            raise PackageError(str(error)) from None
        for feature in info.features:
            if (now := plan.spec(feature.name)) != feature:
                raise PackageError(
                    f"feature {feature.name!r} is {feature.type_name} in the package, but {now.type_name} in the code"
                )
        if lack := lacking(plan, manifest):
            needs = (
                feature for feature in features[name] if lacking(algorithm.plan([feature], settings), manifest) == lack
            )
            raise PackageError(f"feature {next(needs, features[name][0])!r} reads {lack}, which the package lacks")
    return features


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
