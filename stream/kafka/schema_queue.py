"""The requests that wait for the schema registry, while those with a known schema pass them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from itertools import takewhile

from rankstream.features.errors import Unavailable
from rankstream.ranking.formats.schemas.schema import schema_id
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.problems import problem
from rankstream.ranking.messages.responses import Problem
from rankstream.stream.kafka.request_consumer import BATCH_SIZE, Delivery
from rankstream.stream.kafka.schema_registry import SchemaRegistry

LONGEST_WAIT_S = 60.0
_ASKING_S = 2.0
_MOST_WAITING, _MOST_BYTES = 1_000, 64 * 2**20


class SchemaQueue:
    """A bounded queue. A request that waits holds its offset back, and one that cannot wait becomes a dead letter.

    `roles` are those of the topics that answers are written to in the request's format.
    """

    def __init__(
        self,
        registry: SchemaRegistry,
        roles: Iterable[str],
        wait_s: float,
        answer: Callable[[list[Delivery]], Awaitable[None]],
        refuse: Callable[[Delivery, Problem], None],
    ) -> None:
        self.trouble: str | None = None
        """The reason that the last question to the registry failed."""
        self.wait_s = wait_s
        self._registry, self._roles, self._answer, self._refuse = registry, list(roles), answer, refuse
        self._ready: set[int | None] = {None}
        self._waiting: list[tuple[Delivery, float]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    async def admit(self, batch: list[Delivery]) -> list[Delivery]:
        """Those of a batch that can be answered now. During an outage, only `retry` asks the registry."""
        unknown = set(map(_schema_of, batch)) - self._ready
        if not unknown:
            return batch
        refusals = {} if self._waiting else await asyncio.to_thread(self._fetch, unknown)
        return self._sort([(delivery, time.monotonic()) for delivery in batch], refusals)

    async def retry(self) -> None:
        """Ask the registry again, and answer the requests whose schemas have come."""
        if self._waiting:
            refusals = await asyncio.to_thread(self._fetch, {_schema_of(delivery) for delivery, _ in self._waiting})
            waiting, self._waiting = self._waiting, []
            ready = self._sort(waiting, refusals)
            for start in range(0, len(ready), BATCH_SIZE):
                await self._answer(ready[start : start + BATCH_SIZE])

    def _fetch(self, numbers: Iterable[int | None]) -> dict[int | None, Problem]:
        refusals: dict[int | None, Problem] = {}
        deadline = time.monotonic() + _ASKING_S
        for number in takewhile(lambda _: time.monotonic() < deadline, numbers):
            try:
                format_name = self._registry.fetch(number or 0).definition.format
                for role in self._roles:
                    self._registry.register(format_name, role)
                self._ready.add(number)
                self.trouble = None
            except InvalidMessage as error:
                refusals[number] = problem("invalid_request", error)
            except Unavailable as error:
                self.trouble = str(error)
        return refusals

    def _sort(self, entries: list[tuple[Delivery, float]], refusals: dict[int | None, Problem]) -> list[Delivery]:
        ready, size = [], sum(len(message.value() or b"") for (message, _), _ in self._waiting)
        for delivery, since in entries:
            is_full = len(self._waiting) >= _MOST_WAITING or size > _MOST_BYTES
            number = _schema_of(delivery)
            if number in self._ready:
                ready.append(delivery)
            elif number in refusals:
                self._refuse(delivery, refusals[number])
            elif is_full or time.monotonic() - since >= self.wait_s:
                self._refuse(delivery, problem("schema_unavailable", self.trouble or "the schema has not come yet"))
            else:
                self._waiting.append((delivery, since))
                size += len(delivery[0].value() or b"")
        return ready


def _schema_of(delivery: Delivery) -> int | None:
    return schema_id(delivery[0].value())
