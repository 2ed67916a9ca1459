"""The fusion of steps of one shape into blocks, so that a batch costs a few calls and not hundreds.

A merged step stays in the plan as a pick of one row of its block, and runs only if something reads it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Block, Column, Rows
from rankstream.features.columns.types import FLOAT, DataType, Scope
from rankstream.features.columns.values import as_text
from rankstream.features.compiler.plan import Plan, Step
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.feature_types import AsCategorical, AsNumerical, AsText
from rankstream.features.graph.nodes import Constant, Field, Op
from rankstream.features.graph.tables import Lookup
from rankstream.features.kernels import DoubleMatrix, Doubles, Integers, Out, kernel
from rankstream.features.transforms.aggregates import Aggregate, AggregateBlock
from rankstream.features.transforms.matches import LiteralMatchBlock, MatchBlock, MatchCount, MatchShare
from rankstream.features.transforms.text import split_words


@dataclass(frozen=True)
class Pick(Op):
    """An op that gives one row of a block."""

    row: int

    def run(self, arguments: Arguments) -> Column:
        block = arguments.column(0)
        assert isinstance(block, Block)
        return block.row(self.row)


@dataclass(frozen=True)
class _NumberBlock(Op):
    """An op that gives several float columns of the same rows."""

    names: tuple[str, ...]

    def run(self, arguments: Arguments) -> Column:
        rows = arguments.column(0)
        assert isinstance(rows, Rows)
        _gather(*rows.store.numbers(self.names), rows.ids, values := np.empty(len(self.names) * len(rows.ids)))
        return Block(values, len(self.names))


@kernel
def _gather(cells: DoubleMatrix, places: Integers, ids: Integers, values: Out[Doubles]) -> None:
    for column in range(len(places)):
        place, target = np.uint64(places[column]), values[column * len(ids) :]
        for row in range(len(ids)):
            target[row] = cells[np.uint64(ids[row]), place]


def fuse(plan: Plan) -> Plan:
    """A plan that gives the same outputs from fewer operations. Every step keeps its id."""
    steps = list(plan.steps)
    _fuse_aggregates(steps)
    _fuse_matches(steps)
    _fuse_literal_matches(steps)
    _fuse_numbers(steps)
    # A float needs no check to become a feature, and nor does a table's string or the result of `tokens`.
    same: dict[int, int] = {}
    for step_id, step in enumerate(plan.steps):
        is_number = isinstance(step.op, AsNumerical) and step.input_types[0].kind == "float"
        is_word = isinstance(step.op, AsCategorical) and step.input_types[0].kind == "str"
        is_text = isinstance(step.op, AsText) and getattr(steps[step.inputs[0]].op, "function", None) is split_words
        if step.scope and (is_number or is_text or (is_word and _table_column(steps, step.inputs[0]))):
            same[step_id] = same.get(step.inputs[0], step.inputs[0])
    steps = [replace(step, inputs=tuple(same.get(given, given) for given in step.inputs)) for step in steps]
    return replace(plan, steps=steps, outputs={name: same.get(at, at) for name, at in plan.outputs.items()})


def _merge(steps: list[Step], op: Op, inputs: Sequence[int], rows: dict[int, int], height: int) -> None:
    """Add a block of `height` columns, and turn each of the steps in `rows` into a pick."""
    first, given = steps[min(rows)], [steps[step_id] for step_id in inputs]
    types, scopes = tuple(step.type for step in given), tuple(step.scope for step in given)
    block_type = DataType("any", size=height)
    steps.append(replace(first, op=op, inputs=tuple(inputs), input_types=types, input_scopes=scopes, type=block_type))
    for step_id, row in rows.items():
        picked = replace(steps[step_id], op=Pick(row), inputs=(len(steps) - 1,))
        steps[step_id] = replace(picked, input_types=(block_type,), input_scopes=(first.scope,))


def _table_column(steps: Sequence[Step], step_id: int) -> tuple[int, str] | None:
    """The lookup and the column, if that is all the step is."""
    step = steps[step_id]
    if isinstance(step.op, Field) and isinstance(steps[step.inputs[0]].op, Lookup):
        return step.inputs[0], step.op.name
    return None


def _fuse_numbers(steps: list[Step]) -> None:
    by_lookup: dict[int, dict[int, str]] = defaultdict(dict)
    for step_id, step in enumerate(steps):
        if step.type.kind == "float" and (found := _table_column(steps, step_id)):
            by_lookup[found[0]][step_id] = found[1]
    for lookup, columns in by_lookup.items():
        if len(columns) > 1:
            _merge(steps, _NumberBlock(tuple(columns.values())), [lookup], _numbered(columns), len(columns))


def _fuse_aggregates(steps: list[Step]) -> None:
    """Aggregates of the float columns of one list of rows."""
    by_lookup: dict[int, dict[int, tuple[str, str]]] = defaultdict(dict)
    for step_id, step in enumerate(steps):
        if isinstance(step.op, Aggregate) and step.op.name != "length" and step.input_types[0].item == FLOAT:
            found = _table_column(steps, step.inputs[0])
            if found and steps[found[0]].type.item:
                by_lookup[found[0]][step_id] = found[1], step.op.name
    for lookup, pairs in by_lookup.items():
        _merge(steps, AggregateBlock(*zip(*pairs.values(), strict=True)), [lookup], _numbered(pairs), len(pairs))


def _numbered(step_ids: Iterable[int]) -> dict[int, int]:
    return {step_id: row for row, step_id in enumerate(step_ids)}


def _fuse_matches(steps: list[Step]) -> None:
    """Matches of a candidate's column against the same column of a shared history."""
    counts: dict[tuple[int, str | None, int], dict[str, int]] = defaultdict(dict)
    for step_id, step in enumerate(steps):
        if isinstance(step.op, MatchCount) and (pair := _matched_columns(steps, step)):
            (probe, name), (gallery, _) = pair
            counts[probe, name if step.input_types[0].item else None, gallery][name] = step_id
    groups: dict[tuple[int, str | None, frozenset[str]], list[int]] = defaultdict(list)
    for (probe, list_name, gallery), columns in counts.items():
        groups[probe, list_name, frozenset(columns)].append(gallery)
    shares = {step.inputs[0]: step_id for step_id, step in enumerate(steps) if isinstance(step.op, MatchShare)}
    for (probe, list_name, _), galleries in groups.items():
        names, rows = tuple(counts[probe, list_name, galleries[0]]), {}
        for (history, gallery), (column, name) in product(enumerate(galleries), enumerate(names)):
            step_id = counts[probe, list_name, gallery][name]
            rows[step_id] = 2 * len(names) * history + column
            if step_id in shares:
                rows[shares[step_id]] = rows[step_id] + len(names)
        _merge(steps, MatchBlock(names, bool(list_name)), [probe, *galleries], rows, 2 * len(names) * len(galleries))


