"""Commands that make data directories and packages."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from rankstream.cli.options import Algo, Json, Label, Output, PackageFile, Set, milliseconds
from rankstream.cli.output import print_json, print_table, printable, progress

if TYPE_CHECKING:
    from rankstream.models.package import Package


class Format(StrEnum):
    metarank = "metarank"


def import_(
    format: Annotated[Format, Argument(metavar="FORMAT", help="metarank")],
    sources: Annotated[list[Path], Argument(metavar="SRC...", help="Event files, plain or compressed.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The data directory to write.")],
    history: Annotated[int, Option(min=0, help="How many liked and skipped items an example keeps.")] = 200,
    liked: Annotated[
        list[str] | None, Option(metavar="EVENT", help="What counts as liking. By default, all but impressions.")
    ] = None,
    json: Json = False,
) -> None:
    """Turn another system's log into a data directory.

    Example: rankstream import metarank events.jsonl.gz -o data/ranklens
    """
    from rankstream.offline.metarank import import_metarank

    with progress() as report:
        counts = import_metarank(sources, output, history=history, liked_events=liked or (), progress=report)
    if json:
        print_json(counts)
    else:
        print_table((f"wrote {output}", "count"), ((name, f"{count:,}") for name, count in counts.items()))


def train(
    algo: Algo,
    data: Annotated[Path, Option(metavar="DIR", help="Holds examples* files, tables/ and blobs/.")],
    output: Output,
    until: Annotated[
        str | None, Option(metavar="TIME", help="Only examples before this: Unix milliseconds, or ISO 8601 (UTC).")
    ] = None,
    set_: Set = None,
    label: Label = None,
    json: Json = False,
) -> None:
    """Train a model on logged examples, and write a package.

    Example: rankstream train algorithm.py --data data/shop -o shop.zip --set model.depth=4
    """
    from rankstream.models.hyperparameters import parse_assignments
    from rankstream.offline import training

    changes, until_ms = parse_assignments(set_ or ()), milliseconds(until, "--until")
    _check_writable(output)
    with progress() as report:
        package = training.train(
            algo, data, output, until=until_ms, hyperparameters=changes, label=label, progress=report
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
    label: Label = None,
    json: Json = False,
) -> None:
    """Replace a package's tables, blobs or model, without training.

    Example: rankstream pack algorithm.py shop.zip --table catalogue=today.parquet -o today.zip
    """
    from rankstream.models.loading import load_algorithm
    from rankstream.models.package import Package
    from rankstream.offline import packing

    _check_writable(output)
    tables, blobs, models = _files(table), _files(blob), _files(model)
    packed = packing.pack(
        load_algorithm(algo),
        Package(package),
        output,
        tables=tables,
        blobs=blobs,
        models=models,
        data=data,
        label=label,
    )
    _print_package(packed, output, json, trained=False)


def _check_writable(output: Path) -> None:
    if output.is_dir():
        raise BadParameter(f"{output} is a folder; name a file, such as {output / 'package.zip'}", param_hint="-o")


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
