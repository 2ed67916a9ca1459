"""One contender in one window: trained, tested and measured. Any process can do it."""

import hashlib
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rankstream.features.columns.layouts import Vocabulary
from rankstream.features.errors import BadArgument, RankstreamError, suggest
from rankstream.offline.backtest.catalogue import Scored, recalls
from rankstream.offline.backtest.contenders import SHOWN, Contender, fit
from rankstream.offline.backtest.windows import Window
from rankstream.offline.data.files import DataError
from rankstream.offline.data.log import Log, in_chunks
from rankstream.offline.data.logged import ExampleReader, Logged
from rankstream.offline.data.remote import local_copy
from rankstream.offline.data.shown import rewards, shown_ids
from rankstream.offline.data.table_reader import table_records
from rankstream.offline.data.tables import find_table
from rankstream.offline.data.visitors import shared_text, unit_of
from rankstream.offline.metrics import Rankings, evenness
from rankstream.offline.objectives import Objective
from rankstream.offline.training.diagnosis import Finding
from rankstream.ranking.algorithms.loader import Code
from rankstream.ranking.algorithms.model import Reward


class MetricSettings(msgspec.Struct, frozen=True):
    """The settings by which every contender is measured."""

    judge: Code
    """The algorithm whose reward labels the test examples, for every contender alike."""
    k: int = 10
    user: str | None = None
    """The shared field that names a user. By default, one with a usual name."""
    segments: tuple[str, ...] = ()
    diverse_by: str | None = None
    """A `TABLE.COLUMN` of a table that the action's id is the key of."""
    objectives: tuple[Objective, ...] = ()


class Task(msgspec.Struct, frozen=True):
    """One contender to measure in one window."""

    contender: Contender
    window: Window
    keep_package: bool

    def key(self, metric_settings: MetricSettings, environment: str) -> str:
        """A hash of all that the result depends on."""
        contender, code = self.contender, self.contender.code
        what = (
            (code.digest, code.surroundings, code.load().hyperparameters(contender.overrides))
            if code
            else contender.name
        )
        ruler = msgspec.structs.replace(
            metric_settings, judge=(metric_settings.judge.digest, metric_settings.judge.surroundings)
        )
        parts = (environment, what, contender.package, contender.model, self.window, self.keep_package, ruler)
        return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]


class Measured(msgspec.Struct):
    """The result of a task. Its arrays have an entry for each test example that showed something."""

    metrics: dict[str, bytes]
    """The values of each metric, as float32."""
    overall: dict[str, float]
    calibration: list[list[float]] | None
    warnings: list[str]
    findings: list[Finding]
    package: bytes | None
    units: bytes
    """Each example's unit, as int64. This and what follows come with the shown order alone."""
    user_fields: list[str]
    events: list[str]
    segments: dict[str, tuple[list[str | None], bytes]]
    """The values of each field, and each example's value as an int32 index."""


def measuring_job(
    data: str, metric_settings: MetricSettings, threads: int
) -> Callable[[Path], Callable[[Task], Measured]]:
    """A runner's job that measures tasks."""
    return lambda _: partial(_measure, data, metric_settings, threads)


def _measure(data: str, metric_settings: MetricSettings, threads: int, task: Task) -> Measured:
    with local_copy(data) as path, tempfile.TemporaryDirectory() as folder:
        log, package, judge = Log(path), Path(folder, "package.zip"), metric_settings.judge.load()
        warnings, findings = list[str](), list[Finding]()
        try:
            scorer = fit(
                task.contender, log, task.window.train, judge, package, threads, warnings.append, findings.append
            )
        except RankstreamError as error:
            start = log.moment(task.window.test.since or 0)
            step = "preparing" if task.contender.model or task.contender.package else "training"
            kind = RankstreamError if isinstance(error, BadArgument) else type(error)
            raise kind(f"{task.contender.name}, {step} for the window from {start}: {error}") from error
        read, meter = ExampleReader(scorer.graph), _Meter(metric_settings, log.folder, scorer.gives_probabilities)
        for chunk in in_chunks(filter(task.window.tests, log.entries(task.window.test))):
            batch = [logged for logged in map(read, chunk) if logged.outcomes or logged.open_outcomes]
            if batch:
                scored = scorer.score(batch)
                if task.contender != SHOWN or not task.window.tests_catalogue:
                    meter.add(scored, judge.reward, task.window.tests_catalogue)
                if task.contender == SHOWN:
                    meter.describe([example.logged for example in scored])
        return meter.result(
            warnings, findings, package.read_bytes() if task.keep_package and package.exists() else None
        )


