"""Everything that touches Faust: agents on in-memory channels, and timers.

Faust's own Kafka transport stays off; docs/architecture.md gives the reasons.
"""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import faust

T = TypeVar("T")


class _App(faust.App):  # type: ignore[misc]
    class BootStrategy(faust.App.BootStrategy):  # type: ignore[misc]
        enable_kafka = False

    def _init_fixups(self) -> list[Any]:
        return []  # Faust would set Django up wherever DJANGO_SETTINGS_MODULE is set.


class Agents:
    """A Faust app. Faust would restart an agent that raises and drop its event, so an exception goes to `fail`."""

    def __init__(self, fail: Callable[[BaseException], None]) -> None:
        for name in ("faust", "mode", __name__):
            logging.getLogger(name).setLevel(logging.ERROR)
        self._fail = fail
        self._loop = asyncio.get_running_loop()
        self._folder = tempfile.TemporaryDirectory()
        # The URL only selects a driver that imports; nothing connects to it.
        self._app = _App(
            "rankstream",
            broker="confluent://localhost",
            web_enabled=False,
            datadir=self._folder.name,
            loop=self._loop,
            env={},  # Or it takes APP_VERSION, BROKER_URL, WEB_PORT and many more for its own.
        )

    def agent(self, name: str, handle: Callable[[T], Awaitable[None]], concurrency: int = 1) -> Callable[[T], None]:
        """Add an agent, and return a function that gives it an event from any thread. Faust skips `None`."""
        channel = self._app.channel()

        async def consume(stream: AsyncIterator[T]) -> None:
            async for event in stream:
                try:
                    await handle(event)
                except Exception as error:
                    self._fail(error)

        def put(event: T) -> None:
            # The channel never fills, so the task ends at once.
            self._loop.call_soon_threadsafe(lambda: self._loop.create_task(channel.put(event)))

        self._app.agent(channel, name=name, concurrency=concurrency)(consume)
        return put

    def timer(self, interval_s: float, act: Callable[[], Awaitable[None]]) -> None:
        """Call `act` at an interval."""

        async def tick(*app: Any) -> None:
            try:
                await act()
            except Exception as error:
                self._fail(error)

        self._app.timer(interval_s, name=act.__name__)(tick)

    async def __aenter__(self) -> None:
        await self._app.start()
        # Faust holds channels back until its own consumer has partitions, which never happens.
        self._app.flow_control.resume()

    async def __aexit__(self, *exception: object) -> None:
        await self._app.stop()
        self._folder.cleanup()
