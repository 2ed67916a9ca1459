"""The worker's thread that follows the parameters topic."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from rankstream.features.errors import RankstreamError
from rankstream.stream.deployment.state_log import StateLog
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_POLL_S, _CHECK_S = 0.1, 2.0


class StateFollower:
    """A loop that calls `on_change` after each event, and checks now and then that the topic and the copies agree."""

    def __init__(self, states: StateLog, on_change: Callable[[], None]) -> None:
        self._states, self._on_change = states, on_change
        self._waiting: deque[Future[None]] = deque()
        self._stopping = threading.Event()
        self._warnings = Throttle(log)

    def run(self) -> None:
        """Follow the topic until `stop` is called."""
        with self._states as states:
            due = 0.0
            while not self._stopping.is_set():
                before, waiting = states.latest, [self._waiting.popleft() for _ in range(len(self._waiting))]
                if waiting or time.monotonic() > due:
                    self._check()
                    due = time.monotonic() + _CHECK_S
                else:
                    states.poll(_POLL_S)
                for future in filter(Future.set_running_or_notify_cancel, waiting):
                    future.set_result(None)
                if states.latest != before:
                    self._on_change()

    def stop(self) -> None:
        """Make `run` return."""
        self._stopping.set()

    async def catch_up(self) -> None:
        """Wait until every event from before this call has been read, or the topic has been found to be away."""
        future = Future[None]()
        self._waiting.append(future)
        await asyncio.wrap_future(future)

    def _check(self) -> None:
        self._states.catch_up()
        for trouble in self._states.troubles:
            self._warnings.warning("states", trouble)
        try:
            self._states.write_copies()
        except (RankstreamError, OSError) as error:
            self._warnings.warning("upkeep", str(error))
