"""The order in which an evaluator fetches rows and computes steps."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from rankstream.features.compiler.blocks import Stack
from rankstream.features.compiler.fusion import key_steps, table_column
from rankstream.features.compiler.plan import Step
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.nodes import Field
from rankstream.features.graph.sources import Source
from rankstream.features.graph.tables import Lookup


class Level(NamedTuple):
    """The lookups that share a round trip."""

    keys: list[int]
    """The steps that give their keys."""
    does_arithmetic: bool
    """Whether any of those does more than read."""
    lookups: list[tuple[int, Step, Lookup]]


class Schedule(NamedTuple):
    """The levels of a plan's lookups, and then its other steps."""

    levels: list[Level]
    order: list[int]


def schedule_of(steps: Sequence[Step], roots: Sequence[int], given: Collection[int]) -> Schedule:
    """The schedule that leads to some steps, in a frame that starts with the `given` ones."""
    needed, ordered, levels = _needed(steps, roots, given), set(given), []
    lookups = [(at, step, step.op) for at, step in enumerate(steps) if isinstance(step.op, Lookup) and at in needed]
    numbers = _level_numbers(steps)
    for number in sorted({numbers[step_id] for step_id, _, _ in lookups}):
        level = [lookup for lookup in lookups if numbers[lookup[0]] == number]
        keys = _in_order(steps, [key for _, step, _ in level for key in step.inputs], ordered)
        only_reads = all(isinstance(steps[at].op, Source | Field | Stack) for at in keys)
        levels.append(Level(keys, not only_reads, level))
    # A table's column cannot fail, so it is read only if something asks for it.
    return Schedule(levels, _in_order(steps, [at for at in roots if not table_column(steps, at)], ordered))


def _needed(steps: Sequence[Step], roots: Iterable[int], given: Collection[int]) -> set[int]:
    needed, pending = set(), list(roots)
    while pending:
        step_id = pending.pop()
        if step_id not in needed and step_id not in given:
            needed.add(step_id)
            pending += steps[step_id].inputs
    return needed


def _level_numbers(steps: Sequence[Step]) -> dict[int, int]:
    """The level of each lookup. A counter that gives no key waits for the last counter, to share its round trip."""
    tables = {step_id: step.op.table for step_id, step in enumerate(steps) if isinstance(step.op, Lookup)}
    numbers = {step_id: steps[step_id].level for step_id in tables}
    counters = [step_id for step_id, table in tables.items() if isinstance(table, CounterTable)]
    for counter in set(counters) - key_steps(steps):
        numbers[counter] = max(steps[other].level for other in counters)
    return numbers


def _in_order(steps: Sequence[Step], wanted: Iterable[int], ordered: set[int]) -> list[int]:
    """The wanted steps that are not `ordered` yet, each after those of its inputs that it always reads."""
    order = []
    for step_id in wanted:
        step = steps[step_id]
        if step_id not in ordered and not isinstance(step.op, Lookup):
            ordered.add(step_id)
            order += [
                *_in_order(steps, step.inputs if step.scope and step.memo_anchor is None else (), ordered),
                step_id,
            ]
    return order
