"""The fusion of steps of one shape into blocks, so that a batch costs a few calls and not hundreds.

A merged step stays in the plan as a pick of one row of its block, and runs only if something reads it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product

from rankstream.features.columns.types import FLOAT, DataType, Scope
from rankstream.features.columns.values import as_text
from rankstream.features.compiler.blocks import NumberBlock, NumberCall, Pick, Stack, Unstack
from rankstream.features.compiler.plan import Plan, Step
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.feature_types import AsCategorical, AsNumerical, AsText
from rankstream.features.graph.functions import VectorizedCall
from rankstream.features.graph.nodes import Constant, Field, Op
from rankstream.features.graph.tables import Lookup
from rankstream.features.transforms.aggregates import Aggregate, AggregateBlock
from rankstream.features.transforms.matches import LiteralMatchBlock, MatchBlock, MatchCount, MatchShare
from rankstream.features.transforms.words import split_words

Stacked = Mapping[int, tuple[int, int]]
"""For each lookup of shared lists, the lookup of its stack and its own number in that."""


def fuse(plan: Plan) -> Plan:
    """A plan that gives the same outputs from fewer operations. Every step keeps its id."""
    steps = list(plan.steps)
    stacked = _stack_lookups(steps)
    _fuse_aggregates(steps, stacked)
    _fuse_matches(steps, stacked)
    _fuse_literal_matches(steps)
    _fuse_numbers(steps)
    for step_id, (lookup, number) in stacked.items():
        steps[step_id] = _reading(steps, steps[step_id], Unstack(number), [lookup])
    # A float needs no check to become a feature, and nor does a table's string or the result of `tokens`.
    same: dict[int, int] = {}
    for step_id, step in enumerate(plan.steps):
        is_number = isinstance(step.op, AsNumerical) and step.input_types[0].kind == "float"
        is_word = isinstance(step.op, AsCategorical) and step.input_types[0].kind == "str"
        is_text = isinstance(step.op, AsText) and getattr(steps[step.inputs[0]].op, "function", None) is split_words
        if step.scope and (is_number or is_text or (is_word and table_column(steps, step.inputs[0]))):
            same[step_id] = same.get(step.inputs[0], step.inputs[0])
    steps = [replace(step, inputs=tuple(same.get(given, given) for given in step.inputs)) for step in steps]
    outputs = {name: same.get(at, at) for name, at in plan.outputs.items()}
    _fuse_calls(steps, outputs.values())
    return replace(plan, steps=steps, outputs=outputs)


def _reading(steps: Sequence[Step], step: Step, op: Op, inputs: Sequence[int]) -> Step:
    """A copy of a step with another op and other inputs."""
    types, scopes = tuple(steps[at].type for at in inputs), tuple(steps[at].scope for at in inputs)
    return replace(step, op=op, inputs=tuple(inputs), input_types=types, input_scopes=scopes)


def _merge(steps: list[Step], op: Op, inputs: Sequence[int], rows: dict[int, int], height: int) -> None:
    """Add a block of `height` columns, and turn each of the steps in `rows` into a pick."""
    steps.append(replace(_reading(steps, steps[min(rows)], op, inputs), type=DataType("any", size=height)))
    for step_id, row in rows.items():
        steps[step_id] = _reading(steps, steps[step_id], Pick(row), [len(steps) - 1])


def _stack_lookups(steps: list[Step]) -> Stacked:
    """Add one lookup for all the shared lists of keys that are read from one table at one level."""
    groups, stacked = defaultdict[tuple[Op, int], list[int]](list), dict[int, tuple[int, int]]()
    for step_id, step in enumerate(steps):
        if isinstance(step.op, Lookup) and step.type.item and step.input_scopes[0] is Scope.SHARED:
            groups[step.op, step.level].append(step_id)
    for (op, _), lookups in groups.items():
        keys = [steps[step_id].inputs[0] for step_id in lookups]
        steps.append(replace(_reading(steps, steps[keys[0]], Stack(), keys), path=None))
        steps.append(_reading(steps, steps[lookups[0]], op, [len(steps) - 1]))
        stacked |= {step_id: (len(steps) - 1, number) for number, step_id in enumerate(lookups)}
    return stacked


def table_column(steps: Sequence[Step], step_id: int) -> tuple[int, str] | None:
    """The lookup and the column, if that is all the step is."""
    step = steps[step_id]
    if isinstance(step.op, Field) and isinstance(steps[step.inputs[0]].op, Lookup):
        return step.inputs[0], step.op.name
    return None


def _fuse_numbers(steps: list[Step]) -> None:
    by_lookup: dict[int, dict[int, str]] = defaultdict(dict)
    for step_id, step in enumerate(steps):
        if step.type.kind == "float" and (found := table_column(steps, step_id)):
            by_lookup[found[0]][step_id] = found[1]
    for lookup, columns in by_lookup.items():
        if len(columns) > 1:
            _merge(steps, NumberBlock(tuple(columns.values())), [lookup], _numbered(columns), len(columns))


def _fuse_aggregates(steps: list[Step], stacked: Stacked) -> None:
    """Aggregates of the float columns of lists of rows, and the lengths of the lists that are stacked."""
    of_keys = {steps[step_id].inputs[0]: place for step_id, place in stacked.items()}
    by_lookup: dict[int, dict[int, tuple[int, str | None, str]]] = defaultdict(dict)
    for step_id, step in enumerate(steps):
        if not isinstance(step.op, Aggregate):
            continue
        if step.op.name == "length" and step.inputs[0] in of_keys and step.scope is Scope.SHARED:
            lookup, number = of_keys[step.inputs[0]]
            # The length of a list must not wait for the rows of its keys, since it may be part of a key itself.
            if not any(isinstance(other.op, Lookup) and _depends(steps, other, step_id) for other in steps):
                by_lookup[lookup][step_id] = number, None, "length"
        elif step.op.name != "length" and step.input_types[0].item == FLOAT:
            found = table_column(steps, step.inputs[0])
            if found and steps[found[0]].type.item:
                lookup, number = stacked.get(found[0], (found[0], 0))
                by_lookup[lookup][step_id] = number, found[1], step.op.name
    for lookup, parts in by_lookup.items():
        _merge(steps, AggregateBlock(tuple(parts.values())), [lookup], _numbered(parts), len(parts))


def _depends(steps: Sequence[Step], step: Step, other: int) -> bool:
    pending, seen = list(step.inputs), set()
    while pending:
        if (step_id := pending.pop()) not in seen:
            seen.add(step_id)
            pending += steps[step_id].inputs
    return other in seen


def _numbered(step_ids: Iterable[int]) -> dict[int, int]:
    return {step_id: row for row, step_id in enumerate(step_ids)}


def _fuse_matches(steps: list[Step], stacked: Stacked) -> None:
    """Matches of a candidate's column against the same column of a shared history."""
    counts: dict[tuple[int, str | None, int], dict[str, int]] = defaultdict(dict)
    for step_id, step in enumerate(steps):
        if isinstance(step.op, MatchCount) and (pair := _matched_columns(steps, step)) and pair[1][0] in stacked:
            (probe, name), (gallery, _) = pair
            counts[probe, name if step.input_types[0].item else None, gallery][name] = step_id
    groups: dict[tuple[int, str | None, frozenset[str], int], list[int]] = defaultdict(list)
    for (probe, list_name, gallery), columns in counts.items():
        groups[probe, list_name, frozenset(columns), stacked[gallery][0]].append(gallery)
    shares = {step.inputs[0]: step_id for step_id, step in enumerate(steps) if isinstance(step.op, MatchShare)}
    for (probe, list_name, _, stack), galleries in groups.items():
        names, rows = tuple(counts[probe, list_name, galleries[0]]), {}
        for (history, gallery), (column, name) in product(enumerate(galleries), enumerate(names)):
            step_id = counts[probe, list_name, gallery][name]
            rows[step_id] = 2 * len(names) * history + column
            if step_id in shares:
                rows[shares[step_id]] = rows[step_id] + len(names)
        op = MatchBlock(names, bool(list_name), tuple(stacked[gallery][1] for gallery in galleries))
        _merge(steps, op, [probe, stack], rows, 2 * len(names) * len(galleries))


