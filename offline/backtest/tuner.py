"""The tuner, which tries hyperparameters and features on a backtest's windows. The last window is never read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from rankstream.features.errors import RankstreamError
from rankstream.models.extras import require
from rankstream.offline.backtest.comparison import Comparison, Difference, sign_of
from rankstream.offline.backtest.contenders import SHOWN, Contender
from rankstream.offline.backtest.window_runner import WindowRunner
from rankstream.offline.backtest.windows import Schedule, Window, plan_windows
from rankstream.offline.metrics import mean_of
from rankstream.ranking.algorithms.hyperparameters import check_patterns, parse_value

DEFAULT_SPACE = ("model.depth=3..8", "model.learning_rate=0.02..0.3:log", "model.l2_leaf_reg=1.0..100:log")
_AT_ONCE = 4
"""Trials are proposed in rounds of this many, wherever they run, so a seed always gives the same search."""
_RANGE = re.compile(r"(.+?)\.\.(.+?)(:log)?")


class Trial(Struct):
    """The result of one set of hyperparameters."""

    name: str
    settings: dict[str, Any]
    value: float
    difference: Difference | None
    """Its difference from the algorithm as it is."""


class Tuning(Struct):
    """The result of a search or an ablation."""

    metric: str
    current: float
    trials: list[Trial]
    """The trials, best first."""
    windows: int
    held_back_from: int
    """The clock at which the last window starts."""


class Tuner:
    """A runner of trials, each of which is compared with the algorithm as it is."""

    def __init__(
        self, window_runner: WindowRunner, contender: Contender, schedule: Schedule, metric: str | None
    ) -> None:
        *self._windows, last = plan_windows(window_runner.log, schedule)
        if not self._windows:
            raise RankstreamError("tuning never reads the last window, so it needs two or more: add `windows=3`")
        self._runner, self._current = window_runner, replace(contender, name="current")
        self._last: Window = last
        self._shown, self._measured = window_runner.measure([SHOWN, self._current], self._windows)
        self._comparison = Comparison({"current": self._measured}, self._shown, metric)

    def search(self, space: Sequence[str], trials: int, seed: int) -> Tuning:
        """Search a space of hyperparameters with Optuna."""
        optuna = require("optuna", "tune")
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        distributions = dict(_distribution(entry, optuna.distributions) for entry in space or DEFAULT_SPACE)
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=max(_AT_ONCE, min(12, trials // 3)))
        study, done = optuna.create_study(direction="maximize", sampler=sampler), list[Trial]()
        for start in range(0, trials, _AT_ONCE):
            asked = [study.ask(distributions) for _ in range(min(_AT_ONCE, trials - start))]
            settings = [{key: _chosen(value) for key, value in trial.params.items()} for trial in asked]
            done += self._try(
                {f"trial {trial.number + 1}": chosen for trial, chosen in zip(asked, settings, strict=True)}
            )
            for trial, result in zip(asked, done[start:], strict=True):
                study.tell(trial, sign_of(self._comparison.metric) * result.value)
        return self._result(done)

    def ablate(self, patterns: Sequence[str]) -> Tuning:
        """Try the algorithm without each pattern's features, or with no pattern without each feature."""
        assert self._current.code
        algorithm = self._current.code.load()
        names = algorithm.features_on(algorithm.hyperparameters(self._current.overrides))
        check_patterns("features", patterns, names)
        return self._result(self._try({f"without {name}": {f"features.{name}": False} for name in patterns or names}))

    def _try(self, changes: Mapping[str, dict[str, Any]]) -> list[Trial]:
        current = self._current
        contenders = [
            replace(current, name=name, overrides=current.overrides | settings) for name, settings in changes.items()
        ]
        trials, metric = [], self._comparison.metric
        for name, measured in zip(changes, self._runner.measure(contenders, self._windows), strict=True):
            comparison = Comparison({"current": self._measured, name: measured}, self._shown, metric)
            value = mean_of(comparison.values[name][metric]).value or 0
            trials.append(Trial(name, changes[name], value, comparison.difference(name, "current", metric)))
        return trials

    def _result(self, trials: list[Trial]) -> Tuning:
        metric = self._comparison.metric
        return Tuning(
            metric,
            mean_of(self._comparison.values["current"][metric]).value or 0,
            sorted(trials, key=lambda trial: -sign_of(metric) * trial.value),
            len(self._windows),
            self._last.test.since or 0,
        )


def _distribution(entry: str, kinds: Any) -> tuple[str, Any]:
    key, _, text = entry.partition("=")
    try:
        found = _RANGE.fullmatch(text)
        if found:
            low, high = parse_value(found[1]), parse_value(found[2])
            kind = kinds.IntDistribution if type(low) is type(high) is int else kinds.FloatDistribution
            return key, kind(low + 0, high + 0, log=bool(found[3]))
        if "|" in text:
            return key, kinds.CategoricalDistribution(text.split("|"))
    except (TypeError, ValueError):
        pass
    raise RankstreamError(f"{entry!r} should be KEY=LOW..HIGH, KEY=LOW..HIGH:log (above 0) or KEY=A|B|C")


def _chosen(value: Any) -> Any:
    """Short enough to type."""
    return parse_value(value) if isinstance(value, str) else float(f"{value:.3g}") if type(value) is float else value
