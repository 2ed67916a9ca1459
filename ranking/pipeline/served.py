"""The record of each response that the counters get, so that feedback need not repeat its request's keys."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rankstream.features.columns.types import Scope
from rankstream.features.compiler.outputs import KeyPart
from rankstream.features.compiler.plan import Plan
from rankstream.features.counting import RequestKeys, qualified_part
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.counters import ACTION_KEY
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.messages.feedback import Served
from rankstream.ranking.messages.limits import MAX_ID_LENGTH
from rankstream.ranking.messages.requests import LOAD_TEST_PREFIX
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.slate.policy import Slate


def served_records(batch: Batch) -> Iterator[tuple[bytes, bytes] | None]:
    """The key and the value of each request's record. A shadow and a load test get none."""
    algorithm = batch.program.algorithm
    declared = [
        KeyPart(table.name, part)
        for table in algorithm.counter_tables
        for part in table.key_nodes
        if part != ACTION_KEY
    ]
    by_plan = [_computed_keys(plan, batch, batch.slates) for plan in batch.program.key_plans]
    for number, (state, request, slate) in enumerate(zip(batch.states, batch.requests, batch.slates, strict=True)):
        if state.is_shadow or str(request.id).startswith(LOAD_TEST_PREFIX):
            yield None
            continue
        computed = {part: value for of_plan in by_plan for part, value in of_plan[number].items()}
        ids = request.actions.column("id").texts()
        served = Served(
            request=request.id,
            timestamp=request.timestamp or unix_ms(),
            actions=[ids[position] or "" for position in slate.actions.tolist()],
            keys=_named({part: computed[part] for part in declared if part in computed}),
            algorithm=algorithm.name,
            failed_keys=[qualified_part(key.table, key.part) for key in declared if key not in computed],
            has_package=batch.bound.parameters.package_id is not None,
            join_windows_ms=algorithm.join_windows_ms,
        )
        yield str(request.id).encode(), served.to_record()


def _computed_keys(plan: Plan, batch: Batch, slates: Sequence[Slate]) -> list[dict[Any, Any]]:
    """Each request's value of each `KeyPart`. A request for which they fail gets none, and fails no other."""
    try:
        values = batch.evaluate(plan)
        texts = {output: values.column(output).texts() for output in plan.outputs}
    except RankstreamError:
        if len(slates) == 1:
            return [{}]
        halves = (slice(len(slates) // 2), slice(len(slates) // 2, None))
        return [keys for half in halves for keys in _computed_keys(plan, batch.part(half), slates[half])]
    keys: list[dict[Any, Any]] = [{} for _ in slates]
    for output, column in texts.items():
        scope = values.scope(output)
        for number, slate in enumerate(slates):
            if scope.per_action:
                rows = (slate.actions + values.frame.bounds[number]).tolist()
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
