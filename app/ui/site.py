"""What each address shows. A method takes the query, and returns what its template needs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.features.runtime.sources import from_source
from rankstream.offline.data.log import WHOLE
from rankstream.offline.learning.experiment_report import Judging, list_experiments, report_experiment
from rankstream.offline.objectives import Objective, parse_guards
from rankstream.options.spellings import allowed_drops
from rankstream.ranking.algorithms.loader import Code, load_together
from rankstream.ranking.algorithms.model import total_value
from rankstream.ranking.pipeline.binding import rebind
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.settings import Settings
from rankstream.stream.stores.package_store import PackageStore
from rankstream.stream.stores.stores import Stores
from rankstream.stream.tools.status import StatusReader
from rankstream.ui import features_page
from rankstream.ui.live_page import Live
from rankstream.ui.log_source import LogSource
from rankstream.ui.package_index import Choice, Loaded, PackageIndex
from rankstream.ui.request_page import Side, outcomes_of, predictions_of, shown_of, side_of, unknown_field_warnings
from rankstream.ui.request_source import NotFound, RequestRecord, RequestSource
from rankstream.ui.titles import Titles

Query = Mapping[str, str]
PageData = dict[str, Any]

_LOST_ROWS = (
    "The topics no longer have all the rows of {!r} that this request read, so this ranking uses the present ones, and "
    "its causes may not be those of then. For the rows of then, open the request from a collected log (--data)."
)
_UNREAD_ROWS = "This ranking needs rows of {!r} that the request has no record of, so it uses the present ones."


@contextmanager
def open_site(
    algorithms: Sequence[str],
    files: Sequence[Path],
    data: Path | None,
    titles: Sequence[str],
    settings: Settings,
    live: bool,
) -> Iterator["Site"]:
    """The site of these algorithms. Without `live`, it uses only the package store of `settings`."""
    with ExitStack() as stack:
        if data and not data.exists():
            raise NotFound(f"there is no {data}")
        stores, log = Stores(settings), LogSource(data)
        package_stores: list[PackageStore] = [stores.source, *([stores.cache] if live and stores.cache else [])]
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="rankstream-")))
        loaded = dict(zip(algorithms, load_together(list(map(Code.of, algorithms))), strict=True))
        packages = PackageIndex(loaded, files, package_stores, log, stores if live and stores.cache else None, folder)
        # A connection for each page, so that the site starts without Kafka, and follows one that was made anew.
        source, watched = RequestSource(log, partial(Kafka, settings) if live else None), None
        if live:
            watched = Live(stack.enter_context(closing(StatusReader(settings, stores))), stores, packages)
            watched.read()
        yield Site(packages, source, Titles(titles, data), watched, log)


class Site:
    """The pages, each as a method."""

    def __init__(
        self, packages: PackageIndex, source: RequestSource, titles: Titles, live: Live | None, log: LogSource
    ):
        self.source, self.live, self.log = source, live, log
        self._packages, self._titles = packages, titles

    def overview(self, query: Query) -> PageData:
        """The data of the first page."""
        assert self.live
        return self.live.read()

    def requests(self, query: Query) -> PageData:
        """The data of the list of requests."""
        try:
            answered, trouble = self.source.answered(), None
        except Unavailable as error:
            answered, trouble = [], str(error)
        return {"answered": answered, "logged": self.source.logged(), "trouble": trouble}

    def request(self, query: Query) -> PageData:
        """The data of one request's page. Whatever goes wrong with ranking it, the request is there to edit."""
        draft = self.source.draft(query["draft"]) if "draft" in query else None
        original = self._original(query)
        case = None if draft is not None else original
        notes = [*self._packages.reopen_files(), *(case.notes if case else ())]
        page: PageData = {"text": case.text if case else draft, "case": case, "notes": notes, "record": {}}
        page |= {"choices": [], "sides": [], "predictions": [], "chosen": [], "outcomes": {}, "shown": {}}
        try:
            case = case or RequestRecord.edited(draft or "")
            answer = (original or case).record
            choices = self._choices(answer.get("parameters"), case.record.get("algorithm"))
            page |= {"record": case.record, "choices": choices}
            x, y = query.get("x"), query.get("y")
            page["chosen"] = list(filter(None, (self._chosen(query, choices), query.get("versus"))))
            for number, key in enumerate(page["chosen"]):
                loaded = self._packages.load(key, bool(original and original.from_log))
                page["chosen"][number] = loaded.choice.key
                if not loaded.bound.program.terms:
                    page["predictions"] = predictions_of(case, loaded.bound)
                    continue
                side = self._side(case, original, loaded, x, y)
                page["sides"].append(side)
                x, y = str(side.chosen.id), side.rival
            return page | {"outcomes": outcomes_of(case), "shown": shown_of(case), "trouble": None}
        except RankstreamError as error:
            return page | {"trouble": str(error)}

    def _original(self, query: Query) -> RequestRecord | None:
        """The request as it was sent. An edit needs none, as where the user has written all of it."""
        if "draft" not in query:
            return self.source.find(query)
        with suppress(NotFound):
            return self.source.find(query) if "id" in query else None
        return None

    def _side(
        self, case: RequestRecord, original: RequestRecord | None, loaded: Loaded, x: str | None, y: str | None
    ) -> Side:
        """One package's side, with the live rows that the original request read."""
        recorded = original and self.source.recorded_rows(original, loaded.bound)
        if recorded:
            sources = from_source(recorded, loaded.bound.algorithm.live_tables)
            loaded = loaded._replace(bound=rebind(loaded.bound, sources))
        side = side_of(case, loaded, self._titles, x, y)
        if case is not original:
            side.warnings.extend(unknown_field_warnings(case, loaded.bound))
        if recorded:
            side.warnings.extend(map(_LOST_ROWS.format, sorted(recorded.uncovered & recorded.lost)))
        if recorded and not case.record.get("degraded"):
            side.warnings.extend(map(_UNREAD_ROWS.format, sorted(recorded.uncovered - recorded.lost)))
        return side

    def features(self, query: Query) -> PageData:
        """The data of the features' page."""
        notices = self._packages.reopen_files()
        choices = self._choices()
        if not choices and self._packages.algorithms:
            page = features_page.of_code(next(iter(self._packages.algorithms.values())))
            return page | {"choices": choices, "package": None, "warnings": []}
        key, (sample, from_log) = self._chosen(query, choices), self.source.sample()
        bound, warnings, choice = self._packages.load(key, from_log)
        page = features_page.of_package(bound, sample, self.live.drift.get(choice.package_id, {}) if self.live else {})
        return page | {"choices": choices, "package": choice.key, "warnings": [*notices, *warnings]}

    def experiment(self, query: Query) -> PageData:
        """The data of an experiment's report, by default the latest one's."""
        log = self.log.open()
        if not log:
            raise NotFound("an experiment's report needs examples from `rankstream collect`, in the folder --data")
        listed = list_experiments(log)
        chosen = next((entry for entry in listed if query.get("name") in (None, entry.name)), None)
        codes = (code for code in self._packages.algorithms.values() if chosen and code.name == chosen.algorithm)
        judge = next(codes, None)
        judging = Judging(
            judge.reward if judge else total_value,
            Objective.parse(query["objective"]) if query.get("objective") else None,
            _guards(query.get("guards", "")),
        )
        report = report_experiment(log, WHOLE, judging, query.get("name"))
        return {"report": report, "rewarded_by": judge, "listed": listed}

    def _choices(self, answered_by: object = None, algorithm: object = None) -> list[Choice]:
        """The likeliest first."""
        ids = [answered_by, *self._packages.files, *(self.live.package_ids if self.live else ())]
        known = dict.fromkeys(package_id for package_id in ids if isinstance(package_id, str))
        found = (choice for package_id in known for choice in self._packages.choices(package_id))
        return sorted(found, key=lambda c: (c.package_id != answered_by, c.manifest.algorithm != algorithm))

    def _chosen(self, query: Query, choices: Sequence[Choice]) -> str:
        package = query.get("package") or next((choice.key for choice in choices), None)
        if package:
            return package
        raise NotFound(
            "there is no package to rank with: give the algorithm's file as ALGO, "
            "and publish a package of its version or give one with --parameters"
        )


def _guards(text: str) -> dict[Objective, float]:
    """The guards that were typed, with commas between them, as `--guard` takes each."""
    try:
        return parse_guards(allowed_drops([entry.strip() for entry in text.split(",") if entry.strip()]))
    except ValueError as error:
        raise RankstreamError(f"the guards cannot be read: {error}") from None
