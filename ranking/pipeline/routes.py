"""What a process serves: each algorithm's program and experiment, and the settings that hold for all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.experiments import Assigner
from rankstream.ranking.formats.schemas.catalog import Catalog
from rankstream.ranking.pipeline.binding import BoundProgram

MAX_AUDIT_BYTES = 900_000
"""The default size of an audit's parts, which is under Kafka's default limit of 1 MB a message."""


class ActiveExperiment(NamedTuple):
    """An experiment that is running, with the program of each variant by its name."""

    assigner: Assigner
    programs: Mapping[str, BoundProgram]


@dataclass(frozen=True)
class Routes:
    """The programs that requests are routed among, by the name of the algorithm."""

    programs: Mapping[str, BoundProgram]
    experiments: Mapping[str, ActiveExperiment] = field(default_factory=dict)
    audit_rate: float = 1.0
    max_audit_bytes: int = MAX_AUDIT_BYTES
    timeout_ms: float | None = None
    schemas: Catalog = field(default_factory=Catalog)
    versions: Sequence[BoundProgram] = ()
    """A program of every version that the worker has, whether it serves or not."""

    @cached_property
    def sole_program(self) -> BoundProgram | None:
        """The program, if there is only one."""
        return next(iter(self.programs.values())) if len(self.programs) == 1 else None

    def other_versions(self, algorithm: Algorithm) -> list[BoundProgram]:
        """The programs of an algorithm's other versions."""
        alike = (bound for bound in self.versions if bound.algorithm.name == algorithm.name)
        return [bound for bound in alike if bound.algorithm is not algorithm]

    @cached_property
    def reports_responses(self) -> bool:
        """Whether counters hear of each response. Those of all algorithms count, if those of one do."""
        return any(bound.algorithm.needs_responses for bound in (*self.programs.values(), *self.versions))
