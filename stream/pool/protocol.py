"""The messages between the supervisor and a pool process. Each is a length and then MessagePack."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations, starmap
from typing import Any, Literal, NamedTuple

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.features.runtime.stats import BatchStats
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.loader import Code, load_together
from rankstream.ranking.algorithms.versions import check_shared_counters
from rankstream.ranking.experiments import Assigner
from rankstream.ranking.formats.schemas.catalog import Catalog
from rankstream.ranking.formats.schemas.schema import Definition
from rankstream.ranking.messages.problems import problem
from rankstream.ranking.messages.responses import Answer, Record
from rankstream.ranking.messages.states import Experiment
from rankstream.ranking.pipeline.binding import BoundProgram
from rankstream.ranking.pipeline.drift import Histograms
from rankstream.ranking.pipeline.routes import MAX_AUDIT_BYTES, ActiveExperiment, Routes
from rankstream.stream.settings import Settings
from rankstream.stream.telemetry.logs import LogFormat


class ProcessConfig(msgspec.Struct, frozen=True):
    """All that a pool process needs in order to start. The code is a snapshot, so a later process runs the same."""

    codes: tuple[Code, ...]
    settings: Settings
    audit_rate: float = 1.0
    cache_mb: float = 256
    timeout_ms: float | None = None
    log_format: LogFormat = "text"
    max_audit_bytes: int = MAX_AUDIT_BYTES
    from_redis: bool = True
    """Whether packages are read from Redis, where there is one."""

    def algorithms(self) -> list[Algorithm]:
        """The algorithms, of which some may be versions of one."""
        algorithms = load_together(self.codes)
        for (name, version), count in Counter((one.name, one.version) for one in algorithms).most_common(1):
            if count > 1:
                raise RankstreamError(f"two of the algorithms are {name} version {version}; give one another version")
        for first, second in combinations(algorithms, 2):
            if first.name == second.name:
                check_shared_counters(first, second)
        return algorithms

    def routes(
        self,
        deployment: "Deployment",
        algorithms: Sequence[Algorithm],
        program_of: Callable[[Algorithm, str | None], BoundProgram],
        version_of: Callable[[str], str],
        schemas: Catalog,
    ) -> Routes:
        """The routes of a deployment. `program_of` takes a package's id, and `version_of` gives its version."""

        def program(name: str, package_id: str | None) -> BoundProgram:
            return program_of(code_for(algorithms, name, package_id and version_of(package_id)), package_id)

        experiments = {
            name: ActiveExperiment(
                Assigner(experiment), {v.name: program(v.algorithm, v.parameters) for v in experiment.variants}
            )
            for name, experiment in deployment.experiments.items()
        }
        programs = {one.name: program(one.name, deployment.active.get(one.name)) for one in algorithms}
        with_packages = {bound.algorithm: bound for bound in starmap(program, reversed(deployment.packages))}
        versions = [with_packages.get(algorithm) or program_of(algorithm, None) for algorithm in algorithms]
        return Routes(programs, experiments, self.audit_rate, self.max_audit_bytes, self.timeout_ms, schemas, versions)


def code_for(algorithms: Sequence[Algorithm], name: str, version: str | None) -> Algorithm:
    """An algorithm in this version, or else in its first. It raises `RankstreamError` if none has the name."""
    versions = [algorithm for algorithm in algorithms if algorithm.name == name]
    if not versions:
        raise RankstreamError(f"it is for {name}, which this worker does not serve")
    return next((algorithm for algorithm in versions if algorithm.version == version), versions[0])


