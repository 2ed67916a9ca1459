"""What an experiment's variants earned, from the collected log."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from rankstream.features.columns.layouts import Vocabulary
from rankstream.features.columns.types import Array, Floats, Index
from rankstream.features.errors import suggest
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Log, Span
from rankstream.offline.data.logged import ExampleReader
from rankstream.offline.data.shown import rewards
from rankstream.offline.data.visitors import unit_of
from rankstream.offline.intervals import Estimate, Verdict, verdict_of
from rankstream.offline.learning.confidence_sequences import (
    Observations,
    difference_sequence,
    mean_sequence,
    split_p_value,
)
from rankstream.offline.objectives import Objective
from rankstream.ranking.algorithms.model import Reward, total_value
from rankstream.ranking.messages.requests import Split
from rankstream.ranking.messages.states import CONTROL

SPLIT_ALARM = 0.001


class Arm(Struct):
    """The figures of one variant in one phase."""

    variant: str
    percent: float
    packages: list[str]
    """The one that it had in this phase, or none if it answered no request."""
    units: int
    requests: int
    degraded: int
    reward: Estimate | None
    """The mean for a request."""
    difference: Estimate | None
    """The difference from the control."""


class Phase(Struct):
    """A time in which the split and the packages stayed the same. Arms are compared only within one."""

    first: str
    last: str
    arms: list[Arm]
    split_p_value: float
    """The p-value of the units' numbers against the percents."""
    units_in_two_variants: int
    split_is_sound: bool


class Effect(Struct):
    """A variant's difference from the control in one reward for a request, pooled over the phases."""

    reward: str
    difference: Estimate | None
    verdict: Verdict | None
    """There is none where a split is unsound."""


class Finding(Struct):
    """The verdict on one variant."""

    variant: str
    verdict: Verdict | None
    """That on the main reward, or `worse` if a guard is broken."""
    effects: list[Effect]
    """The effect on the main reward, and then on each guard."""
    broken_guards: list[str]

    @property
    def sentence(self) -> str:
        """The verdict, as the command and the page both give it."""
        if self.verdict is None:
            return f"There is no verdict on {self.variant}, because a split is unsound."
        cause = f", because it loses in {' and '.join(self.broken_guards)}" if self.broken_guards else ""
        return f"The verdict on {self.variant} is: {self.verdict}{cause}."


class ExperimentReport(Struct):
    """The verdicts of an experiment, and its figures phase by phase."""

    name: str
    by: str
    findings: list[Finding]
    phases: list[Phase]

    @property
    def is_sound(self) -> bool:
        """Whether the split of every phase is."""
        return all(phase.split_is_sound for phase in self.phases)

    @property
    def has_passed(self) -> bool:
        """Whether it is sound, and no variant breaks a guard."""
        return self.is_sound and not any(finding.broken_guards for finding in self.findings)


class Listed(Struct):
    """An experiment that a log has examples of."""

    name: str
    first_ms: int
    algorithm: str | None = None
    """The algorithm of its control, whose reward judges every variant."""


def list_experiments(log: Log) -> list[Listed]:
    """The experiments of a log, the latest first."""
    found: dict[str, Listed] = {}
    for logged in map(ExampleReader(None), log.entries(failures=True)):
        split = logged.example.experiment
        if split:
            listed = found.setdefault(split.name, Listed(split.name, logged.clock))
            listed.first_ms = min(listed.first_ms, logged.clock)
            listed.algorithm = logged.example.algorithm if logged.example.variant == CONTROL else listed.algorithm
    return sorted(found.values(), key=lambda listed: -listed.first_ms)


class Judging(NamedTuple):
    """What an experiment is judged by."""

    reward: Reward = total_value
    objective: Objective | None = None
    """The event that decides in place of the reward."""
    guards: Mapping[Objective, float] = MappingProxyType({})
    """Each with the drop for a request that it is allowed."""


class _Requests(NamedTuple):
    """The requests under one split, in order of time. Each array has an item for each."""

    clocks: Index
    units: Index
    variants: Index
    """The place of its variant among the split's percents."""
    are_degraded: Index
    packages: Index
    rewards: Floats
    """A row with the main reward, and then each guard's."""

    def where(self, is_chosen: Array) -> "_Requests":
        return _Requests(*map(itemgetter(is_chosen), self))


_Phases = Sequence[tuple[Split, _Requests]]


def report_experiment(log: Log, span: Span, judging: Judging, name: str | None) -> ExperimentReport:
    """The report of an experiment, by default the latest one."""
    by_split, package_ids = _read(log, span, judging)
    by_split.sort(key=lambda entry: entry[1].clocks[0])
    names = [split.name for split, _ in by_split]
    if not names or name not in (None, *names):
        which = f"the experiment {name!r}; {suggest(name, dict.fromkeys(names))}" if name else "an experiment"
        raise DataError(f"{log.path} has no example from {which}")
    name = name or names[-1]
    phases = [(split, part) for split, requests in by_split if split.name == name for part in _by_packages(requests)]
    phases.sort(key=lambda phase: phase[1].clocks[0])
    described = [_phase(log, package_ids, *phase) for phase in phases]
    is_sound = all(phase.split_is_sound for phase in described)
    variants = dict.fromkeys(variant for split, _ in phases for variant in split.percents if variant != CONTROL)
    findings = [_finding(variant, phases, judging, is_sound) for variant in variants]
    return ExperimentReport(name, phases[0][0].by, findings, described)


