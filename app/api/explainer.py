"""The function `explain`, which shows why a request was ranked as it was."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from rankstream.api.importer import as_data
from rankstream.api.results import Result, Rows
from rankstream.features.errors import BadArgument
from rankstream.models.packages.package import Package
from rankstream.offline.data.log import Log
from rankstream.offline.data.logged import ExampleReader
from rankstream.offline.data.remote import local_copy
from rankstream.offline.debugging import explanation
from rankstream.offline.learning.replay import logged_audit
from rankstream.offline.materialize.log_sources import load_for_log, with_histories
from rankstream.offline.plots import data_url, svg, wrapped
from rankstream.offline.progress import no_progress
from rankstream.offline.training.trainer import log_warning
from rankstream.options.frames import Source
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.loader import Reference, load_algorithm
from rankstream.ranking.messages.requests import Id
from rankstream.ranking.pipeline.binding import load_package
from rankstream.stream.settings import Settings
from rankstream.stream.stores.stores import Stores

_PLOTTED = 10


class ExplanationResult(Result):
    """The result of `explain`. `report` has every figure, as `rankstream explain --json` prints them."""

    def __init__(self, report: explanation.Explanation) -> None:
        self.report = report

    def why(self, first: Id, second: Id) -> explanation.Contrast:
        """The reasons that one of two actions ranks above the other."""
        return self.report.contrast(first, second)

    def tables(self) -> Mapping[str, Rows]:
        """The tables `ranking`, `features` and `contributions`, each with a row for an action."""
        actions, provenance = self.report.actions, self.report.provenance
        return {
            "ranking": [
                {"action": str(a.id), "rank": a.rank, "input_rank": a.input_rank, "score": a.score}
                | {"moved_by": "; ".join(move.label for move in a.own_moves)}
                | ({"found_by": ", ".join(provenance.sources_of(a.id))} if provenance else {})
                for a in actions
            ],
            "features": [{"<action>": str(action.id), **action.features} for action in actions],
            "contributions": [{"<action>": str(action.id), **action.contributions} for action in actions],
        }

    def plots(self) -> Mapping[str, str]:
        """The largest contributions to the first action's score."""
        first = self.report.actions[0]
        largest = dict(sorted(first.contributions.items(), key=lambda item: abs(item[1]))[-_PLOTTED:])

        def draw(axes: Any) -> None:
            colours = ["#1a7f37" if share > 0 else "#cf222e" for share in largest.values()]
            axes.barh(
                range(len(largest)), list(largest.values()), color=colours, tick_label=list(map(wrapped, largest))
            )
            axes.set(xlabel=f"contribution to the score of {first.id}")

        return (
            {"The first action's largest contributions": data_url(svg(draw, 1 + 0.3 * len(largest)))} if largest else {}
        )

    def __repr__(self) -> str:
        report = self.report
        return f"Request {report.id}, ranked by package {report.parameters}. {report.replay or ''}".strip()


def explain(
    algorithm: Reference,
    data: Source | None = None,
    parameters: Package | str | os.PathLike[str] | None = None,
    *,
    id: Id | None = None,
    request: Mapping[str, Any] | None = None,
) -> ExplanationResult:
    """Explain one request: each action's features, their SHAP contributions, and what the rules did to it.

    The request is the one of `data` that has this `id`, or its first, or else is given as `request`. A collected one
    is replayed with the package that answered it, unless `parameters` names another.

    >>> request = {"id": 1, "actions": [{"id": "a", "relevance": 0.1}, {"id": "b", "relevance": 0.9}]}
    >>> explain("algorithm.py", parameters="shop.zip", request=request).why("a", "b").reasons[0].feature
    'relevance'
    """
    with ExitStack() as stack:
        paths = []
        if request is not None:
            paths.append(Path(stack.enter_context(tempfile.TemporaryDirectory()), "request"))
            paths[0].write_bytes(msgspec.json.encode(request, enc_hook=_plain))
        if data is not None:
            paths.append(stack.enter_context(local_copy(stack.enter_context(as_data(data, no_progress)))))
        if not paths:
            raise BadArgument("data", "give a log, or else a request")
        package = parameters if isinstance(parameters, Package | None) else Package(Path(parameters))
        return explain_logged(load_algorithm(algorithm), Log(*paths), id, package, Settings.resolve)


def explain_logged(
    algorithm: Algorithm, log: Log, request_id: Id | None, given: Package | None, settings: Callable[[], Settings]
) -> ExplanationResult:
    """Explain a log's request. With no package, the one that answered it comes from the store of the `settings`."""
    entry = explanation.find_entry(log, None if request_id is None else str(request_id))
    logged = ExampleReader(None)(entry).example
    for table in logged.lost_rows:
        log_warning(
            f"the history of live table {table!r} has a gap: Kafka compacted rows that this request read before "
            "`collect` ran, so it is explained with older ones"
        )
    if not (given or logged.parameters):
        raise BadArgument("parameters", f"no package answered request {entry.id!r}, so name one")
    package = given or Stores(settings()).source.open(logged.parameters or "")
    is_replay = (package.id, logged.status) == (logged.parameters, "ok")
    with tempfile.TemporaryDirectory() as folder:
        # A replay is there to find what changed, so it runs code that a worker would refuse.
        bound = (
            with_histories(load_package(algorithm, package), log, Path(folder), packaged=False)
            if is_replay
            else load_for_log(algorithm, package, log, Path(folder))
        )
        return ExplanationResult(explanation.explain(bound, entry, logged_audit(log, entry) if is_replay else None))


def _plain(value: Any) -> Any:
    """A value of NumPy's or pandas' as Python's own."""
    for method in ("to_pydatetime", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise BadArgument("request", f"it holds a {type(value).__name__}, which no request can")
