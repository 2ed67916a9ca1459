"""A package's members, gathered in a scratch folder until it can be written."""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any

import msgspec

from rankstream.features.columns.frame import REVISION
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.tables import Table
from rankstream.features.runtime.row_cache import Row
from rankstream.models.backends.info import ModelInfo
from rankstream.models.packages.distributions import Distributions
from rankstream.models.packages.manifest import (
    GOLDENS,
    Coverage,
    Manifest,
    Origin,
    TableInfo,
    TrainingInfo,
    backfill_member,
    blob_member,
    table_member,
)
from rankstream.models.packages.package import Draft, Package, describe
from rankstream.models.packages.table_file import table_info
from rankstream.offline.data.files import DataError
from rankstream.offline.data.parts import parts_of
from rankstream.offline.data.table_writer import convert_table, write_table
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.hyperparameters import Hyperparameters
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.counters.rows import Rows
from rankstream.ranking.goldens.records import Golden
from rankstream.ranking.goldens.replay import verified
from rankstream.ranking.pipeline.binding import BoundProgram, load_package


class PackageBuilder:
    """The members of a package that is being made."""

    def __init__(self, folder: Path) -> None:
        self.tables: dict[str, TableInfo] = {}
        self.models: dict[str, ModelInfo] = {}
        self.origins: dict[str, Origin] = {}
        self.live_samples: dict[str, Sequence[Row]] = {}
        """Some rows of each live table, from which those of the golden requests are made up."""
        self.live_rows: dict[str, int] = {}
        """How many versions of rows each live table had in training."""
        self.backfills: dict[str, Coverage] = {}
        self._folder = folder
        self._files: dict[str, Path] = {}

    def add_table_file(self, table: Table, source: Path, until: int | None = None) -> None:
        """Add a table from a user's file. Of several versions of a row, it takes the last from before `until`."""
        self._note_origin(table_member(table.name), source)
        self.tables[table.name] = convert_table(source, table, self._path(table_member(table.name)), until)

    def add_table(self, table: Table, chunks: Iterable[list[Any]]) -> None:
        """Add a table from chunks of columns."""
        self.tables[table.name] = write_table(chunks, table, self._path(table_member(table.name)))

    def add_backfill(self, table: CounterTable, rows: Rows, coverage: Coverage | None) -> None:
        """Add the rows that a counter has at the end of the log, and what those cover."""
        if coverage:
            self.backfills[table.id] = coverage
        encoded = (msgspec.msgpack.encode((field.decode(), row)) for field, row in rows)
        first = next(encoded, None)
        if first:
            with self._path(backfill_member(table.id)).open("wb") as file:
                file.writelines(chain([first], encoded))

    def add_blob(self, name: str, source: Path) -> None:
        """Add a blob from a file."""
        if not source.is_file():
            raise DataError(f"blob {name!r} needs the file {source}")
        self._note_origin(blob_member(name), source)
        shutil.copyfile(source, self._path(blob_member(name)))

    def _note_origin(self, member: str, source: Path) -> None:
        if source.exists():
            self.origins[member] = Origin(
                min(unix_ms(), max(part.stat().st_mtime_ns for part in parts_of(source)) // 10**6)
            )

    def add_model(self, name: str, info: ModelInfo, members: Mapping[str, bytes]) -> None:
        """Add a model with its members."""
        self.models[name] = info
        for member, content in members.items():
            self._path(member).write_bytes(content)

    def add_scratch(self, content: bytes) -> str:
        """Add a file for other processes, which is no member, and return its name in the folder."""
        path = self._folder / hashlib.sha256(content).hexdigest()
        path.write_bytes(content)
        return path.name

    def add_member(self, member: str, source: IO[bytes]) -> None:
        """Add a member as another package has it."""
        with self._path(member).open("wb") as target:
            shutil.copyfileobj(source, target)

    def open(self, member: str) -> IO[bytes]:
        """A member that has been added, for reading."""
        return self._files[member].open("rb")

    def __contains__(self, member: str) -> bool:
        return member in self._files

    @property
    def file_names(self) -> dict[str, str]:
        """Each member's name in the folder."""
        return {member: path.name for member, path in self._files.items()}

    def write(
        self,
        output: Path,
        algorithm: Algorithm,
        make_goldens: Callable[[BoundProgram], Sequence[Golden]],
        *,
        hyperparameters: Hyperparameters,
        label: str | None,
        training: TrainingInfo | None,
        metrics: dict[str, Any],
        trained: int | None = None,
        retrained: bool = False,
        revision: int = REVISION,
        distributions: Callable[[BoundProgram], Distributions | None] = lambda bound: None,
    ) -> Package:
        """Compute the goldens from the finished members, check that they replay, and save."""
        manifest = Manifest(
            algorithm=algorithm.name,
            version=algorithm.version,
            label=label or time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            created=unix_ms(),
            hyperparameters=msgspec.to_builtins(hyperparameters),
            models=self.models,
            tables=self.tables,
            members={},
            training=training,
            metrics=metrics,
            origins=self.origins,
            trained=trained or unix_ms(),
            retrained=retrained,
            revision=revision,
            live_tables={
                table.name: table_info(table, self.live_rows.get(table.name, 0)) for table in algorithm.live_tables
            },
            backfills=self.backfills,
        )
        # The models' own libraries give the goldens' scores, so that each replay also checks the compiled walk.
        bound = load_package(algorithm, self._draft(manifest), compiled=False)
        self._path(GOLDENS).write_bytes(msgspec.msgpack.encode(make_goldens(bound)))
        draft = self._draft(manifest)
        measured = distributions(verified(load_package(algorithm, draft)))
        Draft(msgspec.structs.replace(draft.manifest, distributions=measured), self._files).save(output)
        return Package(output)

    def _draft(self, manifest: Manifest) -> Draft:
        members = {}
        for member, path in sorted(self._files.items()):
            with path.open("rb") as file:
                members[member] = describe(file)
        return Draft(msgspec.structs.replace(manifest, members=members), self._files)

    def _path(self, member: str) -> Path:
        # Numbered, so that a member's name never becomes a path.
        return self._files.setdefault(member, self._folder / str(len(self._files)))
