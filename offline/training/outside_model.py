"""A model that was trained elsewhere, as a contender: it is packaged with an algorithm's features, and never fitted."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from rankstream.models.backends.backend import ModelFile
from rankstream.models.errors import PackageError
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import Log, Span
from rankstream.offline.training.first_package import first_package
from rankstream.offline.training.packer import Changes
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.hyperparameters import MAIN_MODEL


class OutsideModel(msgspec.Struct, frozen=True):
    """A model's file, which any process can be sent."""

    name: str
    content: bytes
    features: tuple[str, ...] | None = None
    """The algorithm's features in the order of the model's columns, if the file does not name them."""

    def package(
        self, algorithm: Algorithm, log: Log, span: Span, output: Path, changes: Mapping[str, Any] | None = None
    ) -> Package:
        """Write a package that ranks by this model alone, with the tables as they were at the span's end.

        Of the `changes`, it takes those that its features read, and a score that names one of its classes.
        """
        score = (changes or {}).get("score")
        changes = {key: value for key, value in (changes or {}).items() if key in algorithm.graph.hyperparameters}
        changes |= {"score": score if str(score).startswith(f"{MAIN_MODEL}:") else None, "first_stage.score": None}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, self.name)
            path.write_bytes(self.content)
            added = Changes(models={MAIN_MODEL: ModelFile(path, self.features)}, hyperparameters=changes)
            try:
                return first_package(algorithm, log, output, added, span=span, will_serve=False)
            except PackageError as error:
                raise PackageError(str(error).replace(str(path), self.name)) from None