def _read(log: Log, span: Span, judging: Judging) -> tuple[list[tuple[Split, _Requests]], list[str | None]]:
    """The requests of each split, and the package ids that they name by number."""
    functions = [judging.objective.reward if judging.objective else judging.reward]
    functions += [guard.reward for guard in judging.guards]
    read, packages = ExampleReader(None), Vocabulary()
    rows: dict[str, tuple[Split, array[int], array[float]]] = {}
    for logged in map(read, log.entries(span, failures=True)):
        example, split = logged.example, logged.example.experiment
        if split and example.variant and example.variant in split.percents:
            _, facts, earned = rows.setdefault(repr(split), (split, array("q"), array("d")))
            _, unit = unit_of(logged, split.by)
            variant = list(split.percents).index(example.variant)
            facts.extend((logged.clock, unit, variant, example.status != "ok", packages[example.parameters]))
            earned.extend(sum(rewards(function, logged)) for function in functions)
    for objective in filter(None, (judging.objective, *judging.guards)):
        if objective.event not in read.spellings:
            raise DataError(f"no example has the event {objective.event!r}; {suggest(objective.event, read.spellings)}")
    by_split = []
    for split, facts, earned in rows.values():
        values = np.reshape(earned, (-1, len(functions)))
        clocks, units, variants, are_degraded, numbers = np.reshape(facts, (len(values), -1)).T
        requests = _Requests(clocks, units, variants, are_degraded, numbers, values)
        by_split.append((split, requests.where(clocks.argsort(kind="stable"))))
    return by_split, packages.words


def _by_packages(requests: _Requests) -> Iterator[_Requests]:
    """One split's requests, divided by the packages that the variants had.

    A request names only its own variant's package. Each other variant has that of its latest request.
    """
    has_package, positions = requests.packages > 0, np.arange(len(requests.clocks))
    packages_by_variant = [np.zeros(len(positions), int)]
    for variant in np.unique(requests.variants[has_package]):
        served = np.flatnonzero((requests.variants == variant) & has_package)
        latest = np.searchsorted(served, positions, "right") - 1
        packages_by_variant.append(requests.packages[served[latest.clip(0)]])
    _, phases = np.unique(np.array(packages_by_variant), axis=1, return_inverse=True)
    return (requests.where(phases.ravel() == phase) for phase in np.unique(phases))


def _difference(variant: str, phases: _Phases, reward: int) -> Estimate | None:
    """A variant's difference from the control in the reward with this number, over some phases."""
    parts, shares = [], list[float]()
    for split, requests in phases:
        names, percent = list(split.percents), split.percents.get(variant)
        if percent and split.percents[CONTROL]:
            both = requests.where(np.isin(requests.variants, [names.index(CONTROL), names.index(variant)]))
            is_variant = both.variants == names.index(variant)
            parts.append((both.units, np.full(len(is_variant), len(shares)), is_variant, both.rewards[:, reward]))
            shares.append(percent / (percent + split.percents[CONTROL]))
    if not parts:
        return None
    return difference_sequence(Observations(*map(np.concatenate, zip(*parts, strict=True))), np.array(shares))


def _finding(variant: str, phases: _Phases, judging: Judging, is_sound: bool) -> Finding:
    names = [str(judging.objective or "reward"), *map(str, judging.guards)]
    effects = []
    for number, name in enumerate(names):
        difference = _difference(variant, phases, number)
        verdict: Verdict = verdict_of(difference) if difference else "too little data"
        effects.append(Effect(name, difference, verdict if is_sound else None))
    broken_guards = [
        effect.reward
        for effect, allowed_drop in zip(effects[1:], judging.guards.values(), strict=True)
        if effect.verdict == "worse" and effect.difference and effect.difference.high < -allowed_drop
    ]
    return Finding(variant, "worse" if broken_guards else effects[0].verdict, effects, broken_guards)


def _phase(log: Log, package_ids: Sequence[str | None], split: Split, requests: _Requests) -> Phase:
    arms = []
    for number, (name, percent) in enumerate(split.percents.items()):
        is_in_arm = requests.variants == number
        own = requests.where(is_in_arm)
        arms.append(
            Arm(
                variant=name,
                percent=percent,
                packages=list(filter(None, (package_ids[package] for package in np.unique(own.packages)))),
                units=len(np.unique(own.units)),
                requests=len(own.units),
                degraded=int(own.are_degraded.sum()),
                reward=mean_sequence(requests.units, requests.rewards[:, 0], is_in_arm) if len(own.units) else None,
                difference=None if name == CONTROL else _difference(name, [(split, requests)], 0),
            )
        )
    unit_counts = np.array([arm.units for arm in arms])
    p_value = split_p_value(unit_counts, np.array([arm.percent for arm in arms], float))
    in_two_variants = int(unit_counts.sum()) - len(np.unique(requests.units))
    is_sound = p_value >= SPLIT_ALARM and not in_two_variants
    first, last = log.moment(int(requests.clocks[0])), log.moment(int(requests.clocks[-1]))
    return Phase(first, last, arms, p_value, in_two_variants, is_sound)
