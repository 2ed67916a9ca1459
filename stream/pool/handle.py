"""The parent's handle on one pool process."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.stream.pool.protocol import LENGTH_BYTES, Prepare, ProcessConfig, Refusal, Reply, Retain, Work, frame

_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
_REPLY = msgspec.msgpack.Decoder(Reply)
_REFUSAL = msgspec.msgpack.Decoder(Refusal | None)
_FAILURE = msgspec.msgpack.Decoder(str | None)


class ProcessDied(Exception):
    """The error of a call to a process that ended before it replied."""


class _Link(asyncio.BufferedProtocol):
    """Replies are decoded where they land: a stream reader would copy a batch's audits three more times."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self._buffer, self._filled = bytearray(2**16), 0
        self._arrived: asyncio.Future[None] | None = None

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.WriteTransport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if self._arrived and not self._arrived.done():
            self._arrived.set_exception(ProcessDied())

    def get_buffer(self, hint: int) -> memoryview:
        if self._filled == len(self._buffer):
            self._buffer = self._buffer + bytes(len(self._buffer))
        return memoryview(self._buffer)[self._filled :]

    def buffer_updated(self, count: int) -> None:
        self._filled += count
        whole = self._filled >= LENGTH_BYTES + int.from_bytes(self._buffer[:LENGTH_BYTES])
        if whole and self._arrived and not self._arrived.done():
            self._arrived.set_result(None)

    async def ask(self, message: Any, reply: "msgspec.msgpack.Decoder[Any]") -> Any:
        async with self.turn:
            if self._transport.is_closing():
                raise ProcessDied
            self._filled, self._arrived = 0, asyncio.get_running_loop().create_future()
            self._transport.write(frame(message, bytearray(LENGTH_BYTES)))
            await self._arrived
            return reply.decode(memoryview(self._buffer)[LENGTH_BYTES : self._filled])

    def close(self) -> None:
        self._transport.abort()


class Process:
    """One pool process. Each call raises `ProcessDied` if it ends before it replies."""

    def __init__(self, system: asyncio.subprocess.Process, batches: _Link, orders: _Link) -> None:
        self._system, self._batches, self._orders = system, batches, orders
        self.pid = system.pid
        self.schema_count = 0
        """How many of the pool's schemas it has been sent."""

    @staticmethod
    async def spawn() -> "Process":
        """A fresh interpreter: a fork would inherit librdkafka's threads in an unknown state."""
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        for end in (*ours, *theirs):
            # So that a whole batch crosses in one write. The system may grant less, or refuse.
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**21)
        descriptors = [end.fileno() for end in theirs]
        system = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "rankstream.stream.pool.main", *map(str, descriptors)),
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=descriptors,
            env=_ONE_THREAD | dict(os.environ),
        )
        for end in theirs:
            end.close()
        connect = asyncio.get_running_loop().create_unix_connection
        return Process(system, *[(await connect(_Link, sock=end))[1] for end in ours])

    async def load(self, config: ProcessConfig) -> None:
        """Give a new process its configuration, and wait until it has loaded the code."""
        failure = await self._orders.ask(config, _FAILURE)
        if failure:
            raise RankstreamError(failure)

    async def answer(self, work: Work) -> Reply:
        """The process's reply to a batch."""
        reply: Reply = await self._batches.ask(work, _REPLY)
        return reply

    async def prepare(self, algorithm: str, package_id: str) -> Refusal | None:
        """Have the process load and verify a package, and return its refusal if there is one."""
        refusal: Refusal | None = await self._orders.ask(Prepare(algorithm, package_id), _REFUSAL)
        return refusal

    async def retain(self, packages: Sequence[str]) -> None:
        """Have the process unload all other packages."""
        # A batch that is on its way may still name a package that is about to go.
        async with self._batches.turn:
            pass
        await self._orders.ask(Retain(list(packages)), _FAILURE)

    async def ended(self) -> str:
        """Wait until the process ends, and say how it did."""
        code = await self._system.wait()
        return f"exit code {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"

    async def cause_of_death(self) -> str:
        """How the process ended, after `ProcessDied`. It waits a little, since a kill could hide its exit code."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._system.wait(), 2)
        self.kill()
        return await self.ended()

    def kill(self) -> None:
        """End the process at once."""
        with suppress(ProcessLookupError):
            self._system.kill()
        self._batches.close()
        self._orders.close()
