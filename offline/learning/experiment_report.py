"""What an experiment's variants earned, from the collected log."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct
from scipy.stats import chisquare

from rankstream.features.columns.types import Array
from rankstream.features.errors import suggest
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import ExampleReader, Log, Span
from rankstream.offline.data.shown import rewards
from rankstream.offline.data.visitors import unit_of
from rankstream.offline.intervals import LEAST_UNITS, Estimate, Verdict, bootstrap, verdict_of
from rankstream.ranking.algorithms.model import Reward
from rankstream.ranking.messages.requests import Split
from rankstream.ranking.messages.states import CONTROL

SPLIT_ALARM = 0.001
_FACTS = 5
"""Of a request: its clock, unit, variant, whether it was degraded, and its package."""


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
    verdict: Verdict | None
    """The verdict on that difference. There is none where the split is unsound."""


class Phase(Struct):
    """A time in which the split and the packages stayed the same.

    Pooling phases would mix up a variant's effect with that of the days, or of another control.
    """

    first: str
    last: str
    arms: list[Arm]
    split_p_value: float
    """The p-value of a chi-squared test of the units' numbers against the percents."""
    units_in_two_variants: int
    split_is_sound: bool


class ExperimentReport(Struct):
    """The figures of an experiment, phase by phase."""

    name: str
    by: str
    phases: list[Phase]

    @property
    def controls(self) -> list[str]:
        """The packages that the control has had."""
        arms = (arm for phase in self.phases for arm in phase.arms if arm.variant == CONTROL)
        return list(dict.fromkeys(package for arm in arms for package in arm.packages))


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


def report_experiment(log: Log, span: Span, reward: Reward, name: str | None) -> ExperimentReport:
    """The report of an experiment, by default the latest one."""
    read, splits = ExampleReader(None), dict[str, Split]()
    rows: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
    packages: dict[str | None, int] = {None: 0}
    for logged in map(read, log.entries(span, failures=True)):
        example = logged.example
        split = example.experiment
        if split and example.variant in split.percents:
            splits[key := repr(split)] = split
            variant = list(split.percents).index(example.variant or "")
            package = packages.setdefault(example.parameters, len(packages))
            rows[key][0].extend((logged.clock, unit_of(logged, split.by)[1], variant, example.status != "ok", package))
            rows[key][1].append(sum(rewards(reward, logged)))
    names = [splits[key].name for key in sorted(splits, key=lambda key: min(rows[key][0][::_FACTS]))]
    if not names or name not in (None, *names):
        which = f"the experiment {name!r}; {suggest(name, dict.fromkeys(names))}" if name else "an experiment"
        raise DataError(f"{log.path} has no example from {which}")
    parts = [
        (split, *part)
        for key, split in splits.items()
        if split.name == (name or names[-1])
        for part in _parts(*rows[key])
    ]
    parts.sort(key=lambda part: part[1][0, 0])
    return ExperimentReport(name or names[-1], parts[0][0].by, [_phase(log, list(packages), *part) for part in parts])


def _parts(numbers: Sequence[int], values: Sequence[float]) -> Iterator[tuple[Array, Array]]:
    """One split's facts and rewards in order of time, divided by the packages that the variants had.

    A request names only its own variant's package. Each other variant has that of its latest request.
    """
    facts = np.reshape(numbers, (-1, _FACTS))
    order = facts[:, 0].argsort(kind="stable")
    facts, earned = facts[order], np.array(values)[order]
    _, _, variants, _, packages = facts.T
    served_packages = [np.zeros(len(facts), int)]
    for variant in np.unique(variants[packages > 0]):
        served = np.flatnonzero((variants == variant) & (packages > 0))
        latest = np.searchsorted(served, np.arange(len(facts)), "right") - 1
        served_packages.append(packages[served[latest.clip(0)]])
    phases = np.unique(np.array(served_packages), axis=1, return_inverse=True)[1].ravel()
    return ((facts[phases == phase], earned[phases == phase]) for phase in np.unique(phases))


def _phase(log: Log, package_ids: Sequence[str | None], split: Split, facts: Array, earned: Array) -> Phase:
    clocks, units, variants, degraded, packages = facts.T
    arms, control = [], variants == list(split.percents).index(CONTROL)
    for number, (name, percent) in enumerate(split.percents.items()):
        in_variant = variants == number
        count = len(np.unique(units[in_variant]))
        mean = (
            bootstrap(units[in_variant], np.array([earned[in_variant], in_variant[in_variant]]), np.divide)
            if count
            else None
        )
        difference = verdict = None
        if name != CONTROL and count and control.any():
            both = in_variant | control
            columns = np.array([earned * in_variant, in_variant, earned * control, control])[:, both]
            difference = bootstrap(units[both], columns, lambda a, n, b, m: a / n - b / m)
            enough = min(count, len(np.unique(units[control]))) >= LEAST_UNITS
            verdict = verdict_of(difference) if enough else "too little data"
        served = list(filter(None, (package_ids[package] for package in np.unique(packages[in_variant]))))
        arms.append(
            Arm(
                name,
                percent,
                served,
                count,
                int(in_variant.sum()),
                int(degraded[in_variant].sum()),
                mean,
                difference,
                verdict,
            )
        )
    counts, percents = np.array([(arm.units, arm.percent) for arm in arms if arm.percent or arm.units]).T
    expected = np.maximum(percents, 1e-9)
    p_value = float(chisquare(counts, expected / expected.sum() * counts.sum()).pvalue) if len(counts) > 1 else 1.0
    twice = int(counts.sum()) - len(np.unique(units))
    is_sound = p_value >= SPLIT_ALARM and not twice
    for arm in () if is_sound else arms:
        arm.verdict = None
    return Phase(log.moment(clocks.min()), log.moment(clocks.max()), arms, p_value, twice, is_sound)
