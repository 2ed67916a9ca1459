"""What each worker tells publishers and `status`. A heartbeat also carries the worker's verdicts."""

from collections.abc import Iterable, Set

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.models.stores.package_store import ServingStore, read_notes
from rankstream.models.wire.messages import DesiredState, Experiment, Variant
from rankstream.stream.deployment.state_log import Event
from rankstream.stream.pool.protocol import Refusal
from rankstream.stream.telemetry.live import ViewStatus
from rankstream.stream.telemetry.traffic import Traffic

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


def read_heartbeats(store: ServingStore) -> list[Heartbeat]:
    """The heartbeats of the live workers, by name."""
    return sorted(read_notes(store.heartbeats(), Heartbeat), key=lambda heartbeat: heartbeat.worker)


def check_group(others: Iterable[Heartbeat], group: str, algorithms: Set[str]) -> None:
    """Refuse a group whose workers serve none of these algorithms. A rollout may still add an algorithm."""
    for other in others:
        names = [entry.algorithm for entry in other.serving]
        if other.group == group and other.partitions and algorithms.isdisjoint(names):
            raise RankstreamError(
                f"worker {other.worker} serves {', '.join(names)} in the group {group}, and would share its requests "
                "with this one; stop it, serve both algorithms from each worker, or use another --prefix"
            )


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
