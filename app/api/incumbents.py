"""What a team serves today, as a contender: a package or a model's file, which is tested as it is."""

import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from rankstream.features.errors import BadArgument
from rankstream.models.packages.package import Package
from rankstream.offline.backtest.contenders import Contender
from rankstream.offline.data.log import EARLIEST_MS
from rankstream.offline.training.outside_model import OutsideModel
from rankstream.options.values import Time, time_ms
from rankstream.ranking.algorithms.loader import Code


def read_model(path: Path, features: Sequence[str] | None) -> OutsideModel:
    """The model in a file of CatBoost's, LightGBM's, XGBoost's or ONNX."""
    return OutsideModel(path.name, path.read_bytes(), None if features is None else tuple(features))


def training_end(path: Path, package: Package | None, given: Time | None) -> int:
    """The first moment that the incumbent has not learnt from. On earlier examples it would look too good."""
    training = package and package.manifest.training
    recorded = training.last_timestamp + 1 if training and training.last_timestamp else None
    stated = time_ms(given, "trained_until")
    if stated is None and recorded is None:
        raise BadArgument(
            "trained_until",
            f"{path} does not say when its training data ended, so give that time, or in a log with no times the "
            "number of examples that it learnt from",
        )
    return stated if stated is not None and stated < EARLIEST_MS else max(recorded or 0, stated or 0)


def incumbent_of(
    given: Package | Path, codes: Sequence[Code], features: Sequence[str] | None, trained_until: Time | None
) -> tuple[Contender, int]:
    """The contender for a file, and the end of its training. It runs with the first of the `codes` that suits it."""
    if isinstance(given, Package):
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, f"package {given.id}")
            given.save(copy)
            return incumbent_of(copy, codes, features, trained_until)
    path = given
    if not zipfile.is_zipfile(path):
        return Contender(path.name, codes[0], model=read_model(path, features)), training_end(path, None, trained_until)
    if features is not None:
        raise BadArgument("features", "a package names its own features")
    package = Package(path)
    wanted = package.manifest.algorithm, package.manifest.version
    for code in codes:
        if (code.load().name, code.load().version) == wanted:
            return Contender(path.name, code, package=path.read_bytes()), training_end(path, package, trained_until)
    raise BadArgument("against", f"{path} needs version {wanted[1]} of {wanted[0]}; name the file with that code too")
