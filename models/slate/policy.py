"""Rules and exploration together: from a request's scores to its ranking, with each entry's exact probability."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rankstream.features.columns.types import Floats
from rankstream.features.compiler.plan import Plan
from rankstream.features.compiler.planner import compile_plan
from rankstream.features.errors import BadValue, FeatureError, GraphError
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.features.graph.functions import PerRequestCall
from rankstream.features.graph.nodes import Expression, Node, expression_of
from rankstream.features.graph.sources import ModelScore
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.models.slate.builder import SlateBuilder
from rankstream.models.slate.exploration import Exploration, uniforms
from rankstream.models.slate.rules import Adjust, Rule, Value
from rankstream.models.wire.messages import Id, Shown


class Slate(NamedTuple):
    """A ranking, entry by entry."""

    actions: list[int]
    """The positions that the entries' actions have in the request."""
    probabilities: Sequence[float | None] = ()
    """The chance of each entry. This and what follows are empty where no entry has one."""
    slots: Sequence[Id | None] = ()
    layers: Sequence[int] = ()


class BoundRule(NamedTuple):
    """A rule, with the graph's values that it reads."""

    title: str
    rule: Rule
    inputs: Mapping[str, Expression]
    """The values that the rule reads, by the names that they have as a plan's outputs."""

    plan: Plan
    """The plan of those inputs alone."""

    @property
    def precedes_shortlist(self) -> bool:
        """Whether a first stage heeds the rule. It cannot if the rule needs a score, or compares the actions."""
        return self.rule.precedes_shortlist and not self.plan.has(ModelScore, PerRequestCall)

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

    def apply(self, builder: SlateBuilder, values: Iterable[Sequence[Any]]) -> None:
        """Apply the rule to one request. It raises a `FeatureError` that names the rule."""
        types = (self.plan.steps[self.plan.outputs[name]].type for name in self.inputs)
        try:
            self.rule.apply(builder, *map(self.rule.convert, values, types))
        except Exception as error:
            cause = str(error) if isinstance(error, BadValue) else f"{type(error).__name__}: {error}"
            raise FeatureError(f"{self.title} failed on request {builder.request.id!r}: {cause}") from error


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
    frame, values = batch.frame, {name: batch.objects(name) for rule in rules for name in rule.inputs}
    for position, request in enumerate(frame.requests):
        rows = slice(frame.bounds[position], frame.bounds[position + 1])
        builder = SlateBuilder(request, scores[rows], frame.layers_of_slots(position))  # type: ignore[arg-type]
        for rule in rules if request.actions else ():
            rule.apply(builder, (values[name][rows] for name in rule.inputs))
        yield builder


def place(builder: SlateBuilder, exploration: Exploration, seed: Id) -> Slate:
    """The slate, in which each position in turn has gone to one of the actions that the rules allow there."""
    if builder.is_static:
        (present,) = (~np.isnan(builder.utility[0])).nonzero()
        limit = builder.size if builder.request.top_k is None else builder.request.top_k
        order, chances = exploration.order(builder.utility[0, present], limit, seed)
        return Slate(present[order].tolist(), () if chances is None else chances.tolist())
    entries = []
    draws = uniforms(seed, builder.size if exploration.is_on else 0).tolist()
    for number, choice in enumerate(builder.choices()):
        chosen, chance = (
            exploration.draw(choice.utilities, draws[number]) if draws else (choice.utilities.argmax(), None)
        )
        builder.take(action := int(choice.candidates[chosen]))
        entries.append((action, chance, choice.slot, choice.layer))
    return Slate(*(map(list, zip(*entries, strict=True)) if entries else [[]]))


def chances_of(builder: SlateBuilder, exploration: Exploration, shown: Sequence[Shown]) -> list[float]:
    """The chance that `place` gives each of these entries, after those above it. After a 0, all are 0."""
    positions = {str(action.id): position for position, action in enumerate(builder.request.actions)}
    chances = [0.0] * len(shown)
    for number, (entry, choice) in enumerate(zip(shown, builder.choices(), strict=False)):
        chosen = choice.candidates == positions.get(str(entry.id), -1)
        if str(entry.slot) != str(choice.slot) or not chosen.any():
            break
        chances[number] = float(exploration.chances(choice.utilities)[chosen][0])
        builder.take(positions[str(entry.id)])
    return chances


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
    inputs = {f"<{title}, value {at}>": _expression(graph, value, title) for at, value in enumerate(rule.reads, 1)}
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
