"""The record of each response that the counters get, so that feedback need not repeat its request's keys."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rankstream.features.columns.actions import id_texts
from rankstream.features.columns.layouts import picked
from rankstream.features.columns.types import Scope
from rankstream.features.compiler.outputs import KeyPart, OutputName
from rankstream.features.compiler.plan import Plan
from rankstream.features.counting import RequestKeys, qualified_part
from rankstream.features.errors import FeatureError, RankstreamError
from rankstream.features.graph.counters import ACTION_KEY
from rankstream.features.runtime.batch import key_texts
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.feedback import Served
from rankstream.ranking.messages.limits import MAX_ID_LENGTH
from rankstream.ranking.messages.requests import LOAD_TEST_PREFIX, with_actions
from rankstream.ranking.pipeline.batch import Batch, RequestState
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.candidates import actions_of
from rankstream.ranking.pipeline.decode import read_request
from rankstream.ranking.slate.policy import Slate


def served_records(batch: Batch, other_versions: Sequence[BoundProgram] = ()) -> Iterator[tuple[bytes, bytes] | None]:
    """The key and the value of each request's record. A shadow and a load test get none.

    The counters of the algorithm's other versions count the same requests, so their keys are recorded too.
    """
    algorithm = batch.program.algorithm
    declared = _declared_keys(algorithm)
    by_plan = [
        _scored_keys(plan, batch) or _computed_keys(plan, batch, batch.slates) for plan in batch.program.key_plans
    ]
    for other in other_versions:
        plans = [plan for plan in other.program.key_plans if plan.outputs.keys() - declared]
        if plans:
            recipes = _declared_keys(other.algorithm)
            declared |= {key: recipes[key] for plan in plans for key in plan.outputs if key not in declared}
            by_plan = _keys_in_version(other, plans, batch) + by_plan
    key_recipes = {qualified_part(key.table, key.part): recipe for key, recipe in declared.items()}
    for number, (state, request, slate) in enumerate(zip(batch.states, batch.requests, batch.slates, strict=True)):
        if state.is_shadow or str(request.id).startswith(LOAD_TEST_PREFIX):
            yield None
            continue
        computed = {part: value for of_plan in by_plan for part, value in of_plan[number].items()}
        served = Served(
            request=request.id,
            timestamp=request.timestamp or unix_ms(),
            actions=id_texts(picked(request.actions.ids, slate.actions)),
            keys=_named({part: computed[part] for part in declared if part in computed}),
            algorithm=algorithm.name,
            failed_keys=[qualified_part(key.table, key.part) for key in declared if key not in computed],
            has_package=batch.bound.parameters.package_id is not None,
            join_windows_ms=algorithm.join_windows_ms,
            key_recipes=key_recipes,
        )
        yield str(request.id).encode(), served.to_record()


def _declared_keys(algorithm: Algorithm) -> dict[Any, str]:
    """The recipe of each `KeyPart` that a request gives."""
    return {
        KeyPart(table.name, part): recipe
        for table in algorithm.counter_tables
        for part, recipe in table.key_recipes.items()
        if part != ACTION_KEY
    }


def _keys_in_version(other: BoundProgram, plans: Sequence[Plan], batch: Batch) -> list[list[dict[Any, Any]]]:
    """The results of `_computed_keys` for another version's plans, which read each request in its own types."""
    by_plan: list[list[dict[Any, Any]]] = [[{} for _ in batch.states] for _ in plans]
    for number, state in enumerate(batch.states):
        assert state.document
        with suppress(InvalidMessage):
            request, _ = read_request(other, state.document, state.arrival_ms, state.schema_format)
            if number in batch.selections:
                found = actions_of(other.algorithm.graph.action_type, batch.requests[number].actions.ids)
                request = with_actions(request, found)
            elif batch.kept is not None:
                request = with_actions(request, request.actions.take(batch.kept[number]))
            alone = Batch(other, [RequestState(request)], batch.reader.access)
            for plan, keys in zip(plans, by_plan, strict=True):
                (keys[number],) = _computed_keys(plan, alone, batch.slates[number : number + 1])
    return by_plan


def _scored_keys(plan: Plan, batch: Batch) -> list[dict[Any, Any]] | None:
    """The result of `_computed_keys`, if the batch's features have needed all those keys too, and each is valid."""
    if batch.cause or not plan.outputs.keys() <= batch.program.key_steps.keys():
        return None
    frame, texts = batch.features.frame, {}
    for output in plan.outputs:
        column = frame.columns[batch.program.key_steps[output]]
        if column is None:
            return None
        try:
            texts[output] = key_texts(output, column.objects())
        except FeatureError:
            return None
    return _keys_of_slates(plan, texts, frame.bounds, batch.slates)


def _computed_keys(plan: Plan, batch: Batch, slates: Sequence[Slate]) -> list[dict[Any, Any]]:
    """Each request's value of each `KeyPart`. A request for which they fail gets none, and fails no other."""
    try:
        values = batch.evaluate(plan)
        texts = {output: key_texts(output, values.column(output).objects()) for output in plan.outputs}
    except RankstreamError:
        if len(slates) == 1:
            return [{}]
        halves = (slice(len(slates) // 2), slice(len(slates) // 2, None))
        return [keys for half in halves for keys in _computed_keys(plan, batch.part(half), slates[half])]
    return _keys_of_slates(plan, texts, values.frame.bounds, slates)


def _keys_of_slates(
    plan: Plan, texts: Mapping[OutputName, Sequence[str | None]], bounds: Sequence[int], slates: Sequence[Slate]
) -> list[dict[Any, Any]]:
    """Each request's keys, from the `texts` of a plan's outputs. `bounds` are those of each request's action rows."""
    keys: list[dict[Any, Any]] = [{} for _ in slates]
    for output, column in texts.items():
        scope = plan.steps[plan.outputs[output]].scope
        for number, slate in enumerate(slates):
            if scope.per_action:
                rows = (slate.actions + bounds[number]).tolist()
                keys[number][output] = [_short(column[row]) for row in rows]
            else:
                keys[number][output] = _short(column[number if scope is Scope.SHARED else 0])
    return keys


def _named(computed: Mapping[KeyPart, Any]) -> RequestKeys:
    """A key goes under its own name, and under its qualified name if another table gave the first another value."""
    keys: RequestKeys = {}
    for key, value in computed.items():
        if keys.setdefault(key.part, value) != value:
            keys[qualified_part(key.table, key.part)] = value
    return keys


def _short(text: str | None) -> str | None:
    """Nothing, for a text that feedback could not have as a key either."""
    if text is None or len(text) > MAX_ID_LENGTH:
        return None
    return text if text.isascii() else text.encode(errors="replace").decode()
