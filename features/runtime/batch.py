"""The outputs of one evaluation, and where they are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from rankstream.features.columns.frame import Frame
from rankstream.features.columns.layouts import Column, Numbers, Vectors, concatenated, floats_or_none
from rankstream.features.columns.types import Floats, Index, Scope
from rankstream.features.columns.values import to_texts
from rankstream.features.compiler.outputs import OutputName, describe_output
from rankstream.features.compiler.plan import Plan
from rankstream.features.errors import BadValue, FeatureError
from rankstream.features.graph.nodes import Pick
from rankstream.features.runtime.schedule import Schedule


class Layout:
    """The steps in which a fused plan leaves its outputs."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.names = plan.names
        steps = {name: plan.steps[plan.outputs[name]] for name in self.names}
        self.shared = [name for name, step in steps.items() if not step.scope.per_action]
        self.per_action = [name for name, step in steps.items() if step.scope.per_action]


class NumberPacker:
    """The layout of some columns of numbers in one array, which a single call fills for a batch.

    It holds the named outputs, with whole blocks in place of their picks, and then an `extra` column of each scope
    that is given. `places` has a row for each: how many columns of actions, of requests and of constants come before
    it, and its scope.
    """

    def __init__(self, plan: Plan, names: Sequence[str], extra: Sequence[Scope] = ()) -> None:
        starts: dict[int, Index] = {}
        end, places = np.zeros(3, np.intp), []
        for name in names:
            step_id = plan.outputs[name]
            step = plan.steps[step_id]
            step_id, row = (step.inputs[0], step.op.row) if isinstance(step.op, Pick) else (step_id, 0)
            if step_id not in starts:
                starts[step_id], end = end, end + _unit(step.scope) * (plan.steps[step_id].type.size or 1)
            places.append([*(starts[step_id] + _unit(step.scope) * row), step.scope])
        for scope in extra:
            places.append([*end, scope])
            end = end + _unit(scope)
        self.action_columns, self._request_columns, self._constants = end.tolist()
        self._step_ids, self.places = list(starts), np.array(places, np.intp).reshape(-1, 4)

    def pack(self, frame: Frame, extra: Sequence[Floats] = ()) -> Floats:
        """The array of one batch."""
        parts = [(frame.columns[step_id] or frame.column(step_id)).floats() for step_id in self._step_ids]
        values = np.concatenate([*parts, *extra] or [np.empty(0)], dtype=np.float64)
        expected = self.action_columns * frame.size + self._request_columns * len(frame.requests) + self._constants
        assert len(values) == expected
        return values


def _unit(scope: Scope) -> Index:
    return np.array([scope.per_action, scope is Scope.SHARED, not scope], np.intp)


def _finite_or_none(values: Floats) -> Sequence[float | None]:
    listed: list[float] = values.tolist()
    return listed if math.isfinite(sum(listed)) else floats_or_none(values, ~np.isfinite(values))


def key_texts(output: OutputName, values: Sequence[Any]) -> Sequence[str | None]:
    """Some of an output's values as the text of keys. It raises `FeatureError` for one that has none, such as 1.5."""
    try:
        return to_texts(values)
    except BadValue as error:
        raise FeatureError(f"{describe_output(output)} failed: {error}") from None


class FeatureBatch(Struct, eq=False):
    """The outputs of one evaluation."""

    layout: Layout
    frame: Frame
    plan: Plan
    """The layout's plan."""
    schedule: Schedule

    @property
    def names(self) -> list[str]:
        """The outputs that were asked for by name."""
        return self.layout.names

    def column(self, name: OutputName) -> Column:
        """An output, with the rows of its own scope."""
        return self.frame.column(self.plan.outputs[name])

    def scope(self, name: OutputName) -> Scope:
        """What an output varies with."""
        return self.plan.steps[self.plan.outputs[name]].scope

    def values(self, name: OutputName, scope: Scope = Scope.ACTION) -> Sequence[Any]:
        """Plain Python values, one for each row of `scope`. As for a model, infinity is missing."""
        column = self._spread(name, scope)
        if isinstance(column, Numbers):
            return _finite_or_none(column.values)
        if isinstance(column, Vectors):
            return [None if vector is None else vector.tolist() for vector in column.objects()]
        return column.objects()

    def objects(self, name: OutputName) -> Sequence[Any]:
        """An output's value for each action, as a plain function would get it."""
        return self.by_action(name).objects()

    def by_action(self, name: OutputName) -> Column:
        """An output, with a row for each action."""
        return self._spread(name, Scope.ACTION)

    def action_id(self, row: int) -> Any:
        """The id of a row's action, for a message."""
        parts = self.frame.by_row([request.actions.ids for request in self.frame.requests])
        return concatenated(parts)[row]

    def _spread(self, name: OutputName, scope: Scope) -> Column:
        index = self.frame.spread(self.scope(name), scope)
        return self.column(name) if index is None else self.column(name).take(index)
