"""The fusion of steps of one shape into blocks, so that a batch costs a few calls and not hundreds.

A merged step stays in the plan as a pick of one row of its block, and runs only if something reads it.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Block, Column, Numbers, Rows
from rankstream.features.columns.types import ANY, DataType, Scope
from rankstream.features.compiler.plan import Plan, Step
from rankstream.features.graph.feature_types import AsNumerical
from rankstream.features.graph.nodes import Field, Op
from rankstream.features.graph.tables import Lookup
from rankstream.features.transforms.matches import Leaves, MatchBlock, MatchCount, MatchShare


@dataclass(frozen=True)
class Pick(Op):
    """An op that gives one row of a block."""

    row: int

    def result_type(self, *inputs: DataType) -> DataType:
        return ANY

    def run(self, arguments: Arguments) -> Column:
        block = arguments.column(0)
        assert isinstance(block, Block)
        return Numbers(block.matrix[self.row])


@dataclass(frozen=True)
class _NumberBlock(Op):
    """Several float columns of the same rows."""

    names: tuple[str, ...]

    def result_type(self, *inputs: DataType) -> DataType:
        return ANY

    def run(self, arguments: Arguments) -> Column:
        rows = arguments.column(0)
        assert isinstance(rows, Rows)
        return Block(rows.store.numbers(self.names, rows.ids))


def fuse(plan: Plan) -> Plan:
    """A plan that gives the same outputs from fewer operations. Every step keeps its id."""
    steps = list(plan.steps)
    _fuse_numbers(steps)
    _fuse_matches(steps)
    same = {}
    for step_id, step in enumerate(steps):
        # A float needs no check to become a numerical feature.
        if isinstance(step.op, AsNumerical) and step.input_types[0].kind == "float" and step.scope:
            same[step_id] = step.inputs[0]
    return replace(
        plan, steps=steps, outputs={name: same.get(step_id, step_id) for name, step_id in plan.outputs.items()}
    )


def _merge(steps: list[Step], op: Op, inputs: Sequence[int], rows: dict[int, int]) -> None:
    """Add the block, and turn each of the slots in `rows` into a pick."""
    first, given = steps[min(rows)], [steps[step_id] for step_id in inputs]
    types, scopes = tuple(step.type for step in given), tuple(step.scope for step in given)
    steps.append(replace(first, op=op, inputs=tuple(inputs), input_types=types, input_scopes=scopes, type=ANY))
    for step_id, row in rows.items():
        picked = replace(steps[step_id], op=Pick(row), inputs=(len(steps) - 1,))
        steps[step_id] = replace(picked, input_types=(ANY,), input_scopes=(first.scope,))


def _table_column(steps: Sequence[Step], step_id: int) -> tuple[int, str] | None:
    """The lookup and the column, if that is all the step is."""
    step = steps[step_id]
    if isinstance(step.op, Field) and isinstance(steps[step.inputs[0]].op, Lookup):
        return step.inputs[0], step.op.name
    return None


def _fuse_numbers(steps: list[Step]) -> None:
    by_lookup: dict[int, dict[str, int]] = defaultdict(dict)
    for step_id, step in enumerate(steps):
        if step.type.kind == "float" and (found := _table_column(steps, step_id)):
            by_lookup[found[0]][found[1]] = step_id
    for lookup, step_ids in by_lookup.items():
        if len(step_ids) > 1:
            _merge(
                steps,
                _NumberBlock(tuple(step_ids)),
                [lookup],
                {step_id: i for i, step_id in enumerate(step_ids.values())},
            )


def _fuse_matches(steps: list[Step]) -> None:
    """Matches of a candidate's column against the same column of a shared history."""
    counts: dict[tuple[int, int], dict[str, int]] = defaultdict(dict)
    for step_id, step in enumerate(steps):
        if isinstance(step.op, MatchCount) and step.input_types[0].kind in ("str", "int"):
            leaves = steps[step.inputs[1]]
            assert isinstance(leaves.op, Leaves)
            probe, gallery = _table_column(steps, step.inputs[0]), _table_column(steps, leaves.inputs[0])
            fits = step.input_scopes[0].per_action and leaves.scope is Scope.SHARED
            if (
                fits
                and probe
                and gallery
                and probe[1] == gallery[1]
                and steps[probe[0]].op == steps[gallery[0]].op
                and steps[gallery[0]].type.item
            ):
                counts[probe[0], gallery[0]][probe[1]] = step_id

    groups: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    for pair, columns in counts.items():
        groups[pair[0], frozenset(columns)].append(pair)
    shares = {step.inputs[0]: step_id for step_id, step in enumerate(steps) if isinstance(step.op, MatchShare)}
    for pairs in groups.values():
        names = tuple(counts[pairs[0]])
        step_ids = [counts[pair][name] for pair in pairs for name in names]
        rows = {step_id: row for row, step_id in enumerate(step_ids)}
        rows |= {shares[step_id]: len(step_ids) + row for row, step_id in enumerate(step_ids) if step_id in shares}
        _merge(steps, MatchBlock(names), [pairs[0][0], *(gallery for _, gallery in pairs)], rows)
