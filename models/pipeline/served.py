"""The record of each response that the counters get, so that feedback need not repeat its request's keys."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from rankstream.features.columns.types import Scope
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.models.clock import unix_ms
from rankstream.models.pipeline.batch import Batch
from rankstream.models.wire.feedback import Served
from rankstream.models.wire.limits import MAX_ID_LENGTH
from rankstream.models.wire.messages import LOAD_TEST_PREFIX
from rankstream.models.wire.msgpack_codec import MSGPACK


def served_records(batch: Batch) -> Iterator[tuple[bytes, bytes] | None]:
    """The key and the value of each request's record. A shadow and a load test get none."""
    keys: list[dict[str, Any]] = [{} for _ in batch.states]
    for evaluator in batch.context.counter_keys:
        # A key that cannot be had is no reason to fail the request. Feedback that needs it is reported.
        with suppress(Exception):
            _add_keys(batch, evaluator.evaluate(batch.requests, batch.lookups), keys)
    for state, request, slate, of_request in zip(batch.states, batch.requests, batch.slates, keys, strict=True):
        if state.is_shadow or str(request.id).startswith(LOAD_TEST_PREFIX):
            yield None
            continue
        ids = [action.id for action in request.actions]
        actions = [str(ids[at]) for at in slate.actions.tolist()]
        yield (
            str(request.id).encode(),
            MSGPACK.encode(Served(request.id, request.timestamp or unix_ms(), actions, of_request)),
        )


def _add_keys(batch: Batch, values: FeatureBatch, keys: Sequence[dict[str, Any]]) -> None:
    """A key goes under its own name, and under its table's too where another table gives that name another value."""
    for output in values.plan.outputs:
        scope, texts = values.scope(output), [_short(text) for text in values.column(output).texts()]
        qualified = output[1:-1]
        for number, (slate, of_request) in enumerate(zip(batch.slates, keys, strict=True)):
            rows = (slate.actions + values.frame.bounds[number]).tolist() if scope.per_action else None
            value = texts[number if scope is Scope.SHARED else 0] if rows is None else [texts[row] for row in rows]
            if of_request.setdefault(qualified.partition(" ")[2], value) != value:
                of_request[qualified] = value


def _short(text: str | None) -> str | None:
    """Nothing, for a text that feedback could not have as a key either."""
    return text.encode(errors="replace").decode() if text is not None and len(text) <= MAX_ID_LENGTH else None
