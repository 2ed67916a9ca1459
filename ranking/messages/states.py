"""The record of what an algorithm should serve: its published package, and its experiment."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

PackageId = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
BUCKETS, CONTROL = 10_000, "control"


class Variant(Struct, frozen=True):
    """One arm of an experiment: a package, and the units that get it."""

    name: str
    algorithm: str
    version: str
    parameters: PackageId
    buckets: tuple[tuple[int, int], ...] = ()
    """Ranges of the `BUCKETS` that units are hashed into, in the order in which it got them."""
    shadow: bool = False

    @property
    def percent(self) -> float:
        """Its share of the units."""
        return sum(high - low for low, high in self.buckets) * 100 / BUCKETS


class Experiment(Struct, frozen=True):
    """The variants that run beside an algorithm's published package."""

    name: str
    by: str
    """The shared field that names the unit of assignment."""
    variants: tuple[Variant, ...]


FieldPath = Annotated[str, Meta(pattern=r'^[^."\\\x00-\x1f]{1,100}(\.[^."\\\x00-\x1f]{1,100}){0,3}\Z')]


class Takeover(Struct, frozen=True):
    """How one version came to serve in place of another, which a rollback undoes."""

    former_version: str
    parameters: PackageId
    """The package that it began with."""


class DesiredState(Struct, frozen=True):
    """All that one algorithm version should serve. `parameters` is `None` when that is nothing."""

    algorithm: str
    version: str
    parameters: PackageId | None
    previous: tuple[PackageId, ...] = ()
    variants: Annotated[tuple[Variant, ...], Meta(max_length=20)] = ()
    experiment: str = ""
    by: FieldPath = "user"
    precedence: int = 0
    """Of the versions that a worker has, the one with the greatest serves. Among equals, its first does."""
    takeover: Takeover | None = None

    @property
    def running(self) -> Experiment | None:
        """The experiment that should be running, if there is one."""
        return Experiment(self.experiment, self.by, self.variants) if self.variants and self.parameters else None

    @property
    def wanted(self) -> set[str]:
        """The packages that should serve: the published one and the variants'."""
        return {self.parameters, *(variant.parameters for variant in self.variants)} if self.parameters else set()

    @property
    def packages(self) -> tuple[str, ...]:
        """The published package and the earlier ones, in the order in which a starting worker tries them."""
        return (self.parameters, *self.previous) if self.parameters else ()


def leading(states: Sequence[DesiredState]) -> DesiredState:
    """The state that serves, among those of one algorithm's versions in a worker's order."""
    return max(states, key=lambda state: state.precedence if state.parameters else -1)
