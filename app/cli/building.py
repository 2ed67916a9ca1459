"""Commands that make packages."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rankstream.cli.options import (
    Algo,
    Cluster,
    Data,
    Json,
    Label,
    Output,
    PackageFile,
    Processes,
    SageMaker,
    Set,
    Since,
    Until,
    check_output,
    milliseconds,
)
from rankstream.cli.output import print_json, printable, progress

if TYPE_CHECKING:
    from rankstream.models.package import Package


def train(
    algo: Algo,
    data: Data,
    output: Output,
    since: Since = None,
    until: Until = None,
    set_: Set = None,
    label: Label = None,
    processes: Processes = None,
    cluster: Cluster = None,
    sagemaker: SageMaker = False,
    json: Json = False,
) -> None:
    """Train a model on logged examples, and write a package.

    Example: rankstream train algorithm.py --data data/shop -o shop.zip --set model.depth=4
    """
    from rankstream.models.hyperparameters import parse_assignments
    from rankstream.offline import training

    check_output(output)
    settings: dict[str, Any] = {
        "hyperparameters": parse_assignments(set_ or ()),
        "since": milliseconds(since, "--since"),
        "until": milliseconds(until, "--until"),
        "label": label,
    }
    with progress() as report:
        if sagemaker:
            from rankstream.offline.code import Code
            from rankstream.offline.sagemaker.submitting import Account, train_remotely

            package = train_remotely(Code.of(algo), data, output, settings, Account.from_environment(), report)
        else:
            package = training.train(
                algo, data, output, **settings, processes=processes, cluster=cluster, progress=report
            )
    _print_package(package, output, json)


def pack(
    algo: Algo,
    package: PackageFile,
    output: Output,
    table: Annotated[list[str] | None, Option(metavar="NAME=FILE", help="A new table: Parquet or CSV.")] = None,
    blob: Annotated[list[str] | None, Option(metavar="NAME=FILE", help="A new blob.")] = None,
    model: Annotated[
        list[str] | None, Option(metavar="main=FILE", help="A CatBoost model whose columns are named as the features.")
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Examples for new golden requests, if a new model reads more.")
    ] = None,
    set_: Set = None,
    label: Label = None,
    json: Json = False,
) -> None:
    """Replace a package's tables, blobs, model, rules or exploration, without training.

    Example: rankstream pack algorithm.py shop.zip --table catalogue=today.parquet -o today.zip
    """
    from rankstream.models.hyperparameters import parse_assignments
    from rankstream.models.loading import load_algorithm
    from rankstream.models.package import Package
    from rankstream.offline import packing

    check_output(output)
    tables, blobs, models = _files(table), _files(blob), _files(model)
    packed = packing.pack(
        load_algorithm(algo),
        Package(package),
        output,
        tables=tables,
        blobs=blobs,
        models=models,
        changes=parse_assignments(set_ or ()),
        data=data,
        label=label,
    )
    _print_package(packed, output, json, trained=False)


def _files(entries: list[str] | None) -> dict[str, Path]:
    """`NAME=FILE`, or a file that is named as its member."""
    pairs = (entry.partition("=") for entry in entries or ())
    return {name if file else Path(name).name.partition(".")[0]: Path(file or name) for name, _, file in pairs}


def _print_package(package: "Package", path: Path, json: bool, trained: bool = True) -> None:
    import msgspec

    manifest = package.manifest
    if json:
        print_json({"parameters": package.id, "path": str(path), **msgspec.structs.asdict(manifest)})
        return
    label = printable(manifest.label)
    print(f"wrote {path}: package {package.id} ({label}) of {manifest.algorithm} version {manifest.version}")
    for model in manifest.models.values():
        examples = f", from {manifest.training.examples:,} examples" if manifest.training else ""
        print(f"  model: {model.trees} trees on {len(model.features)} features{examples}")
    for name, table in manifest.tables.items():
        print(f"  table {name}: {table.rows:,} rows")
    held_out = manifest.metrics.get("validation")
    if trained and held_out and held_out["examples"]:
        print(
            f"  NDCG@10 on the latest {held_out['examples']:,} rewarded examples, held out for early stopping: "
            f"{held_out['ndcg@10']:.3f} (input order: {held_out['ndcg@10_input_order']:.3f})"
        )
