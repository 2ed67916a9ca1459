"""The fusion of steps of one shape into blocks, so that a batch costs a few calls and not hundreds.

It only gathers: a block runs the same kernel as each of its steps would. A gathered step stays in the plan as a pick of
one row of its block, and runs only if something reads it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from rankstream.features.columns.types import FLOAT, DataType, Scope
from rankstream.features.compiler.blocks import NumberBlock, Stack, Unstack
from rankstream.features.compiler.number_calls import NumberCalls
from rankstream.features.compiler.outputs import OutputName
from rankstream.features.compiler.plan import Plan, Step
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.feature_types import AsCategorical, AsFeature, AsNumerical, AsText
from rankstream.features.graph.functions import VectorizedCall
from rankstream.features.graph.nodes import Constant, Field, Op, Pick
from rankstream.features.graph.tables import Lookup
from rankstream.features.transforms.aggregates import Aggregate, AggregateBlock
from rankstream.features.transforms.matches import LiteralMatches, Matches, TableMatches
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
    same: dict[int, int] = {}
    for step_id, step in enumerate(plan.steps):
        if _changes_nothing(steps, step):
            same[step_id] = same.get(step.inputs[0], step.inputs[0])
    steps = [replace(step, inputs=tuple(same.get(given, given) for given in step.inputs)) for step in steps]
    outputs = {name: same.get(step_id, step_id) for name, step_id in plan.outputs.items()}
    _fuse_calls(steps, outputs.values())
    return replace(plan, steps=steps, outputs=outputs)


def _changes_nothing(steps: Sequence[Step], step: Step) -> bool:
    """Whether a step makes a feature of a value that needs no check: a float, a table's string, or some `tokens`."""
    if not (step.scope and isinstance(step.op, AsFeature)):
        return False
    kind, source = step.input_types[0].kind, step.inputs[0]
    if isinstance(step.op, AsCategorical):
        return kind == "str" and table_column(steps, source) is not None
    if isinstance(step.op, AsText):
        return getattr(steps[source].op, "function", None) is split_words
    return isinstance(step.op, AsNumerical) and kind == "float"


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
    for_keys = key_steps(steps)
    by_lookup: dict[int, dict[int, tuple[int, str | None, str]]] = defaultdict(dict)
    for step_id, step in enumerate(steps):
        if not isinstance(step.op, Aggregate):
            continue
        if step.op.name == "length" and step.inputs[0] in of_keys and step.scope is Scope.SHARED:
            lookup, number = of_keys[step.inputs[0]]
            # The length of a list must not wait for the rows of its keys, since it may be part of a key itself.
            if step_id not in for_keys:
                by_lookup[lookup][step_id] = number, None, "length"
        elif step.op.name != "length" and step.input_types[0].item == FLOAT:
            found = table_column(steps, step.inputs[0])
            if found and steps[found[0]].type.item:
                lookup, number = stacked.get(found[0], (found[0], 0))
                by_lookup[lookup][step_id] = number, found[1], step.op.name
    for lookup, parts in by_lookup.items():
        _merge(steps, AggregateBlock(tuple(parts.values())), [lookup], _numbered(parts), len(parts))


def ancestors(steps: Sequence[Step], *readers: Step) -> set[int]:
    """The steps that some others read, at any depth."""
    pending, seen = [given for step in readers for given in step.inputs], set()
    while pending:
        step_id = pending.pop()
        if step_id not in seen:
            seen.add(step_id)
            pending += steps[step_id].inputs
    return seen


def key_steps(steps: Sequence[Step]) -> set[int]:
    """The steps that the key of any lookup needs."""
    return ancestors(steps, *(step for step in steps if isinstance(step.op, Lookup)))


def _numbered(step_ids: Iterable[int]) -> dict[int, int]:
    return {step_id: row for row, step_id in enumerate(step_ids)}


def _fuse_matches(steps: list[Step], stacked: Stacked) -> None:
    """Matches of a candidate's columns against the same columns of shared histories in its table."""
    by_history: dict[tuple[int, str | None, int], dict[str, int]] = defaultdict(dict)
    for step_id, step in enumerate(steps):
        found = _matched_column(steps, step) if isinstance(step.op, Matches) else None
        if found and found.history in stacked:
            list_name = found.name if step.input_types[0].item else None
            by_history[found.candidates, list_name, found.history][found.name] = step_id
    groups: dict[tuple[int, str | None, frozenset[str], int], list[int]] = defaultdict(list)
    for (candidates, list_name, history), columns in by_history.items():
        stack, _ = stacked[history]
        groups[candidates, list_name, frozenset(columns), stack].append(history)
    for (candidates, list_name, _, stack), histories in groups.items():
        names = tuple(by_history[candidates, list_name, histories[0]])
        blocks = [by_history[candidates, list_name, history][name] for history in histories for name in names]
        rows, with_shares = _rows_of_picks(steps, blocks)
        op = TableMatches(names, bool(list_name), tuple(stacked[history][1] for history in histories), with_shares)
        _merge(steps, op, [candidates, stack], rows, len(blocks) * (1 + with_shares))


