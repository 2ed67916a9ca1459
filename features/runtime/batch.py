"""The outputs of one evaluation, and where they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rankstream.features.columns.frame import Frame
from rankstream.features.columns.layouts import Column, Numbers, Vectors, floats_or_none
from rankstream.features.columns.types import Scope
from rankstream.features.compiler.fusion import Pick
from rankstream.features.compiler.plan import Plan


class Layout:
    """The steps in which a fused plan leaves its outputs."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.names = plan.names
        steps = {name: plan.steps[plan.outputs[name]] for name in self.names}
        self.shared = [name for name, step in steps.items() if not step.scope.per_action]
        self.per_action = [name for name, step in steps.items() if step.scope.per_action]
        self.blocks: dict[int, dict[str, int]] = {}
        """The outputs that are rows of a block, with their rows in order, by the block's step."""
        picks = [(step.inputs[0], step.op.row, name) for name, step in steps.items() if isinstance(step.op, Pick)]
        for step_id, row, name in sorted(picks):
            self.blocks.setdefault(step_id, {})[name] = row
        self.single = {name: plan.outputs[name] for name, step in steps.items() if not isinstance(step.op, Pick)}


class FeatureBatch:
    """The outputs of one evaluation."""

    def __init__(self, layout: Layout, frame: Frame) -> None:
        self.layout = layout
        self.plan = layout.plan
        self.frame: Frame = frame
        self.names = layout.names

    def column(self, name: str) -> Column:
        """An output, with the rows of its own scope."""
        return self.frame.column(self.plan.outputs[name])

    def scope(self, name: str) -> Scope:
        """What an output varies with."""
        return self.plan.steps[self.plan.outputs[name]].scope

    def values(self, name: str, scope: Scope = Scope.ACTION) -> Sequence[Any]:
        """Plain Python values, one for each row of `scope`. As for a model, infinity is missing."""
        column = self._spread(name, scope)
        if isinstance(column, Numbers):
            return floats_or_none(column.values, ~np.isfinite(column.values))
        if isinstance(column, Vectors):
            return [None if vector is None else vector.tolist() for vector in column.objects()]
        return column.objects()

    def objects(self, name: str) -> Sequence[Any]:
        """An output's value for each action, as a plain function would get it."""
        return self.by_action(name).objects()

    def by_action(self, name: str) -> Column:
        """An output, with a row for each action."""
        return self._spread(name, Scope.ACTION)

    def _spread(self, name: str, scope: Scope) -> Column:
        index = self.frame.spread(self.scope(name), scope)
        return self.column(name) if index is None else self.column(name).take(index)