class Deployment(NamedTuple):
    """The package and the experiment that each algorithm serves, by the algorithm's name."""

    active: dict[str, str]
    experiments: dict[str, Experiment]
    of_versions: tuple[tuple[str, str, str], ...] = ()
    """The name, the version and the published package of each version of an algorithm that has several.

    One on standby stays loaded, since the keys of its counters may come from its tables.
    """

    @property
    def packages(self) -> list[tuple[str, str]]:
        """Each algorithm's name with a package's id, for all the packages that must be loaded."""
        variants = (
            (variant.algorithm, variant.parameters)
            for experiment in self.experiments.values()
            for variant in experiment.variants
        )
        of_versions = ((name, package_id) for name, _, package_id in self.of_versions)
        return list(dict.fromkeys([*self.active.items(), *variants, *of_versions]))

    @property
    def ids(self) -> list[str]:
        """The ids of those packages."""
        return [package_id for _, package_id in self.packages]

    @property
    def has_shadows(self) -> bool:
        """Whether any shadow variant has units."""
        return any(
            variant.shadow and variant.buckets
            for experiment in self.experiments.values()
            for variant in experiment.variants
        )

    def changed(self, algorithm: str, package_id: str | None, experiment: Experiment | None = None) -> "Deployment":
        """A copy in which one algorithm serves this package and this experiment."""
        active = {name: published for name, published in (self.active | {algorithm: package_id}).items() if published}
        experiments = {name: one for name, one in (self.experiments | {algorithm: experiment}).items() if one}
        return self._replace(active=active, experiments=experiments)

    def with_version(self, algorithm: str, version: str | None, package_id: str | None) -> "Deployment":
        """A copy in which one of an algorithm's several versions has this package. With no version, none has any."""
        others = [entry for entry in self.of_versions if entry[0] != algorithm or version not in (None, entry[1])]
        own = [(algorithm, version, package_id)] if version and package_id else []
        return self._replace(of_versions=(*others, *own))


class Swap(NamedTuple):
    """A change to what one algorithm serves."""

    algorithm: str
    package_id: str | None
    experiment: Experiment | None = None
    version: str | None = None
    """The version, where the worker has several."""
    is_standby: bool = False
    """Whether the packages are only verified, while another version serves."""

    def to_verify(self, now: Deployment) -> list[tuple[str, str]]:
        """The packages that it needs, apart from those that are loaded."""
        needed = now.changed(self.algorithm, self.package_id, self.experiment).packages
        return [entry for entry in needed if entry not in now.packages]

    def applied_to(self, now: Deployment) -> Deployment:
        """The deployment after it."""
        after = now.with_version(self.algorithm, self.version, self.package_id)
        return after if self.is_standby else after.changed(self.algorithm, self.package_id, self.experiment)


class Refusal(msgspec.Struct, frozen=True):
    """The reason that a process does not serve a package."""

    parameters: str
    reason: str
    is_retryable: bool = msgspec.field(default=False, name="passing")
    """Whether the cause is an outage, so that it is worth trying again."""

    @staticmethod
    def because(parameters: str, cause: object, is_retryable: bool = False) -> "Refusal":
        """A refusal whose reason is cut to fit a message."""
        return Refusal(parameters, problem("refused", cause).message, is_retryable)


class Task(msgspec.Struct, frozen=True, array_like=True):
    """What to do with a batch."""

    kind: Literal["rank", "shadow", "predict"] = "rank"
    algorithm: str = ""
    model: str = ""


RANK = Task()


class Reply(msgspec.Struct, array_like=True):
    """A process's answers to a batch."""

    answers: list[Answer]
    stats: BatchStats
    histograms: Sequence[Histograms] = ()
    """Those of earlier batches, which were counted after their replies."""


LENGTH_BYTES = 8


class Prepare(msgspec.Struct, tag=True):
    """An order to load and verify a package."""

    algorithm: str
    parameters: str


class Retain(msgspec.Struct, tag=True):
    """An order to unload all other packages."""

    parameters: list[str]


class Work(msgspec.Struct, array_like=True):
    """A batch, with the deployment that must answer it."""

    records: list[Record]
    deployment: Deployment
    task: Task
    schemas: Sequence[Definition] = ()
    """The schemas that the process has not been sent yet."""


_encoder = msgspec.msgpack.Encoder()


def frame(message: Any, buffer: bytearray) -> bytearray:
    """The buffer, with a message's length and then the message in it."""
    _encoder.encode_into(message, buffer, LENGTH_BYTES)
    buffer[:LENGTH_BYTES] = (len(buffer) - LENGTH_BYTES).to_bytes(LENGTH_BYTES)
    return buffer
