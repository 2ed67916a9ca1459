"""Stage 3: a request that leaves out its actions gets them from the algorithm's sources."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rankstream.features.columns.actions import LEFT_OUT, Actions
from rankstream.features.columns.layouts import Objects
from rankstream.features.compiler.outputs import Excluded, FoundBy, Output
from rankstream.features.errors import FeatureError
from rankstream.features.runtime.batch import FeatureBatch, key_texts
from rankstream.ranking.candidates.selection import Selection
from rankstream.ranking.messages.limits import MAX_PAIRS
from rankstream.ranking.messages.requests import with_actions
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.program import CandidatePlans
from rankstream.ranking.slate.policy import apply_rules

_COLLECTIONS = (tuple, list, frozenset)


def find_candidates(batch: Batch, *, heeds_filters: bool = True) -> None:
    """Give each such request the best of each source, among the actions that are neither excluded nor filtered."""
    plans = batch.program.candidates
    numbers = [number for number, request in enumerate(batch.requests) if request.actions is LEFT_OUT]
    if not (plans and numbers):
        return
    values = batch.evaluate(plans.sources)
    batch.known = {source.found: values.column(FoundBy(name)) for name, source in plans.declared.sources.items()}
    selections = {number: selection_of(plans, [values], number) for number in numbers}
    if heeds_filters:
        judge(batch, plans, selections)
    adopt(batch, selections)


def selection_of(plans: CandidatePlans, evaluated: Iterable[FeatureBatch], number: int) -> Selection:
    """The selection of one request, from the sources and the exclusions that some evaluations have."""
    selection = Selection()
    for values in evaluated:
        request = values.frame.requests[number]
        places = len(request.slots or ()) or getattr(request, "top_k", None) or 0
        selection.exclude(excluded_ids(values, number))
        for output in values.plan.outputs:
            if isinstance(output, FoundBy):
                size = plans.declared.sources[output.source].size
                selection.add_source(output.source, _value(values, output, number), size, places)
    return selection


def excluded_ids(values: FeatureBatch, number: int) -> set[str | None]:
    """The ids that one request's `exclude` gives."""
    excluded: set[str | None] = set()
    for output in values.plan.outputs:
        if isinstance(output, Excluded):
            ids = _value(values, output, number)
            excluded.update(key_texts(output, tuple(ids) if isinstance(ids, _COLLECTIONS) else [ids]))
    return excluded


def _value(values: FeatureBatch, output: Output, number: int) -> Any:
    return values.column(output).objects()[number if values.scope(output) else 0]


def adopt(batch: Batch, selections: dict[int, Selection]) -> None:
    """Give some requests their selections' candidates as their actions."""
    requests, action_type = list(batch.requests), batch.program.algorithm.graph.action_type
    for number, selection in selections.items():
        ids, slot_count = selection.candidates(), len(requests[number].slots or ())
        if len(ids) * slot_count > MAX_PAIRS:
            raise FeatureError(f"{slot_count} `slots` for {len(ids)} candidates; the limit is {MAX_PAIRS} pairs")
        requests[number] = with_actions(requests[number], actions_of(action_type, ids))
    batch.requests, batch.selections = requests, selections


def actions_of(action_type: Any, ids: Sequence[str]) -> Actions:
    """Actions that have only these ids, and their type's defaults."""
    return Actions(len(ids), {"id": Objects(ids, _texts=ids)}, partial(_records, action_type, ids))


def _records(action_type: Any, ids: Sequence[str]) -> list[Any]:
    return [action_type(id=action_id) for action_id in ids]


def judge(batch: Batch, plans: CandidatePlans, selections: dict[int, Selection]) -> None:
    """Apply the filters to ever more of what the sources have found, until each has enough that pass."""
    action_type, evaluator = batch.program.algorithm.graph.action_type, batch.bound.evaluator_of(plans.filter_values)
    while plans.filters:
        unjudged = {number: selection.unjudged() for number, selection in selections.items()}
        if not any(unjudged.values()):
            return
        requests = [
            with_actions(request, actions_of(action_type, unjudged.get(number, ())))
            for number, request in enumerate(batch.requests)
        ]
        values = evaluator.evaluate(requests, batch.reader, batch.known)
        builders = list(apply_rules(values, np.zeros(values.frame.size), plans.filters))
        for number, ids in unjudged.items():
            selections[number].judge(ids, _removed(ids, builders[number].utility))


def _removed(ids: Sequence[str], utility: Any) -> Collection[str]:
    """The actions that may have no slot."""
    return [ids[position] for position in np.flatnonzero(np.isnan(utility).all(axis=0)).tolist()]