def _fuse_literal_matches(steps: list[Step]) -> None:
    """Matches of several strings against the same lists, as when each genre is a feature."""
    by_gallery: dict[int, dict[int, str]] = defaultdict(dict)
    for step_id, step in enumerate(steps):
        probe = steps[step.inputs[0]].op if isinstance(step.op, MatchCount) and step.scope else None
        if isinstance(probe, Constant) and isinstance(probe.value, str):
            by_gallery[step.inputs[1]][step_id] = as_text(probe.value) or ""
    for gallery, texts in by_gallery.items():
        _merge(steps, LiteralMatchBlock(tuple(texts.values())), [gallery], _numbered(texts), len(texts))


def _matched_columns(steps: Sequence[Step], match: Step) -> tuple[tuple[int, str], tuple[int, str]] | None:
    leaves = steps[match.inputs[1]]
    probe, gallery = _table_column(steps, match.inputs[0]), _table_column(steps, leaves.inputs[0])
    if not (probe and gallery and match.input_scopes[0].per_action and leaves.scope is Scope.SHARED):
        return None
    one_row, history = steps[probe[0]], steps[gallery[0]]
    assert isinstance(one_row.op, Lookup)
    is_coded = match.input_types[0].leaf.kind in ("str", "int") and not isinstance(one_row.op.table, CounterTable)
    fits = (
        is_coded and (one_row.op, probe[1]) == (history.op, gallery[1]) and history.type.item and not one_row.type.item
    )
    return (probe, gallery) if fits else None
