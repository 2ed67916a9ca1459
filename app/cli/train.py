"""Commands that make packages."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankstream.cli.flags import with_flags
from rankstream.cli.options import (
    Json,
)
from rankstream.cli.output import print_json, printable, progress
from rankstream.options.training import PackOptions, TrainOptions

if TYPE_CHECKING:
    from rankstream.models.packages.package import Package


@with_flags(TrainOptions)
def train(arguments: dict[str, Any], json: Json = False) -> None:
    """Train a model on logged examples, and write a package.

    Example: rankstream train algorithm.py --data data/shop -o shop.zip --set model.depth=4
    """
    from rankstream.api import trainer

    with progress() as tell:
        package = trainer.train(**arguments, progress=tell)
    _print_package(package, arguments["output"], json)


@with_flags(PackOptions)
def pack(arguments: dict[str, Any], json: Json = False) -> None:
    """Add or replace a package's models, tables, blobs, rules or exploration, without training.

    Example: rankstream pack algorithm.py shop.zip --table catalogue=today.parquet -o today.zip
    """
    from rankstream.api import packer

    _print_package(packer.pack(**arguments), arguments["output"], json, trained=False)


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
        print(f"  table {name}: {table.rows:,} row{'s' * (table.rows != 1)}")
    held_out = manifest.metrics.get("validation")
    if trained and held_out and held_out["examples"]:
        print(
            f"  NDCG@10 on the latest {held_out['examples']:,} rewarded examples, held out for early stopping: "
            f"{held_out['ndcg@10']:.3f} (input order: {held_out['ndcg@10_input_order']:.3f})"
        )
