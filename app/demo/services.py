"""The programs that the demo starts, and always stops again."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rankstream.features.errors import RankstreamError
from rankstream.stream.deployment.heartbeats import read_heartbeats
from rankstream.stream.settings import Settings
from rankstream.stream.stores.stores import Stores

_START_TIMEOUT_S = 120


@contextmanager
def redis_server(folder: Path) -> Iterator[str | None]:
    """A redis-server for as long as the context lasts. It gives the URL, or `None` if that is not on PATH."""
    program = shutil.which("redis-server")
    if program is None:
        yield None
        return
    # A socket in a private folder: no port to collide with, and no other user can connect.
    path = folder / "redis.sock"
    command = [program, "--port", "0", "--unixsocket", str(path), "--save", "", "--dir", str(folder)]
    with _running(command, {}, folder / "redis.log", path.exists):
        yield f"unix://{path}"


@contextmanager
def worker(algorithm: str, settings: Settings, folder: Path) -> Iterator[None]:
    """A worker that runs for as long as the context lasts."""
    store = Stores(settings).serving

    def ready() -> bool:
        return any(heartbeat.ready for heartbeat in read_heartbeats(store))

    command = [sys.executable, "-P", "-m", "rankstream", "serve", algorithm, "--processes", "1"]
    with _running(command, variables(settings), folder / "worker.log", ready):
        yield


@contextmanager
def compiling_kernels() -> Iterator[None]:
    """A process that fills the cache of kernels beside the training, so that on a new install the worker need not."""
    script = "import rankstream.stream.pool.executor as executor; executor.load_kernels()"
    with _running([sys.executable, "-P", "-c", script], {}, Path(os.devnull), lambda: True):
        yield


def variables(settings: Settings) -> dict[str, str]:
    """The `RANKSTREAM_*` variables that name these settings."""
    return {
        "RANKSTREAM_BROKERS": settings.brokers,
        "RANKSTREAM_REDIS": settings.redis or "none",
        "RANKSTREAM_PACKAGES": settings.packages,
    }


@contextmanager
def _running(
    command: Sequence[str], environment: Mapping[str, str], log: Path, ready: Callable[[], bool]
) -> Iterator[None]:
    with log.open("wb") as file:
        process = subprocess.Popen(
            command, env={**os.environ, **environment}, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RankstreamError(f"{log.stem} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
