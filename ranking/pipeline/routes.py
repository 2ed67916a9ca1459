"""What a process serves: each algorithm's context and experiment, and the settings that hold for all."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from rankstream.ranking.experiments import Assigner
from rankstream.ranking.formats.schemas.catalog import Catalog
from rankstream.ranking.pipeline.context import Context

MAX_AUDIT_BYTES = 900_000
"""The default size of an audit's parts, which is under Kafka's default limit of 1 MB a message."""


class ActiveExperiment(NamedTuple):
    """An experiment that is running, with the context of each variant by its name."""

    assigner: Assigner
    contexts: Mapping[str, Context]


@dataclass(frozen=True)
class Routes:
    """The contexts that requests are routed among, by the name of the algorithm."""

    contexts: Mapping[str, Context]
    experiments: Mapping[str, ActiveExperiment] = field(default_factory=dict)
    audit_rate: float = 1.0
    max_audit_bytes: int = MAX_AUDIT_BYTES
    timeout_ms: float | None = None
    schemas: Catalog = field(default_factory=Catalog)

    @cached_property
    def sole_context(self) -> Context | None:
        """The context, if there is only one."""
        return next(iter(self.contexts.values())) if len(self.contexts) == 1 else None

    @cached_property
    def reports_responses(self) -> bool:
        """Whether counters hear of each response. Those of all algorithms count, if those of one do."""
        return any(context.algorithm.needs_responses for context in self.contexts.values())
