"""The parent's handle on one pool process."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.models.messages import Record
from rankstream.stream.child import LENGTH_BYTES, Prepare, Retain, Work, frame
from rankstream.stream.handler import Job, Refusal, Reply

_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
_REPLY = msgspec.msgpack.Decoder(Reply)
_REFUSAL = msgspec.msgpack.Decoder(Refusal | None)
_FAILURE = msgspec.msgpack.Decoder(str | None)


class ProcessDied(Exception):
    pass


class _Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.turn = asyncio.Lock()

    async def ask(self, message: Any, reply: "msgspec.msgpack.Decoder[Any]") -> Any:
        async with self.turn:
            try:
                self._writer.write(frame(message))
                length = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
                return reply.decode(await self._reader.readexactly(length))
            except (asyncio.IncompleteReadError, OSError, RuntimeError):
                raise ProcessDied from None

    def close(self) -> None:
        self._writer.close()


class Process:
    """Each call raises ProcessDied if the process ends before it replies."""

    def __init__(self, system: asyncio.subprocess.Process, batches: _Link, orders: _Link) -> None:
        self._system, self._batches, self._orders = system, batches, orders
        self.pid = system.pid

    @staticmethod
    async def spawn() -> "Process":
        """A fresh interpreter: a fork would inherit librdkafka's threads in an unknown state."""
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        descriptors = [end.fileno() for end in theirs]
        system = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "rankstream.stream.child", *map(str, descriptors)),
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=descriptors,
            env=_ONE_THREAD | dict(os.environ),
        )
        for end in theirs:
            end.close()
        return Process(system, *[_Link(*await asyncio.open_unix_connection(sock=end, limit=2**24)) for end in ours])

    async def load(self, job: Job) -> None:
        if failure := await self._orders.ask(job, _FAILURE):
            raise RankstreamError(failure)

    async def answer(self, records: Sequence[Record], active: Mapping[str, str]) -> Reply:
        reply: Reply = await self._batches.ask(Work(list(records), dict(active)), _REPLY)
        return reply

    async def prepare(self, algorithm: str, package_id: str) -> Refusal | None:
        refusal: Refusal | None = await self._orders.ask(Prepare(algorithm, package_id), _REFUSAL)
        return refusal

    async def retain(self, packages: Sequence[str]) -> None:
        # A batch that is on its way may still name a package that is about to go.
        async with self._batches.turn:
            pass
        await self._orders.ask(Retain(list(packages)), _FAILURE)

    async def ended(self) -> str:
        code = await self._system.wait()
        return f"exit code {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._system.kill()
        self._batches.close()
        self._orders.close()
