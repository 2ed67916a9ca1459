"""One graph that holds others, so that what they have in common is computed once."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rankstream.features.errors import GraphError
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.feature_graph import Definition, FeatureGraph
from rankstream.features.graph.nodes import Expression, Op
from rankstream.features.graph.recipes import recipe
from rankstream.features.graph.sources import Hyperparameter, ModelScore
from rankstream.features.graph.tables import EventTable, LogTable, SourceTable, Table


class Included(NamedTuple):
    """An algorithm's graph, as another one includes it."""

    name: str
    """The prefix, before a dot, of the names of its features, values and models."""
    graph: FeatureGraph
    definitions: Sequence[Definition]
    hyperparameters: Mapping[str, Any]
    score: Expression


def including(graph: FeatureGraph, others: Sequence[Included]) -> FeatureGraph:
    """A copy, in which `graph.score(NAME)` is that one's score. Tables of one name become one."""
    whole = copy.copy(graph)
    whole.definitions, whole.tables = list(graph.definitions), dict(graph.tables)
    whole.blobs = list(dict.fromkeys([*graph.blobs, *(name for other in others for name in other.graph.blobs)]))
    whole.aliases = dict(graph.aliases)
    meanings = {name: _meaning(table) for name, table in graph.tables.items()}
    for other in others:
        moved = _Mover(other).moved
        whole.definitions += [
            replace(definition, name=f"{other.name}.{definition.name}", expression=moved(definition.expression))
            for definition in other.definitions
        ]
        whole.aliases |= {f"{other.name}.{name}": moved(alias) for name, alias in other.graph.aliases.items()}
        whole.aliases[other.name] = moved(other.score)
        for name, table in other.graph.tables.items():
            meaning = _meaning(table)
            if meanings.setdefault(name, meaning) != meaning:
                raise _conflict(whole.tables[name], table)
            if name not in whole.tables and isinstance(table, EventTable | SourceTable):
                whole.tables[name] = replace(table, key_nodes={part: moved(n) for part, n in table.key_nodes.items()})
            else:
                whole.tables[name] = _united(whole.tables.get(name, table), table)
    return whole


def _meaning(table: Table) -> object:
    """What two tables of one name must agree on. One helper can declare different ones on the same line."""
    if isinstance(table, LogTable | CounterTable):
        counted = table.id if isinstance(table, CounterTable) else dict(table.aggregates)
        nodes = {part: recipe(node, str) for part, node in table.key_nodes.items()}
        return counted, table.window_ms, table.half_life_ms, list(table.columns), nodes
    if isinstance(table, SourceTable):
        return type(table), table.event, [recipe(node, str) for node in table.key_nodes.values()]
    return type(table), table.key


def _united(first: Table, other: Table) -> Table:
    if any(first.columns.get(name, kind) != kind for name, kind in other.columns.items()):
        raise _conflict(first, other)
    return (
        first
        if other.columns.keys() <= first.columns.keys()
        else replace(first, columns={**first.columns, **other.columns})
    )


def _conflict(first: Table, other: Table) -> GraphError:
    places = (
        f"by two calls of {first.where}" if first.where == other.where else f"at {first.where} and at {other.where}"
    )
    return GraphError(f"table {first.name!r} is declared differently {places}; rename one")


class _Mover:
    def __init__(self, source: Included) -> None:
        self._source = source
        self._moved: dict[Expression, Expression] = {}

    def moved(self, expression: Expression) -> Expression:
        if expression not in self._moved:
            inputs = tuple(map(self.moved, expression.inputs))
            self._moved[expression] = Expression(self._op(expression.op), inputs, expression.where)
        return self._moved[expression]

    def _op(self, op: Op | str) -> Op | str:
        prefix = f"{self._source.name}."
        if isinstance(op, str):
            return prefix + op
        if isinstance(op, ModelScore):
            return replace(op, model=prefix + op.model)
        if isinstance(op, Hyperparameter):
            return Hyperparameter(prefix + op.name, self._source.hyperparameters.get(op.name, op.default))
        return op
