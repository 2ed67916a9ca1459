"""What an experiment's variants earned, from the collected log."""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from scipy.stats import chisquare

from rankstream.features.errors import suggest
from rankstream.models.model import Reward
from rankstream.models.wire.messages import CONTROL, Split
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import ExampleReader, Log, Span
from rankstream.offline.data.shown import rewards
from rankstream.offline.data.visitors import unit_of
from rankstream.offline.intervals import LEAST_UNITS, Estimate, Verdict, bootstrap, verdict_of

SPLIT_ALARM = 0.001


class Arm(Struct):
    variant: str
    percent: float
    packages: list[str]
    """Several, if one was published meanwhile. The figures are then of them together."""
    units: int
    requests: int
    degraded: int
    reward: Estimate | None
    """The mean for a request."""
    difference: Estimate | None
    """From the control."""
    verdict: Verdict | None


class Phase(Struct):
    """While the split stayed the same. Pooling phases would mix up a variant's effect with that of the days."""

    first: str
    last: str
    arms: list[Arm]
    split_p_value: float
    """Of a chi-squared test of the units' numbers against the percents."""
    units_in_two_variants: int
    split_is_sound: bool


class ExperimentReport(Struct):
    name: str
    by: str
    phases: list[Phase]


def report_experiment(log: Log, span: Span, reward: Reward, name: str | None) -> ExperimentReport:
    """By default, of the latest one."""
    read, splits = ExampleReader(None), dict[str, Split]()
    rows: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
    packages: dict[str, dict[str, set[str | None]]] = defaultdict(lambda: defaultdict(set))
    for logged in map(read, log.entries(span, failures=True)):
        if (split := logged.example.experiment) and logged.example.variant in split.percents:
            splits[key := repr(split)] = split
            variant = list(split.percents).index(logged.example.variant or "")
            rows[key][0].extend((logged.clock, unit_of(logged, split.by)[1], variant, logged.example.status != "ok"))
            packages[key][logged.example.variant or ""].add(logged.example.parameters)
            rows[key][1].append(sum(rewards(reward, logged)))
    phases = sorted(splits, key=lambda key: min(rows[key][0][::4]))
    names = [splits[key].name for key in phases]
    if not names or name not in (None, *names):
        which = f"the experiment {name!r}; {suggest(name, dict.fromkeys(names))}" if name else "an experiment"
        raise DataError(f"{log.path} has no example from {which}")
    chosen = [key for key in phases if splits[key].name == (name or names[-1])]
    return ExperimentReport(
        name or names[-1], splits[chosen[0]].by, [_phase(log, splits[key], packages[key], *rows[key]) for key in chosen]
    )


def _phase(
    log: Log, split: Split, packages: Mapping[str, set[str | None]], facts: Sequence[int], values: Sequence[float]
) -> Phase:
    (clocks, units, variants, degraded), earned = np.reshape(facts, (-1, 4)).T, np.array(values)
    arms, control = [], variants == list(split.percents).index(CONTROL)
    for number, (name, percent) in enumerate(split.percents.items()):
        own = variants == number
        count = len(np.unique(units[own]))
        mean = bootstrap(units[own], np.array([earned[own], own[own]]), np.divide) if count else None
        difference = verdict = None
        if name != CONTROL and count and control.any():
            both = own | control
            columns = np.array([earned * own, own, earned * control, control])[:, both]
            difference = bootstrap(units[both], columns, lambda a, n, b, m: a / n - b / m)
            enough = min(count, len(np.unique(units[control]))) >= LEAST_UNITS
            verdict = verdict_of(difference) if enough else "too little data"
        served = sorted(filter(None, packages[name]))
        arms.append(
            Arm(name, percent, served, count, int(own.sum()), int(degraded[own].sum()), mean, difference, verdict)
        )
    counts, percents = np.array([(arm.units, arm.percent) for arm in arms if arm.percent or arm.units]).T
    expected = np.maximum(percents, 1e-9)
    p_value = float(chisquare(counts, expected / expected.sum() * counts.sum()).pvalue) if len(counts) > 1 else 1.0
    twice = int(counts.sum()) - len(np.unique(units))
    return Phase(
        log.moment(clocks.min()), log.moment(clocks.max()), arms, p_value, twice, p_value >= SPLIT_ALARM and not twice
    )
