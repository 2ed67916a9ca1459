"""Rules and exploration together: from a request's scores to its ranking, with each entry's exact probability."""

import hashlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rankstream.features.columns.actions import positions_by_id
from rankstream.features.columns.layouts import Column
from rankstream.features.columns.types import Floats, Index
from rankstream.features.compiler.outputs import Output, RuleValue
from rankstream.features.compiler.plan import Plan
from rankstream.features.compiler.planner import compile_plan
from rankstream.features.errors import BadValue, FeatureError, GraphError
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.features.graph.nodes import Expression, Node, expression_of
from rankstream.features.graph.sources import ModelScore
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.ranking.messages.requests import Id, Shown
from rankstream.ranking.slate.builder import SlateBuilder
from rankstream.ranking.slate.exploration import Exploration, uniforms
from rankstream.ranking.slate.rules import Adjust, Rule, Value


class Slate(msgspec.Struct, frozen=True, eq=False):
    """A ranking, entry by entry."""

    actions: Index
    """The positions that the entries' actions have in the request."""
    probabilities: Sequence[float] = ()
    """The chance of each entry. This and what follows are empty where no entry has one."""
    slots: Sequence[Id | None] = ()
    layers: Sequence[int] = ()


class BoundRule(NamedTuple):
    """A rule, with the graph's values that it reads."""

    title: str
    rule: Rule
    inputs: Mapping[Output, Expression]
    """The values that the rule reads, as a plan's outputs."""

    plan: Plan
    """The plan of those inputs alone."""

    @property
    def precedes_shortlist(self) -> bool:
        """Whether a first stage heeds the rule. It cannot if the rule needs a score."""
        return self.rule.precedes_shortlist and not self.plan.has(ModelScore)

    @property
    def settings(self) -> dict[str, Any]:
        """The rule's fields that are set, with a placeholder for each value or function, however it was written."""
        fields = {name: value for name, value in msgspec.structs.asdict(self.rule).items() if value is not None}
        reads = [*self.rule.reads, self.rule.reads]
        return {
            name: "..."
            if callable(value) or any(value is read for read in reads)
            else msgspec.to_builtins(value, enc_hook=_as_name)
            for name, value in fields.items()
        }

    @property
    def source(self) -> str | None:
        """A hash of the source of the rule's function, if it has one. It is empty if that cannot be read."""
        if not isinstance(self.rule, Adjust):
            return None
        try:
            return hashlib.sha256(inspect.getsource(self.rule.function).strip().encode()).hexdigest()[:16]
        except (OSError, TypeError):
            return ""

    def convert(self, columns: Iterable[Column], requests: Sequence[Any]) -> list[Any]:
        """A batch's values as `apply` takes slices of them. It raises a `FeatureError` that names the rule."""
        types = (self.plan.steps[self.plan.outputs[name]].type for name in self.inputs)
        try:
            return list(map(self.rule.convert, columns, types))
        except Exception as error:
            raise self._failure(error, requests) from error

    def apply(self, builder: SlateBuilder, values: Iterable[Any]) -> None:
        """Apply the rule to one request. It raises a `FeatureError` that names the rule."""
        try:
            self.rule.apply(builder, *values)
        except Exception as error:
            raise self._failure(error, [builder.request]) from error

    def _failure(self, error: Exception, requests: Sequence[Any]) -> FeatureError:
        cause = str(error) if isinstance(error, BadValue) else f"{type(error).__name__}: {error}"
        return FeatureError(f"{self.title} failed{f' on request {requests[0].id!r}' * (len(requests) == 1)}: {cause}")


class Policy:
    """The rules and the exploration of one algorithm and package."""

    def __init__(self, graph: FeatureGraph, rules: Sequence[Rule], exploration: Exploration) -> None:
        self.exploration = exploration
        self.rules = [_bound(graph, number, rule) for number, rule in enumerate(rules, 1)]
        self.inputs = {name: expression for rule in self.rules for name, expression in rule.inputs.items()}
        self.is_plain = not (rules or exploration.is_on)
        """Whether a request without slots is simply sorted."""


def apply_rules(batch: FeatureBatch, scores: Floats, rules: Sequence[BoundRule]) -> Iterator[SlateBuilder]:
    """A builder for each request of a batch, with these rules applied."""
    frame = batch.frame
    values = [rule.convert(map(batch.by_action, rule.inputs), frame.requests) for rule in rules]
    for position, request in enumerate(frame.requests):
        rows = slice(frame.bounds[position], frame.bounds[position + 1])
        builder = SlateBuilder(request, scores[rows], frame.layers_of_slots(position))  # type: ignore[arg-type]
        for rule, columns in zip(rules, values, strict=True) if request.actions else ():
            rule.apply(builder, [column[rows] for column in columns])
        yield builder


def place(builder: SlateBuilder, exploration: Exploration, seed: Id) -> Slate:
    """The slate, in which each position in turn has gone to one of the actions that the rules allow there."""
    top_k = builder.request.top_k
    limit = builder.size if top_k is None else min(top_k, builder.size)
    if builder.is_static:
        order, chances = exploration.order(builder.utility[0], limit, seed)
        return Slate(order, () if chances is None else chances.tolist())
    draws = uniforms(seed, limit) if exploration.is_on else np.empty(0)
    actions, chances, slots, layers = builder.fill(limit, exploration.settings, draws)
    return Slate(actions, chances.tolist() if len(draws) else (), slots, layers)


def chances_of(builder: SlateBuilder, exploration: Exploration, shown: Sequence[Shown]) -> list[float]:
    """The chance that `place` gives each of these entries, after those above it.

    After one that it could not, all are 0.
    """
    positions = positions_by_id(builder.request.actions)
    forced = np.array([positions.get(str(entry.id), -1) for entry in shown[: builder.request.top_k]], np.intp)
    _, chances, slots, _ = builder.fill(len(forced), exploration.settings, forced=forced)
    is_in_place = [
        str(entry.slot) == str(slot) for entry, slot in zip(shown, slots or [None] * len(chances), strict=False)
    ]
    count = [*is_in_place, False].index(False)
    return [*chances[:count].tolist(), *[0.0] * (len(shown) - count)]


def _bound(graph: FeatureGraph, number: int, rule: Rule) -> BoundRule:
    if not isinstance(rule, Rule):
        raise GraphError(f"policy {number} is {rule!r}; use a rule of rankstream.policies, such as Adjust(function)")
    title = f"rule {number} ({type(rule).__name__})"
    if not isinstance(rule, Adjust):
        # msgspec checks what it decodes, and not what is constructed.
        try:
            msgspec.convert(msgspec.to_builtins(rule, enc_hook=_as_name), type(rule))
        except (msgspec.ValidationError, TypeError) as error:
            raise GraphError(f"{title}: {error}") from None
    inputs: dict[Output, Expression] = {
        RuleValue(title, number): _expression(graph, value, title) for number, value in enumerate(rule.reads, 1)
    }
    return BoundRule(title, rule, inputs, compile_plan(graph, (), extra=inputs))


def _as_name(value: object) -> Any:
    return "node" if isinstance(value, Node) else value.item()  # type: ignore[attr-defined]


def _expression(graph: FeatureGraph, value: Value, where: str) -> Expression:
    if isinstance(value, Node):
        return expression_of(value)
    root, *path = value.split(".")
    if (
        path
        and root in ("action", "shared", "slot")
        and value not in (definition.name for definition in graph.definitions)
    ):
        return expression_of(reduce(getitem, path, getattr(graph, root)))
    return Expression(value, where=where)
