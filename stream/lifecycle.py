"""The lifecycle of a worker, whose tasks and threads fail together and end in bounded time."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

DRAIN_TIMEOUT_S, EXIT_TIMEOUT_S = 20.0, 25.0
End = Callable[[], Awaitable[None]]


class Lifecycle:
    """The state of one server's run: whether it is stopping, and the failure that stopped it."""

    def __init__(self) -> None:
        self.stopping = asyncio.Event()
        self.failure: BaseException | None = None
        self.owes_answers = False
        self._loop = asyncio.get_running_loop()

    def stop_on_signals(self) -> None:
        """Stop at SIGTERM or SIGINT."""
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self.stop)

    def stop(self) -> None:
        """Start to stop. The process exits if that takes more than `EXIT_TIMEOUT_S`."""
        if not self.stopping.is_set():
            self.stopping.set()
            limit = threading.Timer(EXIT_TIMEOUT_S, self._exit)
            limit.daemon = True
            limit.start()

    def fail(self, error: BaseException) -> None:
        """Stop because of an error. The first error is kept."""
        self.failure = self.failure or error
        self.stop()

    def _exit(self) -> None:
        """A thread that waits for a silent server cannot be interrupted, and would keep the process alive."""
        log.warning("still not stopped after %g s: %s", EXIT_TIMEOUT_S, self.failure or "a server does not answer")
        os._exit(bool(self.failure or self.owes_answers))

    async def unless_stopped(self, step: Awaitable[object]) -> bool:
        """Await a step, or cancel it if the server stops first, and say whether the server goes on."""
        waits = [asyncio.ensure_future(step), asyncio.ensure_future(self.stopping.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        if waits[0].done():
            waits[0].result()  # It raises what the step has raised.
        for wait in waits:
            wait.cancel()
        return not self.stopping.is_set()

    def task(self, work: Callable[[], Awaitable[None]]) -> End:
        """Start it, and return the function that ends it. If it fails, so does the worker."""

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self.fail(error)

        task = asyncio.create_task(run())

        async def end() -> None:
            task.cancel()
            await asyncio.wait([task])

        return end

    def thread(self, work: Callable[[], None], stop: Callable[[], None]) -> End:
        """The same, on a thread."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self._loop.call_soon_threadsafe(self.fail, error)

        thread = threading.Thread(target=run, name=work.__qualname__, daemon=True)
        thread.start()

        async def end() -> None:
            stop()
            await asyncio.to_thread(thread.join)

        return end
