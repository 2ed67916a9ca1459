"""The sources that found each candidate of a request, and why an action is none."""

from typing import Any

from msgspec import Struct

from rankstream.features.columns.actions import LEFT_OUT
from rankstream.ranking.messages.requests import Id, with_actions
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.candidates import find_candidates


class Provenance(Struct):
    """What became of the actions that one request's sources know."""

    by_source: dict[str, list[str]]
    """The candidates that each source gave, best first."""
    excluded: list[str]
    filtered: list[str]
    beyond_size: dict[str, list[str]]
    """The actions that each source lists after its candidates."""

    def sources_of(self, action: Id) -> list[str]:
        """The names of the sources that gave an action."""
        return [name for name, ids in self.by_source.items() if str(action) in ids]

    def why_missing(self, action: Id) -> str:
        """A sentence on why an action is no candidate."""
        name = str(action)
        if name in self.excluded:
            return f"{name} is no candidate, since the algorithm's `exclude` has it."
        if name in self.filtered:
            return f"{name} is no candidate: a source found it, and a Filter removed it."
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
    return Provenance(by_source, sorted(filter(None, selection.excluded)), sorted(selection.filtered), beyond_size)
