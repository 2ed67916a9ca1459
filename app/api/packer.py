"""The function `pack`, which makes a package with no training."""

from pathlib import Path

from rankstream.features.errors import BadArgument, RankstreamError
from rankstream.models.backends.backend import ModelFile
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import Log
from rankstream.offline.training.first_package import first_package
from rankstream.offline.training.packer import Changes, repack
from rankstream.options.fields import takes
from rankstream.options.training import PackOptions
from rankstream.options.values import listed, output_file
from rankstream.ranking.algorithms.loader import load_algorithm


@takes(PackOptions)
def pack(options: PackOptions) -> Package:
    """Add or replace a package's models, tables, blobs, rules or exploration, and write the result to `output`.

    `tables`, `blobs` and `models` give a file for each name. With `None` as the package, it makes a first one from
    `models` and the tables of `data`. The other arguments mean what the options of `rankstream pack` mean.

    >>> pack("algorithm.py", "shop.zip", "new.zip", label="again").manifest.label
    'again'
    """
    algorithm, output = load_algorithm(options.algorithm), output_file(options.output)
    log = Log(Path(options.data)) if options.data else None
    changes = Changes(
        tables={name: Path(file) for name, file in (options.tables or {}).items()},
        blobs={name: Path(file) for name, file in (options.blobs or {}).items()},
        models=_model_files(options),
        removed_models=listed(options.remove),
        hyperparameters=options.hyperparameters or {},
        label=options.label,
    )
    if options.package is not None:
        source = options.package if isinstance(options.package, Package) else Package(Path(options.package))
        return repack(algorithm, source, output, changes, log, options.force)
    if not log or changes.tables or changes.blobs or changes.removed_models:
        raise RankstreamError("give a package, or else `data=` and any `models=`")
    return first_package(algorithm, log, output, changes, force=options.force)


def _model_files(options: PackOptions) -> dict[str, ModelFile]:
    files = options.models or {}
    for name in ("features", "classes"):
        if getattr(options, name) is not None and len(files) != 1:
            raise BadArgument(name, "it describes one model; pack the others one at a time")
    description = (options.features, options.classes, options.meaning, options.onnx_output)
    return {
        name: file if isinstance(file, ModelFile) else ModelFile(Path(file), *description)
        for name, file in files.items()
    }
