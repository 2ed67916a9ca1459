"""The record of each response that the counters get, so that feedback need not repeat its request's keys."""

from collections.abc import Iterator, Sequence

from rankstream.features.columns.types import Scope
from rankstream.features.counting import RequestKeys, qualified_part
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.counters import ACTION_KEY
from rankstream.features.runtime.evaluator import Evaluator
from rankstream.ranking.clock import unix_ms
from rankstream.ranking.messages.feedback import Served
from rankstream.ranking.messages.limits import MAX_ID_LENGTH
from rankstream.ranking.messages.requests import LOAD_TEST_PREFIX
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.slate.policy import Slate


def served_records(batch: Batch) -> Iterator[tuple[bytes, bytes] | None]:
    """The key and the value of each request's record. A shadow and a load test get none."""
    context, algorithm = batch.context, batch.context.algorithm
    computed: list[RequestKeys] = [{} for _ in batch.states]
    for evaluator in context.counter_keys:
        for of_request, found in zip(computed, _computed_keys(evaluator, batch, batch.slates), strict=True):
            of_request.update(found)
    parts = [
        (qualified_part(t, name), name) for t in algorithm.counter_tables for name in t.key_nodes if name != ACTION_KEY
    ]
    for state, request, slate, of_request in zip(batch.states, batch.requests, batch.slates, computed, strict=True):
        if state.is_shadow or str(request.id).startswith(LOAD_TEST_PREFIX):
            yield None
            continue
        ids = [action.id for action in request.actions]
        served = Served(
            request=request.id,
            timestamp=request.timestamp or unix_ms(),
            actions=[str(ids[position]) for position in slate.actions.tolist()],
            keys=_under_short_names(of_request, parts),
            algorithm=algorithm.name,
            failed_keys=[qualified for qualified, _ in parts if qualified not in of_request],
            has_package=context.package_id is not None,
            join_windows_ms=algorithm.join_windows_ms,
        )
        yield str(request.id).encode(), served.to_record()


def _computed_keys(evaluator: Evaluator, batch: Batch, slates: Sequence[Slate]) -> list[RequestKeys]:
    """Each request's keys, by their qualified names. A request for which they fail gets none, and fails no other."""
    try:
        values = evaluator.evaluate(batch.requests, batch.lookups)
        texts = {output: [_short(text) for text in values.column(output).texts()] for output in values.plan.outputs}
    except RankstreamError:
        if len(slates) == 1:
            return [{}]
        halves = (slice(len(slates) // 2), slice(len(slates) // 2, None))
        return [keys for half in halves for keys in _computed_keys(evaluator, batch.part(half), slates[half])]
    keys: list[RequestKeys] = [{} for _ in slates]
    for output, column in texts.items():
        scope, qualified = values.scope(output), output[1:-1]
        for number, slate in enumerate(slates):
            if scope.per_action:
                rows = (slate.actions + values.frame.bounds[number]).tolist()
                keys[number][qualified] = [column[row] for row in rows]
            else:
                keys[number][qualified] = column[number if scope is Scope.SHARED else 0]
    return keys


def _under_short_names(computed: RequestKeys, parts: Sequence[tuple[str, str]]) -> RequestKeys:
    """A key goes under its own name, and under its qualified name if another table gave the first another value."""
    keys: RequestKeys = {}
    for qualified, name in parts:
        if qualified in computed and keys.setdefault(name, computed[qualified]) != computed[qualified]:
            keys[qualified] = computed[qualified]
    return keys


def _short(text: str | None) -> str | None:
    """Nothing, for a text that feedback could not have as a key either."""
    return text.encode(errors="replace").decode() if text is not None and len(text) <= MAX_ID_LENGTH else None
