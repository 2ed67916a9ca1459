"""The profiler, which measures each named node's CPU time and suggests what would save some."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rankstream.features.columns.frame import Frame, Request
from rankstream.features.compiler.plan import Plan, Step
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.features.graph.functions import MEMO_SIZE, Call, PlainCall
from rankstream.features.graph.nodes import Pick
from rankstream.features.graph.tables import Lookup
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.features.runtime.sources import TableReader

REQUEST, LOOKUPS = "(request fields)", "(table lookups)"
_WORTH_SHARE, _WORTH_REPEATS, _MEMO_COST_US = 0.05, 0.5, 1.0

Batches = Sequence[tuple[Sequence[Request], TableReader]]


@dataclass(frozen=True)
class NodeCost:
    """The time that one feature or value takes."""

    name: str
    us_per_request: float
    share: float
    calls: int | None
    """The number of calls of the user's functions in it, from a cold start."""
    memo_hit_rate: float | None
    """The share of rows for which a plain function did not have to be called."""
    advice: str | None


def profile(graph: FeatureGraph, source: Evaluator, batches: Batches) -> list[NodeCost]:
    """The cost of each node, the costliest first. One pass counts calls, and a second, also cold, is timed."""
    plan = source.plan
    counters = {step_id: _CallCounter(step) for step_id, step in enumerate(plan.steps) if isinstance(step.op, Call)}
    steps = [counters[step_id].step if step_id in counters else step for step_id, step in enumerate(plan.steps)]
    counted, timed = _TimedEvaluator(replace(plan, steps=steps), source), _TimedEvaluator(plan, source)
    for evaluator in (counted, timed):
        for requests, reader in batches:
            evaluator.run(requests, reader)

    owners, seconds = _owners(graph, plan), defaultdict[str, float](float)
    for step_id, spent in timed.seconds.items():
        picks = [at for at, step in enumerate(timed.steps) if isinstance(step.op, Pick) and step.inputs[0] == step_id]
        for at in picks or [step_id]:
            seconds[owners.get(at, LOOKUPS)] += spent / max(1, len(picks))
    seconds[LOOKUPS] += timed.other_s
    total, requests_seen = sum(seconds.values()), sum(len(requests) for requests, _ in batches)
    actions = sum(len(request.actions) for requests, _ in batches for request in requests)
    sizes, costs = (1, requests_seen, actions, actions), []
    for name in {*seconds, *plan.names} - (set() if plan.tables else {LOOKUPS}):
        calls_of_node = {step_id: counter for step_id, counter in counters.items() if owners[step_id] == name}
        plain = {
            step_id: counter for step_id, counter in calls_of_node.items() if isinstance(counter.step.op, PlainCall)
        }
        rows = sum(sizes[counter.step.scope] for counter in plain.values())
        advice = (
            counter.advice(timed.seconds[step_id])
            for step_id, counter in plain.items()
            if timed.seconds[step_id] > _WORTH_SHARE * total
        )
        costs.append(
            NodeCost(
                name,
                seconds[name] / requests_seen * 1e6,
                seconds[name] / total,
                sum(counter.calls for counter in calls_of_node.values()) if calls_of_node else None,
                1 - sum(counter.calls for counter in plain.values()) / rows if rows else None,
                next(filter(None, advice), None),
            )
        )
    return sorted(costs, key=lambda cost: (-cost.share, cost.name))


def _owners(graph: FeatureGraph, plan: Plan) -> dict[int, str]:
    """A step belongs to the first named node that needs it."""
    named = {
        plan.step_ids[definition.expression]: definition.name
        for definition in graph.definitions
        if definition.expression in plan.step_ids
    }
    owners: dict[int, str] = {}
    for step_id, step in reversed(list(enumerate(plan.steps))):
        owner = owners[step_id] = named.get(step_id) or owners.get(step_id, str(step.needed_by))
        owners |= dict.fromkeys(step.inputs, owner)
        if step.path or isinstance(step.op, Lookup):
            owners[step_id] = REQUEST if step.path else LOOKUPS
    return owners


class _TimedEvaluator(Evaluator):
    """Times each step, without the steps that it waits for."""

    def __init__(self, plan: Plan, source: Evaluator) -> None:
        self.seconds: dict[int, float] = defaultdict(float)
        self.other_s = self._inner_s = 0.0
        super().__init__(plan, source.constants, source.score)
        self.compute_constants()
        self.seconds.clear()

    def run(self, requests: Sequence[Request], reader: TableReader) -> None:
        self._inner_s, start = 0.0, time.thread_time()
        self.evaluate(requests, reader)
        self.other_s += time.thread_time() - start - self._inner_s

    def _compute_steps(self, frame: Frame, step_ids: Iterable[int]) -> None:
        for step_id in step_ids:
            outer, self._inner_s, start = self._inner_s, 0.0, time.thread_time()
            super()._compute_steps(frame, (step_id,))
            elapsed = time.thread_time() - start
            self.seconds[step_id] += elapsed - self._inner_s
            self._inner_s = outer + elapsed


class _CallCounter:
    """Counts a function's calls, and those that repeat earlier arguments."""

    def __init__(self, step: Step) -> None:
        assert isinstance(step.op, Call)
        self.calls = self._repeats = 0
        self._function: Callable[..., Any] = step.op.function
        self._seen: set[tuple[Any, ...]] = set()
        self.step = replace(step, op=replace(step.op, function=self._call))

    def _call(self, *values: Any) -> Any:
        self.calls += 1
        key = tuple(value for value, scope in zip(values, self.step.input_scopes, strict=True) if scope)
        with suppress(TypeError):  # Arrays and rows cannot be keys.
            self._repeats += key in self._seen
            if len(self._seen) < MEMO_SIZE:
                self._seen.add(key)
        return self._function(*values)

    def advice(self, seconds: float) -> str | None:
        step = self.step
        if not self.calls or not isinstance(step.op, PlainCall):
            return None
        repeats = self._repeats / self.calls
        if not step.op.memoize and repeats > _WORTH_REPEATS and repeats * seconds / self.calls * 1e6 > _MEMO_COST_US:
            return f"memoize {step.op.name}: {repeats:.0%} of its calls repeat their arguments"
        varying = [given for given, scope in zip(step.input_types, step.input_scopes, strict=True) if scope]
        is_ours = getattr(self._function, "__module__", "").startswith("rankstream.features")
        if step.scope.per_action and not is_ours and all(given.kind in ("float", "int") for given in varying):
            return f"make {step.op.name} vectorized: it takes only numbers"
        return None
