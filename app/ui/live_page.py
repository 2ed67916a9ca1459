"""The page of a running stack: its traffic, workers, packages and experiments."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from rankstream.features.errors import RankstreamError
from rankstream.models.packages.manifest import Manifest
from rankstream.stream.telemetry.traffic import Traffic
from rankstream.stream.tools.status import Status, StatusReader
from rankstream.ui.package_index import PackageIndex

_LISTED = 30


class Release(NamedTuple):
    """One package, with what the workers say of it."""

    id: str
    algorithm: str
    version: str
    published_ms: int | None
    """The last time that it was, if the topic still has that event."""
    manifest: Manifest | None = None
    workers: int = 0
    refusals: dict[str, list[str]] = {}  # noqa: RUF012
    """The workers, by their reason."""


class Live:
    """A reader of a running stack's status, for the page."""

    def __init__(self, status_reader: StatusReader, packages: PackageIndex) -> None:
        self._status_reader, self._packages = status_reader, packages
        self.package_ids: list[str] = []
        """The packages of the last reading, with the published ones first."""
        self.read()

    def read(self) -> dict[str, Any]:
        """The page's data now."""
        status = self._status_reader.read()
        releases = list(self._releases(status))
        published = (entry.parameters for entry in status.published)
        self.package_ids = list(dict.fromkeys([*published, *(release.id for release in releases if release.manifest)]))
        traffic = Traffic.total(worker.traffic for worker in status.workers)
        on_trial = {
            variant.parameters
            for entry in status.published
            if entry.experiment
            for variant in entry.experiment.variants
        }
        return {"status": status, "traffic": traffic, "releases": releases, "on_trial": on_trial}

    def _releases(self, status: Status) -> Iterator[Release]:
        """The latest first."""
        serving = [(worker.worker, entry) for worker in status.workers for entry in worker.serving]
        for release in self._named()[:_LISTED]:
            manifest, refusals = None, defaultdict(list)
            with suppress(RankstreamError):
                manifest = self._packages.manifest(release.id)
            for worker, entry in serving:
                for refusal in entry.refusals:
                    if refusal.parameters == release.id != entry.parameters:
                        refusals[refusal.reason].append(worker)
            workers = sum(entry.parameters == release.id for _, entry in serving)
            yield release._replace(manifest=manifest, workers=workers, refusals=dict(refusals))

    def _named(self) -> list[Release]:
        found: dict[str, Release] = {}
        active: dict[tuple[str, str], set[str]] = {}
        for time_ms, state in self._status_reader.states.history:
            for package in reversed(state.previous):
                found.setdefault(package, Release(package, state.algorithm, state.version, None))
            by_id = {
                variant.parameters: Release(variant.parameters, variant.algorithm, variant.version, time_ms)
                for variant in state.variants
            }
            if state.parameters:
                by_id[state.parameters] = Release(state.parameters, state.algorithm, state.version, time_ms)
            for package in (
                package for package in by_id if package not in active.get((state.algorithm, state.version), ())
            ):
                found.pop(package, None)
                found[package] = by_id[package]
            active[state.algorithm, state.version] = set(by_id)
        return list(found.values())[::-1]
