"""A plan: the numbered steps that a graph is compiled into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankstream.features.columns.frame import Signature
from rankstream.features.columns.types import DataType
from rankstream.features.compiler.outputs import OutputName
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.feature_types import AsFeature, AsNumerical, FeatureSpec
from rankstream.features.graph.nodes import Expression, Field, Op
from rankstream.features.graph.sources import Blob, ModelScore
from rankstream.features.graph.tables import LiveTable, Lookup, Table

Path = tuple[str, ...]
"""A part of the request, such as `("shared", "user", "age")`."""


@dataclass(frozen=True)
class Step(Signature):
    """One operation of a plan."""

    op: Op
    level: int
    """How many lookups, one after another, it waits for."""
    anchors: frozenset[int]
    """The lookups whose row alone determines it."""
    path: Path | None
    """The part of the request that it is, if it is one."""
    needed_by: OutputName
    """The first output that needs it, for messages."""

    @property
    def memo_anchor(self) -> int | None:
        """The lookup on whose rows its results are kept. Other ops cost less than the keeping."""
        converts = isinstance(self.op, AsNumerical) and self.input_types[0].kind == "any"
        return max(self.anchors) if self.anchors and (converts or self.op.is_costly) else None


@dataclass(frozen=True, eq=False)
class Plan:
    """The steps that the outputs need, and no others. A step's inputs come before it."""

    steps: Sequence[Step]
    outputs: Mapping[OutputName, int]
    step_ids: Mapping[Expression, int]
    """The declarations that the steps came from."""

    @property
    def scores(self) -> list[ModelScore]:
        """The models' scores that its steps read."""
        return [step.op for step in self.steps if isinstance(step.op, ModelScore)]

    @property
    def models(self) -> dict[str, None]:
        """The models whose scores it reads, each after those that it needs."""
        return dict.fromkeys(op.model for op in self.scores)

    def spec(self, name: str) -> FeatureSpec:
        """The name and the type of one of its features."""
        step = self.steps[self.outputs[name]]
        assert isinstance(step.op, AsFeature)
        return FeatureSpec(name, step.op.type, step.type.size)

    @property
    def blobs(self) -> list[str]:
        """The names of the blobs that it reads."""
        return [op.name for op in self.blob_ops]

    @property
    def blob_ops(self) -> list[Blob]:
        """The ops that read those blobs."""
        return [step.op for step in self.steps if isinstance(step.op, Blob)]

    @property
    def tolerance(self) -> float:
        """How far its outputs may differ between two batches or two processors, beyond rounding."""
        return max((step.op.tolerance for step in self.steps), default=0)

    @property
    def tables(self) -> dict[str, Table]:
        """The packaged and the live tables that it reads, by name."""
        tables = (step.op.table for step in self.steps if isinstance(step.op, Lookup))
        return {table.name: table for table in tables if not isinstance(table, CounterTable)}

    @property
    def packaged_columns(self) -> dict[str, dict[str, DataType]]:
        """The columns that are read of the tables that are not live."""
        return {name: read for name, read in self.columns.items() if not isinstance(self.tables[name], LiveTable)}

    @property
    def counter_tables(self) -> list[CounterTable]:
        """The counters that it reads."""
        tables = (step.op.table for step in self.steps if isinstance(step.op, Lookup))
        return list(dict.fromkeys(table for table in tables if isinstance(table, CounterTable)))

    def outputs_within(self, other: Plan) -> dict[OutputName, int]:
        """The step of another plan that gives each of its outputs, for those that the other has too."""
        other_ids = {(step.op, step.inputs): step_id for step_id, step in enumerate(other.steps)}
        same: dict[int, int] = {}
        for step_id, step in enumerate(self.steps):
            recipe = step.op, tuple(same.get(given, -1) for given in step.inputs)
            if recipe in other_ids:
                same[step_id] = other_ids[recipe]
        return {name: same[step_id] for name, step_id in self.outputs.items() if step_id in same}

    def has(self, *kinds: type) -> bool:
        """Whether any step is an operation of one of these kinds."""
        return any(isinstance(step.op, kinds) for step in self.steps)

    @property
    def names(self) -> list[str]:
        """The outputs that were asked for by name."""
        return [name for name in self.outputs if isinstance(name, str)]

    @property
    def columns(self) -> dict[str, dict[str, DataType]]:
        """The columns that are read, by table."""
        read: dict[str, set[str]] = {name: set() for name in self.tables}
        for step in self.steps:
            for given in step.input_types:
                if given.leaf.kind == "row" and given.leaf.owner.name in read:
                    table = given.leaf.owner
                    read[table.name] |= {step.op.name} if isinstance(step.op, Field) else set(table.columns)
        return {
            name: {column: kind for column, kind in table.columns.items() if column in read[name]}
            for name, table in self.tables.items()
        }

    @property
    def reads(self) -> dict[Path, OutputName]:
        """The parts of the request that are read, each with an output that needs it."""
        reads: dict[Path, OutputName] = {}
        for name, step_id in self.outputs.items():
            path = self.steps[step_id].path
            if path:
                reads.setdefault(path, name)
        for step in self.steps:
            if step.path is None:
                for step_id in step.inputs:
                    path = self.steps[step_id].path
                    if path:
                        reads.setdefault(path, step.needed_by)
        return reads
