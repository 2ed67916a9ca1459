"""What a worker serves now: each algorithm's package, and its experiment."""

from collections.abc import Sequence
from typing import NamedTuple

from rankstream.models.wire.messages import Experiment, Record
from rankstream.stream.pool.executor import Task
from rankstream.stream.pool.main import Work


class Deployment(NamedTuple):
    active: dict[str, str]
    experiments: dict[str, Experiment]

    @property
    def packages(self) -> list[tuple[str, str]]:
        """Each after its algorithm."""
        variants = ((one.algorithm, one.parameters) for own in self.experiments.values() for one in own.variants)
        return list(dict.fromkeys([*self.active.items(), *variants]))

    @property
    def ids(self) -> list[str]:
        return [package_id for _, package_id in self.packages]

    @property
    def has_shadows(self) -> bool:
        return any(one.shadow and one.buckets for own in self.experiments.values() for one in own.variants)

    def changed(self, algorithm: str, package_id: str | None, experiment: Experiment | None = None) -> "Deployment":
        active = {name: own for name, own in (self.active | {algorithm: package_id}).items() if own}
        return Deployment(
            active, {name: own for name, own in (self.experiments | {algorithm: experiment}).items() if own}
        )

    def work(self, records: Sequence[Record], task: Task) -> Work:
        return Work(list(records), self.active, self.experiments, task)