def _fuse_calls(steps: list[Step], outputs: Iterable[int]) -> None:
    """Vectorized functions of numbers, with the picks that they read and the check of a result that is a feature."""
    readers = Counter([*outputs, *(given for step in steps for given in step.inputs)])
    features = {step.inputs[0]: at for at, step in enumerate(steps) if isinstance(step.op, AsNumerical)}
    for step_id, step in enumerate(steps):
        are_numbers = all(step.input_scopes) and all(given.kind in ("float", "int") for given in step.input_types)
        if type(step.op) is VectorizedCall and step.inputs and are_numbers and step.memo_anchor is None:
            picks = [op if isinstance(op := steps[at].op, Pick) else None for at in step.inputs]
            inputs = [steps[at].inputs[0] if pick else at for at, pick in zip(step.inputs, picks, strict=True)]
            target = features.get(step_id, step_id) if readers[step_id] == 1 else step_id
            call = NumberCall(step.op, tuple(pick.row if pick else 0 for pick in picks), target != step_id)
            steps[target] = _reading(steps, steps[target], call, inputs)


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
    probe, gallery = table_column(steps, match.inputs[0]), table_column(steps, leaves.inputs[0])
    if not (probe and gallery and match.input_scopes[0].per_action and leaves.scope is Scope.SHARED):
        return None
    one_row, history = steps[probe[0]], steps[gallery[0]]
    assert isinstance(one_row.op, Lookup)
    is_coded = match.input_types[0].leaf.kind in ("str", "int") and not isinstance(one_row.op.table, CounterTable)
    fits = (
        is_coded and (one_row.op, probe[1]) == (history.op, gallery[1]) and history.type.item and not one_row.type.item
    )
    return (probe, gallery) if fits else None