class _MatchedColumn(NamedTuple):
    """The lookups of the candidates and of a history, and the column that is read of both."""

    candidates: int
    history: int
    name: str


def _matched_column(steps: Sequence[Step], match: Step) -> _MatchedColumn | None:
    """What a match compares, if that is one coded column of one table."""
    leaves = steps[match.inputs[1]]
    probe, gallery = table_column(steps, match.inputs[0]), table_column(steps, leaves.inputs[0])
    if not (probe and gallery and match.input_scopes[0].per_action and leaves.scope is Scope.SHARED):
        return None
    (candidates, name), (history, history_name) = probe, gallery
    lookup = steps[candidates].op
    assert isinstance(lookup, Lookup)
    is_coded = match.input_types[0].leaf.kind in ("str", "int") and not isinstance(lookup.table, CounterTable)
    is_same_column = (lookup, name) == (steps[history].op, history_name)
    is_one_among_many = steps[history].type.item and not steps[candidates].type.item
    return _MatchedColumn(candidates, history, name) if is_coded and is_same_column and is_one_among_many else None


def _rows_of_picks(steps: Sequence[Step], blocks: Sequence[int]) -> tuple[dict[int, int], bool]:
    """The row of each pick of some `Matches` once those are gathered, and whether any is of a share."""
    numbers, rows = _numbered(blocks), {}
    for step_id, step in enumerate(steps):
        if isinstance(step.op, Pick) and step.inputs[0] in numbers:
            rows[step_id] = step.op.row * len(blocks) + numbers[step.inputs[0]]
    return rows, max(rows.values()) >= len(blocks)


def _fuse_calls(steps: list[Step], outputs: Iterable[int]) -> None:
    """Vectorized functions of numbers. The features that one function gives, and that no key needs, are one call."""
    readers = Counter([*outputs, *(given for step in steps for given in step.inputs)])
    features = {step.inputs[0]: at for at, step in enumerate(steps) if isinstance(step.op, AsNumerical)}
    for_keys = key_steps(steps)
    groups: dict[object, list[int]] = defaultdict(list)
    for step_id, step in enumerate(steps):
        are_numbers = all(step.input_scopes) and all(given.kind in ("float", "int") for given in step.input_types)
        if not (type(step.op) is VectorizedCall and step.inputs and are_numbers and step.memo_anchor is None):
            continue
        if step_id in features and readers[step_id] == 1:
            shape = step.op.function, step.scope, len(step.inputs)
            groups[step_id if step_id in for_keys else shape].append(step_id)
        else:
            steps[step_id] = _reading(steps, step, *_number_calls(steps, [step], ()))
    for waiting in groups.values():
        while waiting:
            ready = [step_id for step_id in waiting if ancestors(steps, steps[step_id]).isdisjoint(waiting)]
            waiting = sorted(set(waiting) - set(ready))
            picks = [features[step_id] for step_id in ready]
            op, inputs = _number_calls(steps, [steps[at] for at in ready], [steps[at].needed_by for at in picks])
            _merge(steps, op, inputs, _numbered(picks), len(picks))


def _number_calls(steps: Sequence[Step], calls: Sequence[Step], features: Sequence[OutputName]) -> tuple[Op, list[int]]:
    """The op of some calls of one function, and its inputs, which have each block in place of its picks."""
    copies: dict[int, list[tuple[int, int]]] = defaultdict(list)
    by_argument = zip(*(call.inputs for call in calls), strict=True)
    for place, step_id in enumerate(chain.from_iterable(by_argument)):
        given = steps[step_id]
        block, column = (given.inputs[0], given.op.row) if isinstance(given.op, Pick) else (step_id, 0)
        copies[block].append((column, place))
    ops = [call.op for call in calls if isinstance(call.op, VectorizedCall)]
    return NumberCalls(ops, features, len(calls[0].inputs), list(map(np.array, copies.values()))), list(copies)


def _fuse_literal_matches(steps: list[Step]) -> None:
    """Matches of several strings against the same lists, as when each genre is a feature."""
    by_gallery: dict[int, dict[int, str]] = defaultdict(dict)
    for step_id, step in enumerate(steps):
        probe = steps[step.inputs[0]].op if isinstance(step.op, Matches) and step.scope else None
        if isinstance(probe, Constant) and isinstance(probe.value, str):
            by_gallery[step.inputs[1]][step_id] = probe.value
    for gallery, texts in by_gallery.items():
        rows, with_shares = _rows_of_picks(steps, list(texts))
        op = LiteralMatches(tuple(texts.values()), with_shares)
        _merge(steps, op, [gallery], rows, len(texts) * (1 + with_shares))
