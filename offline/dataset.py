"""Labelled features from a log, computed by the code that serves."""

import logging
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rankstream.features.cache import CachedLookups, RowCache
from rankstream.features.columns import Numbers
from rankstream.features.datatypes import Array, Floats
from rankstream.features.encoder import Encoder, ModelInput
from rankstream.features.errors import FeatureError, RankstreamError, brief
from rankstream.features.evaluator import Batch, Evaluator
from rankstream.features.frame import Constants
from rankstream.features.plan import Plan, compile_keys, key_outputs
from rankstream.features.tables import LogTable, join_key
from rankstream.features.values import to_labels
from rankstream.models.algorithm import Algorithm
from rankstream.models.goldens import close
from rankstream.models.hyperparameters import Hyperparameters
from rankstream.offline.files import DataError
from rankstream.offline.log import Log, Logged
from rankstream.offline.log_tables import Events, History, LookupsAsOf
from rankstream.offline.progress import Progress
from rankstream.offline.staging import Staging
from rankstream.offline.tables import find_table

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 64


@dataclass(frozen=True)
class Dataset:
    """A row for each action that was shown, in the order of the log."""

    inputs: ModelInput
    labels: Floats
    groups: Array
    """Each row's example."""
    clocks: Array
    """Each example's place in time."""
    sample: list[Logged]
    """Some examples at random, and those that first showed a feature present or missing."""


