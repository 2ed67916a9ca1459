"""The running of contenders over windows. Each finished one is kept, so that a rerun resumes."""

import hashlib
import io
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import platformdirs

from rankstream.models.files import replacement_for
from rankstream.models.packages.package import Package
from rankstream.models.text.built_ins import forget_results
from rankstream.offline.backtest.contenders import Contender
from rankstream.offline.backtest.measurement import Measured, MetricSettings, Task, measuring_job
from rankstream.offline.backtest.windows import Window
from rankstream.offline.data.log import Log
from rankstream.offline.materialize.log_sources import with_histories
from rankstream.offline.materialize.runners import Runner
from rankstream.offline.progress import Progress
from rankstream.ranking.pipeline.binding import load_package
from rankstream.ranking.ranker import ProgramRanker

_KEPT_DAYS = 14
_TIMED_REQUESTS, _BATCH = 256, 32
_LEAST_ROUNDS, _MOST_ROUNDS, _TIMING_S = 3, 200, 1.0


def default_cache() -> Path:
    """The folder in the user's cache that keeps finished windows."""
    return platformdirs.user_cache_path("rankstream") / "backtests"


class WindowRunner:
    """A runner of windows. `data` is where other processes find the log. With no `cache`, nothing is kept."""

    def __init__(
        self,
        log: Log,
        data: str,
        metric_settings: MetricSettings,
        runner: Runner,
        cache: Path | None,
        progress: Progress,
    ) -> None:
        self.log, self.metric_settings = log, metric_settings
        self.reused = 0
        self._data, self._runner, self._cache, self._progress = data, runner, cache, progress
        self._environment = _fingerprint(log) if cache else ""
        for old in cache.glob("*.window") if cache else ():
            with suppress(FileNotFoundError):
                if old.stat().st_mtime < time.time() - _KEPT_DAYS * 86_400:
                    old.unlink()

    def measure(
        self, contenders: Sequence[Contender], windows: Sequence[Window], *, keep_packages: bool = False
    ) -> list[list[Measured]]:
        """The measurements, by contender and then by window. Packages are kept for the last window alone."""
        tasks = [
            Task(contender, window, keep_packages and window == windows[-1])
            for contender in contenders
            for window in windows
        ]
        keys = [task.key(self.metric_settings, self._environment) for task in tasks]
        done = {key: result for key in keys if (result := self._cached(key))}
        self.reused += len(done)
        # The longest first, so that no process is left with it at the end.
        ordered = sorted(
            zip(keys, tasks, strict=True), key=lambda pair: (not pair[1].contender.code, -pair[1].window.train_examples)
        )
        waiting = {key: task for key, task in ordered if key not in done}
        trainings = sum(bool(task.contender.code) for task in waiting.values())
        threads = self._runner.threads * (self._runner.size if trainings == 1 and not self._runner.remote else 1)
        with tempfile.TemporaryDirectory() as empty:
            job, total = measuring_job(self._data, self.metric_settings, threads), len(done) + len(waiting)
            self._progress("training and testing", len(done), total)
            for key, result in zip(waiting, self._runner.map(job, waiting.values(), Path(empty)), strict=True):
                done[key] = result
                self._keep(key, result)
                self._progress("training and testing", len(done), total)
        return [
            [done[key] for key in keys[start : start + len(windows)]] for start in range(0, len(keys), len(windows))
        ]

    def costs_us(self, contenders: Sequence[Contender], packages: Sequence[bytes], window: Window) -> list[float]:
        """The CPU time to decode and rank a request, in batches, with rows cached and texts not yet embedded.

        The contenders take turns at each batch, and a batch's least time counts, so a busy machine affects all alike.
        """
        records = [
            entry.record for entry in islice(filter(window.tests, self.log.entries(window.test)), _TIMED_REQUESTS)
        ]
        batches = [records[first : first + _BATCH] for first in range(0, len(records), _BATCH)]
        with tempfile.TemporaryDirectory() as scratch:
            rankers = []
            for contender, package in zip(contenders, packages, strict=True):
                if contender.code:
                    bound = load_package(contender.code.load(), Package(contender.name, io.BytesIO(package)))
                    folder = Path(tempfile.mkdtemp(dir=scratch))
                    rankers.append(ProgramRanker(with_histories(bound, self.log, folder, packaged=False)))
            rounds: list[list[list[float]]] = []
            while len(rounds) < _LEAST_ROUNDS or (np.sum(rounds[1:]) < _TIMING_S and len(rounds) < _MOST_ROUNDS):
                rounds.append([[_cpu_s(ranker, batch) for ranker in rankers] for batch in batches])
        return list(map(float, np.min(rounds, axis=0).sum(axis=0) / len(records) * 1e6))

    def _cached(self, key: str) -> Measured | None:
        if self._cache:
            with suppress(FileNotFoundError, msgspec.DecodeError):
                return msgspec.msgpack.decode((self._cache / f"{key}.window").read_bytes(), type=Measured)
        return None

    def _keep(self, key: str, result: Measured) -> None:
        if self._cache:
            self._cache.mkdir(0o700, parents=True, exist_ok=True)
            with replacement_for(self._cache / f"{key}.window") as partial:
                partial.write_bytes(msgspec.msgpack.encode(result))


def _cpu_s(ranker: ProgramRanker, records: Sequence[Any]) -> float:
    forget_results()
    start = time.thread_time()
    ranker.rank_many(records)
    return time.thread_time() - start


def _fingerprint(log: Log) -> str:
    """Of the data's content, and of the code and the libraries that compute on it."""
    source = Path(__file__).parents[2]
    digest = hashlib.sha256(repr(sorted((found.name, found.version) for found in distributions())).encode())
    for path in (*log.all_files, *sorted(source.rglob("*.py"))):
        with path.open("rb") as file:
            digest.update(path.name.encode(errors="surrogateescape") + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
