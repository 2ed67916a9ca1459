"""What each worker tells publishers and `status`. A heartbeat also carries the worker's verdicts."""

import math
from collections.abc import Iterable, Set

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.ranking.messages.states import DesiredState, Experiment, Variant
from rankstream.stream.deployment.state_log import Event
from rankstream.stream.live.counter_writer import SilentWorkers
from rankstream.stream.pool.protocol import Refusal
from rankstream.stream.stores.package_store import ServingStore, read_notes
from rankstream.stream.telemetry.live import ViewStatus
from rankstream.stream.telemetry.traffic import Cause, Traffic

INTERVAL_S = 1.0
TTL_S = 10.0
_EARLIER_REFUSALS = 9


class Serving(msgspec.Struct, frozen=True):
    """What one worker serves for one algorithm, and what it has refused."""

    algorithm: str
    version: str
    parameters: str | None = None
    offset: int = -1
    """The offset of the last event that the worker has acted on, by swapping or by refusing."""
    refusal: Refusal | None = None
    """The latest refusal."""
    experiment: Experiment | None = None
    earlier_refusals: tuple[Refusal, ...] = ()
    store_trouble: str | None = None
    """The reason that the worker could not put its packages back into Redis, if that lost them."""
    is_standby: bool = False
    """Whether the worker has only verified these packages, and serves another version of the algorithm."""

    @property
    def refusals(self) -> tuple[Refusal, ...]:
        """All its refusals, the latest first."""
        return (self.refusal, *self.earlier_refusals) if self.refusal else ()

    def refusing(self, refusal: Refusal) -> "Serving":
        """A copy that has this as its latest refusal."""
        earlier = tuple(other for other in self.refusals if other.parameters != refusal.parameters)
        return msgspec.structs.replace(self, refusal=refusal, earlier_refusals=earlier[:_EARLIER_REFUSALS])

    def accepting(self, package_id: str | None) -> "Serving":
        """A copy that has forgotten any refusal of this package."""
        others = tuple(refusal for refusal in self.refusals if refusal.parameters != package_id)
        return msgspec.structs.replace(self, refusal=next(iter(others), None), earlier_refusals=others[1:])

    def follows(self, state: DesiredState) -> bool:
        """Whether the worker serves what a state asks for."""
        return (self.parameters, self.experiment) == (state.parameters, state.running)

    def has_judged(self, event: Event) -> bool:
        """Whether it has swapped or refused. An offset alone could be one from before the topic was emptied."""
        refuses = self.refusal is not None and self.refusal.parameters in event.state.wanted
        return self.offset == event.offset and (self.follows(event.state) or refuses)


class Heartbeat(msgspec.Struct, frozen=True):
    """One worker's report on itself."""

    worker: str
    group: str
    ready: bool
    partitions: list[int]
    serving: list[Serving]
    trouble: str | None = None
    traffic: Traffic = Traffic()
    lag: int | None = None
    """The lag of its partitions, which `status` asks the brokers for."""
    live: list[ViewStatus] = []
    drift: dict[str, dict[str, float]] = {}
    """The distance of each feature from its training, by package."""
    reports_responses: bool = True
    """Whether it tells the counters of each response."""
    causes: list[Cause] = []

    def role_of(self, entry: Serving) -> str:
        """What the worker does with one of its versions, in a word or two."""
        variants = (variant for other in self.serving if other.experiment for variant in other.experiment.variants)
        is_tried = any((variant.algorithm, variant.version) == (entry.algorithm, entry.version) for variant in variants)
        return "ready" if not entry.is_standby else "variant" if is_tried else "standby"


def read_heartbeats(store: ServingStore) -> list[Heartbeat]:
    """The heartbeats of the live workers, by name."""
    return sorted(read_notes(store.heartbeats(), Heartbeat), key=lambda heartbeat: heartbeat.worker)


def check_group(others: Iterable[Heartbeat], group: str, algorithms: Set[str]) -> None:
    """Refuse a group in which no worker serves any of these algorithms. A rollout may still add or remove one."""
    members = [other for other in others if other.group == group]
    if any(entry.algorithm in algorithms for member in members for entry in member.serving):
        return
    for member in (member for member in members if member.partitions):
        names = ", ".join(entry.algorithm for entry in member.serving)
        raise RankstreamError(
            f"worker {member.worker} serves {names} in the group {group}, and would share its requests with this "
            "one; stop it, serve both algorithms from each worker, or use another --prefix"
        )


def partitions_by_algorithm(workers: Iterable[Heartbeat], group: str) -> dict[str, list[int]]:
    """The algorithms that the workers of a group serve, each with the partitions of those workers.

    A worker that is still starting, or cannot start, serves none.
    """
    partitions: dict[str, list[int]] = {}
    for worker in (worker for worker in workers if worker.group == group and (worker.ready or worker.partitions)):
        for entry in worker.serving:
            partitions.setdefault(entry.algorithm, []).extend(worker.partitions)
    return partitions


class SilentWorkerWatch:
    """The watch for workers that report no responses, and for whether they answer requests."""

    def __init__(self, store: ServingStore) -> None:
        self._store = store
        self._answered: dict[str, float] = {}

    def __call__(self) -> SilentWorkers:
        silent = [
            worker
            for worker in read_heartbeats(self._store)
            if not worker.reports_responses and worker.traffic.answered
        ]
        answered = {worker.worker: worker.traffic.answered[-1][1] for worker in silent}
        answering = [
            worker for worker in silent if answered[worker.worker] > self._answered.get(worker.worker, math.inf)
        ]
        self._answered = answered
        return SilentWorkers(_algorithms_of(silent), _algorithms_of(answering))


def _algorithms_of(workers: Iterable[Heartbeat]) -> frozenset[str]:
    return frozenset(entry.algorithm for worker in workers for entry in worker.serving)


def needed_packages(events: Iterable[Event], store: ServingStore) -> set[str]:
    """The ids of the packages that a state or a heartbeat names."""
    states = [event.state for event in events]
    served = [entry for heartbeat in read_heartbeats(store) for entry in heartbeat.serving]
    experiments = filter(None, [*(state.running for state in states), *(entry.experiment for entry in served)])
    named: list[Serving | Variant] = [
        *served,
        *(variant for experiment in experiments for variant in experiment.variants),
    ]
    return {package for state in states for package in state.packages} | {
        entry.parameters for entry in named if entry.parameters
    }
