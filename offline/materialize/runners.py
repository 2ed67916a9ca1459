"""The runners, which do work in this process, in local processes or on a Dask cluster. The results are the same."""

import tempfile
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import loky

from rankstream.features.errors import RankstreamError
from rankstream.models.extras import require

T = TypeVar("T")
R = TypeVar("R")

Job = Callable[[Path], Callable[[T], R]]
"""A function that is called once in each process, with a folder of files. Its result is called for each item."""

_CONNECT_S = 30
_RETRIES = 2
"""A task can fail because its worker is shutting down."""
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
"""A process has one compute thread. It keeps its job's tables, which loky would take for a leak and end it for."""
_running = threading.Lock()
_started = SimpleNamespace(token=None)


class Runner:
    """The runner that does all work in this process, and the base of the others."""

    size = 1
    remote = False
    """Whether tasks may run on other machines."""
    threads = -1
    """The number of threads for a task that can use several, where -1 is all."""

    def map(self, job: Job[T, R], items: Iterable[T], folder: Path, *, light: bool = False) -> Iterator[R]:
        """The job's results in order, reading few items ahead.

        `light` work may be over before processes could start.
        """
        return map(job(folder), items)

    def _in_order(self, futures: Iterable[Any]) -> Iterator[Any]:
        waiting: deque[Any] = deque()
        try:
            for future in futures:
                waiting.append(future)
                if len(waiting) > 2 * self.size:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            for future in waiting:
                future.cancel()


class _Processes(Runner):
    HEAD_START_S = 2.0

    def __init__(self, size: int, stack: ExitStack) -> None:
        self.size, self.threads = size, max(1, loky.cpu_count() // size)
        self._stack = stack
        self._pool: Any = None

    def map(self, job: Job[T, R], items: Iterable[T], folder: Path, *, light: bool = False) -> Iterator[R]:
        items = iter(items)
        if light and self._pool is None:
            until = time.monotonic() + self.HEAD_START_S
            for result in super().map(job, items, folder):
                yield result
                if time.monotonic() > until:
                    break
        token = uuid.uuid4().hex
        try:
            yield from self._in_order(self._submit(token, job, folder, item) for item in items)
        except loky.process_executor.TerminatedWorkerError:
            raise RankstreamError("a process was killed, perhaps for lack of memory; try `processes=1`") from None

    def _submit(self, *arguments: Any) -> Any:
        if self._pool is None:
            self._pool = loky.ProcessPoolExecutor(self.size, env=_ENVIRONMENT)
            self._stack.callback(self._pool.shutdown, kill_workers=True)
        return self._pool.submit(_run, *arguments)


class _Cluster(Runner):
    remote = True

    def __init__(self, client: Any) -> None:
        threads = client.nthreads().values()
        self._client, self.size, self.threads = client, max(1, len(threads)), min(threads, default=1)

    def map(self, job: Job[T, R], items: Iterable[T], folder: Path, *, light: bool = False) -> Iterator[R]:
        token, submit = uuid.uuid4().hex, partial(self._client.submit, pure=False, retries=_RETRIES)
        # The scheduler keeps a task, and can run it again. Scattered data would be lost with the worker that has it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            files = {path.name: submit(bytes, path.read_bytes()) for path in folder.iterdir()}
        # As functions, so that Dask does not search an item's lists for tasks.
        return self._in_order(submit(lambda files, item=item: _run(token, job, files, item), files) for item in items)


def _run(token: str, job: Job[T, R], files: Path | Mapping[str, bytes], item: T) -> R:
    """A Dask worker has several threads, and neither feature code nor CatBoost's training can run on two at once."""
    with _running:
        if _started.token != token:
            _started.token = _started.work = None
            if not isinstance(files, Path):
                _started.folder = tempfile.TemporaryDirectory(prefix="rankstream-")
                for name, content in files.items():
                    Path(_started.folder.name, name).write_bytes(content)
                files = Path(_started.folder.name)
            _started.work, _started.token = job(files), token
        result: R = _started.work(item)
        return result


def open_runner(processes: int | None = None, cluster: str | None = None) -> AbstractContextManager[Runner]:
    """A runner, by default with a process for each CPU. `cluster` is a Dask scheduler's address."""
    size = processes or loky.cpu_count()
    return _connected(cluster) if cluster else _local(size) if size > 1 else nullcontext(Runner())


@contextmanager
def _local(size: int) -> Iterator[Runner]:
    with ExitStack() as stack:
        yield _Processes(size, stack)


@contextmanager
def _connected(address: str) -> Iterator[Runner]:
    distributed = require("distributed", "dask")
    with ExitStack() as stack:
        try:
            client = stack.enter_context(distributed.Client(address, timeout=_CONNECT_S, set_as_default=False))
            client.wait_for_workers(1, _CONNECT_S)
        except (OSError, ValueError) as error:
            raise RankstreamError(f"cannot use the Dask cluster at {address}: {error}") from None
        try:
            yield _Cluster(client)
        except distributed.KilledWorker as error:
            raise RankstreamError(f"a Dask worker died, perhaps for lack of memory: {error}") from None