class DatasetBuilder:
    """Puts the tables and blobs that the features need into `staging`, and reads them from there."""

    def __init__(
        self, algorithm: Algorithm, hyperparameters: Hyperparameters, log: Log, staging: Staging, progress: Progress
    ) -> None:
        self._algorithm, self._log, self._staging, self._progress = algorithm, log, staging, progress
        self._constants = Constants(hyperparameters.values, staging.read_blob)
        self._cache = RowCache()
        self._histories: dict[str, History] = {}
        self._total: int | None = None
        names = algorithm.features_on(hyperparameters)
        if not names:
            raise RankstreamError(f"{algorithm} has no feature that is switched on")
        volatile = [name for name, table in algorithm.graph.tables.items() if isinstance(table, LogTable)]
        self._plan = algorithm.plan(names, hyperparameters, volatile)
        self.features = list(map(self._plan.spec, names))
        self.encoder = Encoder(self.features)

    def build(self) -> Dataset:
        self._stage(self._plan)
        self._compute_log_tables()
        evaluator, sampler = Evaluator(self._plan, self._constants), _Sampler()
        parts, labels, sizes, clocks, identities = [], [], [], [], []
        for batch in self._log.batches():
            evaluated = self._evaluate(evaluator, batch)
            sampler.offer(batch, evaluated)
            starts = evaluated.frame.bounds
            rows = [start + row for start, logged in zip(starts, batch, strict=False) for row in logged.outcomes]
            parts.append(self.encoder.encode(evaluated).take(np.array(rows, np.intp)))
            labels.append(np.array([reward for logged in batch for reward in self._rewards(logged)]))
            sizes += [len(logged.outcomes) for logged in batch]
            clocks += [logged.clock for logged in batch]
            identities += [hash((logged.example.id, logged.example.timestamp)) for logged in batch]
            self._progress("computing features", len(clocks), self._total)
        if not sum(sizes):
            before = "" if self._log.until is None else f" before {self._log.until}"
            raise DataError(f"{self._log.folder} has no example with actions{before}")
        self._check_independence(evaluator, sampler.random)
        for table, key in self._staging.unmatched.items():
            log.warning("warning: table %r has none of the examples' keys, such as %s", table, brief(key))
        if blank := sampler.never_present(self._plan.outputs):
            log.warning(
                "warning: missing or 0 in every example: %s; check the names of their fields, columns and events",
                ", ".join(blank),
            )
        if repeats := len(identities) - len(np.unique(identities)):
            log.warning("warning: %d of the examples repeat another's id and time, and count again", repeats)
        groups = np.arange(len(sizes)).repeat(sizes)
        sample = sampler.random + sampler.telling
        return Dataset(ModelInput.join(parts), np.concatenate(labels), groups, np.array(clocks), sample)

    def _stage(self, plan: Plan) -> None:
        for name, table in plan.tables.items():
            if not isinstance(table, LogTable) and name not in self._staging.tables:
                self._staging.add_table_file(table, find_table(self._log.folder, table))
        for name in plan.blobs:
            self._staging.add_blob(name, self._log.folder / "blobs" / name)

    def _compute_log_tables(self) -> None:
        collected = [Events(table) for table in self._plan.tables.values() if isinstance(table, LogTable)]
        if not collected:
            return
        keys = compile_keys(self._algorithm.graph, (events.table for events in collected))
        evaluator = Evaluator(keys, self._constants)
        self._stage(evaluator.plan)
        self._total = 0
        for batch in self._log.batches():
            evaluated = self._evaluate(evaluator, batch)
            for events in collected:
                events.add(batch, join_key([to_labels(evaluated.values(n)) for n in key_outputs(events.table)]))
            self._total += len(batch)
            self._progress("computing tables from the log", self._total, None)
        for events in collected:
            history = self._histories[events.table.name] = History(events)
            self._staging.add_table(events.table, history.latest(self._log.until))

    def _evaluate(self, evaluator: Evaluator, batch: Sequence[Logged]) -> Batch:
        columns = {name: read for name, read in evaluator.plan.columns.items() if name not in self._histories}
        fixed = CachedLookups(self._staging, columns, {name: name for name in columns}, self._cache)
        try:
            lookups = LookupsAsOf(fixed, self._histories, batch)
            return evaluator.evaluate([logged.example for logged in batch], lookups)
        except FeatureError as error:
            if len(batch) == 1:
                raise FeatureError(f"{batch[0].place}: {error}") from error.__cause__
            for logged in batch:
                self._evaluate(evaluator, [logged])
            raise

    def _rewards(self, logged: Logged) -> list[float]:
        try:
            rewards = [float(self._algorithm.reward(tuple(o))) if o else 0.0 for o in logged.outcomes.values()]
        except Exception as error:
            raise DataError(f"{logged.place}: the reward raised {type(error).__name__}: {error}") from error
        if not math.isfinite(sum(rewards)):
            raise DataError(f"{logged.place}: a reward is not a finite number")
        return rewards

    def _check_independence(self, evaluator: Evaluator, sample: Sequence[Logged]) -> None:
        evaluator.forget_rows()
        together = self._evaluate(evaluator, sample)
        values = {name: together.values(name) for name in together.names}
        for logged, (start, end) in zip(sample, pairwise(together.frame.bounds), strict=True):
            evaluator.forget_rows()
            alone = self._evaluate(evaluator, [logged])
            for name in values:
                if not close(values[name][start:end], alone.values(name)):
                    raise FeatureError(
                        f"feature {name!r} depends on its batch mates or on chance: request "
                        f"{logged.example.id!r} gets {brief(values[name][start:end])} in a batch and "
                        f"{brief(alone.values(name))} alone; for a mean or a rank, use per_request=True"
                    )


class _Sampler:
    def __init__(self) -> None:
        self.random: list[Logged] = []
        self.telling: list[Logged] = []
        self._generator = random.Random(0)
        self._offered = 0
        self._seen: set[tuple[str, str]] = set()

    def never_present(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if (name, "present") not in self._seen]

    def offer(self, batch: Sequence[Logged], evaluated: Batch) -> None:
        for logged in (logged for logged in batch if logged.example.actions):
            self._offered += 1
            if len(self.random) < _SAMPLE_SIZE:
                self.random.append(logged)
            elif (position := self._generator.randrange(self._offered)) < _SAMPLE_SIZE:
                self.random[position] = logged
        firsts = set()
        for name in evaluated.names:
            column = evaluated.column(name)
            missing = column.missing()
            filled = ~missing & (column.values != 0) if isinstance(column, Numbers) else ~missing
            for case, rows in (("missing", missing), ("present", filled)):
                if (name, case) not in self._seen and rows.any():
                    self._seen.add((name, case))
                    firsts.add(int(evaluated.frame.requests_of(evaluated.scope(name))[rows.argmax()]))
        self.telling += [batch[position] for position in sorted(firsts)]
