"""Commands that make packages."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from rankstream.api.arguments import time_ms
from rankstream.cli.options import (
    Algo,
    AllowLeaks,
    AllowUnmatched,
    Blobs,
    Cluster,
    Data,
    Features,
    Force,
    Json,
    Label,
    Output,
    Processes,
    SageMaker,
    Set,
    Since,
    Tables,
    Until,
    check_output,
    comma_separated,
    named_files,
)
from rankstream.cli.output import print_json, printable, progress

if TYPE_CHECKING:
    from rankstream.models.packages.package import Package


def train(
    algo: Algo,
    data: Data,
    output: Output,
    since: Since = None,
    until: Until = None,
    set_: Set = None,
    label: Label = None,
    allow_leaks: AllowLeaks = False,
    allow_unmatched: AllowUnmatched = False,
    processes: Processes = None,
    cluster: Cluster = None,
    sagemaker: SageMaker = False,
    json: Json = False,
) -> None:
    """Train a model on logged examples, and write a package.

    Example: rankstream train algorithm.py --data data/shop -o shop.zip --set model.depth=4
    """
    from rankstream.offline.training import trainer
    from rankstream.ranking.algorithms.hyperparameters import parse_assignments

    check_output(output)
    settings: dict[str, Any] = {
        "hyperparameters": parse_assignments(set_ or ()),
        "since": time_ms(since, "--since"),
        "until": time_ms(until, "--until"),
        "label": label,
        "allow_leaks": allow_leaks,
        "allow_unmatched": allow_unmatched,
    }
    with progress() as report:
        if sagemaker:
            from rankstream.offline.sagemaker.submission import Account, train_remotely
            from rankstream.ranking.algorithms.loader import Code

            package = train_remotely(Code.of(algo), data, output, settings, Account.from_environment(), report)
        else:
            package = trainer.train(
                algo, data, output, **settings, processes=processes, cluster=cluster, progress=report
            )
    _print_package(package, output, json)


def pack(
    algo: Algo,
    output: Output,
    package: Annotated[
        Path | None, Argument(metavar="[PKG]", help="The package to start from. With none, --data gives the tables.")
    ] = None,
    table: Tables = None,
    blob: Blobs = None,
    model: Annotated[
        list[str] | None,
        Option(metavar="NAME=FILE", help="A model to add or replace: CatBoost's, LightGBM's, XGBoost's or ONNX."),
    ] = None,
    features: Features = None,
    classes: Annotated[str | None, Option(metavar="A,B,...", help="Names for its classes 0, 1, ...")] = None,
    meaning: Annotated[
        Literal["probability", "regression", "raw"] | None,
        Option(help="What an ONNX model's single output means. By default it is a raw score."),
    ] = None,
    onnx_output: Annotated[str | None, Option(metavar="NAME", help="Which of an ONNX model's outputs counts.")] = None,
    remove: Annotated[list[str] | None, Option(metavar="NAME", help="A model to take out.")] = None,
    data: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="A data directory to make new golden requests from. It is needed if a new model reads more fields.",
        ),
    ] = None,
    set_: Set = None,
    label: Label = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Add or replace a package's models, tables, blobs, rules or exploration, without training.

    Example: rankstream pack algorithm.py shop.zip --table catalogue=today.parquet -o today.zip
    """
    from rankstream.models.backends.backend import ModelFile
    from rankstream.models.packages.package import Package
    from rankstream.offline.data.log import Log
    from rankstream.offline.training import packer
    from rankstream.ranking.algorithms.hyperparameters import parse_assignments
    from rankstream.ranking.algorithms.loader import load_algorithm

    check_output(output)
    if (features, classes) != (None, None) and len(model or ()) != 1:
        raise BadParameter(
            "they describe one --model; pack the others one at a time", param_hint="--features, --classes"
        )
    described = [None if text is None else comma_separated([text]) for text in (features, classes)]
    models = {
        name: ModelFile(path, described[0], described[1], meaning, onnx_output)
        for name, path in named_files(model).items()
    }
    algorithm, changes = load_algorithm(algo), parse_assignments(set_ or ())
    if package:
        packed = packer.pack(
            algorithm,
            Package(package),
            output,
            tables=named_files(table),
            blobs=named_files(blob),
            models=models,
            without=remove or (),
            changes=changes,
            data=data,
            label=label,
            force=force,
        )
    elif data and models and not (table or blob or remove):
        packed = packer.first_package(algorithm, Log(data), output, models, changes, label, force)
    else:
        raise BadParameter("give a package, or else only --model and --data", param_hint="PKG")
    _print_package(packed, output, json, trained=False)


def _print_package(package: "Package", path: Path, json: bool, trained: bool = True) -> None:
    import msgspec

    manifest = package.manifest
    if json:
        print_json({"parameters": package.id, "path": str(path), **msgspec.structs.asdict(manifest)})
        return
    label = printable(manifest.label)
    print(f"wrote {path}: package {package.id} ({label}) of {manifest.algorithm} version {manifest.version}")
    for name, model in manifest.models.items():
        examples = f", from {manifest.training.examples:,} examples" if manifest.training and trained else ""
        kind = f"{model.trees} trees" if model.trees else model.kind
        print(f"  model {name}: {kind} on {len(model.features)} features{examples}")
    for name, table in manifest.tables.items():
        print(f"  table {name}: {table.rows:,} rows")
    held_out = manifest.metrics.get("validation")
    if trained and held_out and held_out["examples"]:
        print(
            f"  NDCG@10 on the latest {held_out['examples']:,} rewarded examples, held out for early stopping: "
            f"{held_out['ndcg@10']:.3f} (input order: {held_out['ndcg@10_input_order']:.3f})"
        )