class _Meter:
    def __init__(self, metric_settings: MetricSettings, data: Path, probabilities: bool) -> None:
        self._settings, self._probabilities = metric_settings, probabilities
        self._attribute = _attribute(data, metric_settings.diverse_by) if metric_settings.diverse_by else None
        self._metrics: dict[str, bytearray] = defaultdict(bytearray)
        self._calibration: Any = None
        self._exposures: Counter[str] = Counter()
        self._units, self._user_fields, self._events = bytearray(), set[str](), set[str]()
        self._segments = {name: (Vocabulary(), bytearray()) for name in metric_settings.segments}

    def add(self, scored: Sequence[Scored], reward: Reward, is_catalogue: bool) -> None:
        batch, k = [example.logged for example in scored], self._settings.k
        ids = [action for logged in batch for action in shown_ids(logged)]
        gains = np.array([gain for logged in batch for gain in rewards(reward, logged)])
        scores = np.concatenate([example.scores for example in scored])
        groups = np.arange(len(batch)).repeat([len(logged.outcomes) for logged in batch])
        ranked = Rankings(gains, scores, groups, is_catalogue)
        values = {f"ndcg@{k}": ranked.ndcg(k)}
        if is_catalogue:
            values |= {f"hit@{k}": ranked.hit_rate(k), "mrr": ranked.reciprocal_rank(), **recalls(scored, gains)}
        else:
            values |= {"map": ranked.average_precision(), "mrr": ranked.reciprocal_rank(), "auc": ranked.auc()}
        if self._probabilities and not is_catalogue:
            values["log_loss"] = ranked.log_loss()
            self._calibration = ranked.calibration() + (0 if self._calibration is None else self._calibration)
        if self._attribute is not None:
            values["diversity"] = ranked.diversity(np.array([self._attribute.get(action, 0) for action in ids]), k)
        for objective in self._settings.objectives:
            earned = np.array([value for logged in batch for value in rewards(objective.reward, logged)])
            values[objective.metric(k)] = objective.measure(Rankings(earned, scores, groups, is_catalogue), k)
        for name, column in values.items():
            self._metrics[name] += column.astype(np.float32).tobytes()
        self._exposures.update(dict.fromkeys(ids, 0))
        on_top = ranked.order[ranked.ranks < k]
        self._exposures.update(ids[row] for row in on_top[~np.isnan(scores[on_top])].tolist())

    def describe(self, batch: Sequence[Logged]) -> None:
        fields, units = zip(*(unit_of(logged, self._settings.user) for logged in batch), strict=True)
        self._units += np.array(units, np.int64).tobytes()
        self._user_fields.update(filter(None, fields))
        self._events.update(o.event.casefold() for logged in batch for some in logged.outcomes.values() for o in some)
        for name, (values, codes) in self._segments.items():
            texts = [shared_text(logged.example.shared or {}, name) for logged in batch]
            codes += values.encode(texts).codes.astype(np.int32).tobytes()

    def result(self, warnings: list[str], findings: list[Finding], package: bytes | None) -> Measured:
        exposures = np.array(list(self._exposures.values()))
        overall = {"coverage": float((exposures > 0).mean()), "evenness": evenness(exposures)} if len(exposures) else {}
        return Measured(
            {name: bytes(values) for name, values in self._metrics.items()},
            overall,
            None if self._calibration is None else self._calibration.tolist(),
            warnings,
            findings,
            package,
            bytes(self._units),
            sorted(self._user_fields),
            sorted(self._events),
            {name: (values.words, bytes(codes)) for name, (values, codes) in self._segments.items()},
        )


def _attribute(data: Path, reference: str) -> dict[str, int]:
    """Each key's value in the column, as a code."""
    table, _, column = reference.rpartition(".")
    if not table:
        raise BadArgument("diverse_by", f"it takes TABLE.COLUMN, not {reference!r}")
    values, codes = Vocabulary(), {}
    for row in table_records(find_table(data, table)):
        if column not in row:
            raise DataError(f"table {table!r} has no column {column!r}; {suggest(column, row)}")
        codes[next(iter(row.values()))] = values[None if row[column] is None else str(row[column])]
    return codes
