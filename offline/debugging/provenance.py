"""The sources that found each candidate of a request, and why an action is none."""

from collections import Counter
from itertools import compress
from typing import Any

import numpy as np
from msgspec import Struct

from rankstream.features.columns.actions import LEFT_OUT
from rankstream.offline.debugging.rule_labels import label_of
from rankstream.ranking.messages.requests import Id, with_actions
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.candidates import actions_of, find_candidates
from rankstream.ranking.slate.policy import apply_rules


class Provenance(Struct):
    """What became of the actions that one request's sources know."""

    by_source: dict[str, list[str]]
    """The candidates that each source gave, best first."""
    excluded: list[str]
    filtered: dict[str, str]
    """The first filter that removed each action, as its code."""
    beyond_size: dict[str, list[str]]
    """The actions that each source lists after its candidates."""

    def sources_of(self, action: Id) -> list[str]:
        """The names of the sources that gave an action."""
        return [name for name, ids in self.by_source.items() if str(action) in ids]

    @property
    def why_none(self) -> str:
        """The reason that a request has no candidate at all."""
        for label, count in Counter(self.filtered.values()).most_common(1):
            return f"{label} removed {count:,} of those that its sources found; check that its table had rows then"
        return "no source found one"

    def why_missing(self, action: Id) -> str:
        """A sentence on why an action is no candidate."""
        name = str(action)
        if name in self.excluded:
            return f"{name} is no candidate, since the algorithm's `exclude` has it."
        if name in self.filtered:
            return f"{name} is no candidate: a source found it, and {self.filtered[name]} removed it."
        near = [source for source, ids in self.beyond_size.items() if name in ids]
        if near:
            return (
                f"{name} is no candidate: it is beyond the size of {' and '.join(near)}, and no other source found it."
            )
        return f"No source found {name}."


def provenance_of(bound: BoundProgram, example: Any) -> Provenance | None:
    """The provenance of a request's candidates, unless its caller sent them."""
    if not (bound.program.candidates and (example.actions is LEFT_OUT or example.actions_found)):
        return None
    batch = Batch.of(bound, [with_actions(example, LEFT_OUT)])
    find_candidates(batch)
    selection = batch.selections[0]
    by_source = selection.by_source()
    beyond_size = {name: ids[len(by_source[name]) :] for name, ids in selection.by_source(whole=True).items()}
    return Provenance(
        by_source, sorted(filter(None, selection.excluded)), _filters_of(batch, sorted(selection.filtered)), beyond_size
    )


def _filters_of(batch: Batch, ids: list[str]) -> dict[str, str]:
    plans, labels = batch.program.candidates, dict[str, str]()
    assert plans
    request = with_actions(batch.requests[0], actions_of(batch.program.algorithm.graph.action_type, ids))
    values = batch.bound.evaluator_of(plans.filter_values).evaluate([request], batch.reader, batch.known)
    for rule in reversed(plans.filters):
        (builder,) = apply_rules(values, np.zeros(values.frame.size), [rule])
        labels |= dict.fromkeys(compress(ids, np.isnan(builder.utility).any(axis=0)), label_of(rule))
    return labels
