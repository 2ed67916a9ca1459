"""What each address shows. A method takes the query, and returns what its template needs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rankstream.features.errors import RankstreamError
from rankstream.models.algorithms.loader import Code, load_together
from rankstream.models.algorithms.model import total_value
from rankstream.models.packages.manifest import Manifest
from rankstream.models.stores.package_store import PackageStore
from rankstream.offline.data.log import WHOLE, Log
from rankstream.offline.learning.experiment_report import report_experiment
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.settings import Settings
from rankstream.stream.stores import Stores
from rankstream.stream.tools.status import StatusReader
from rankstream.ui import features_page
from rankstream.ui.live_page import Live
from rankstream.ui.package_index import PackageIndex
from rankstream.ui.request_page import outcomes_of, predictions_of, side_of
from rankstream.ui.request_source import NotFound, RequestRecord, RequestSource
from rankstream.ui.titles import Titles

Query = Mapping[str, str]
PageData = dict[str, Any]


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
        stores, kafka = Stores(settings), Kafka(settings) if live else None
        package_stores: list[PackageStore] = [stores.source, *([stores.cache] if live and stores.cache else [])]
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="rankstream-")))
        redis = stores if live and stores.cache else None
        packages = PackageIndex(
            load_together(list(map(Code.of, algorithms))), files, package_stores, data, redis, folder
        )
        watched = Live(stack.enter_context(closing(StatusReader(kafka, stores))), packages) if kafka else None
        yield Site(packages, RequestSource(data, kafka), Titles(titles, data), watched, data)


class Site:
    """The pages, each as a method."""

    def __init__(
        self, packages: PackageIndex, source: RequestSource, titles: Titles, live: Live | None, data: Path | None
    ):
        self.source, self.live, self.data = source, live, data
        self._packages, self._titles = packages, titles

    def overview(self, query: Query) -> PageData:
        """The data of the first page."""
        assert self.live
        return self.live.read()

    def requests(self, query: Query) -> PageData:
        """The data of the list of requests."""
        return {"answered": self.source.answered(), "logged": self.source.logged()}

    def request(self, query: Query) -> PageData:
        """The data of one request's page. Whatever goes wrong with ranking it, the request is there to edit."""
        draft = self.source.draft(query["draft"]) if "draft" in query else None
        case = None if draft is not None else self.source.find(query.get("id", ""), "log" in query)
        page: PageData = {"text": case.text if case else draft, "record": {}, "choices": {}}
        page |= {"sides": [], "predictions": []}
        try:
            case = case or RequestRecord.edited(draft or "")
            choices = self._choices(case.record.get("parameters"), case.record.get("algorithm"))
            page |= {"record": case.record, "choices": choices}
            x, y = query.get("x"), query.get("y")
            for package in filter(None, (self._chosen(query, choices), query.get("versus"))):
                loaded = self._packages.load(package, case.from_log or "log" in query)
                if not loaded.context.terms:
                    page["predictions"] = predictions_of(case, loaded.context)
                    continue
                page["sides"].append(side := side_of(case, loaded, self._titles, x, y))
                x, y = str(side.chosen.id), side.rival
            return page | {"outcomes": outcomes_of(case), "trouble": None}
        except RankstreamError as error:
            return page | {"outcomes": {}, "trouble": str(error)}

    def features(self, query: Query) -> PageData:
        """The data of the features' page."""
        choices = self._choices()
        if not choices and self._packages.algorithms:
            return features_page.of_code(self._packages.algorithms[0]) | {
                "choices": choices,
                "package": None,
                "warnings": [],
            }
        package, (sample, from_log) = self._chosen(query, choices), self.source.sample()
        context, warnings = self._packages.load(package, from_log)
        return features_page.of_package(context, sample) | {
            "choices": choices,
            "package": package,
            "warnings": warnings,
        }

    def experiment(self, query: Query) -> PageData:
        """The data of an experiment's report."""
        if not self.data:
            raise NotFound("an experiment's report needs the collected log: give --data")
        named = [
            algorithm for algorithm in self._packages.algorithms if query.get("algorithm") in (None, algorithm.name)
        ]
        reward = named[0].reward if named else total_value
        report = report_experiment(Log(self.data), WHOLE, reward, query.get("name"))
        return {"report": report, "rewarded_by": named[0] if named else None}

    def _choices(self, answered_by: object = None, algorithm: object = None) -> dict[str, Manifest]:
        """The likeliest first."""
        ids = [answered_by, *self._packages.files, *(self.live.package_ids if self.live else ())]
        found = {
            package_id: self._packages.manifest(package_id)
            for package_id in ids
            if isinstance(package_id, str) and self._packages.has(package_id)
        }
        return dict(sorted(found.items(), key=lambda item: (item[0] != answered_by, item[1].algorithm != algorithm)))

    def _chosen(self, query: Query, choices: Mapping[str, Manifest]) -> str:
        if package := query.get("package") or next(iter(choices), None):
            return package
        raise NotFound(
            "there is no package to rank with: give the algorithm's file as ALGO, "
            "and publish a package of its version or give one with --parameters"
        )
