"""A pool process. Batches arrive on one socket and orders on another, each as a length and MessagePack."""

import ctypes
import gc
import os
import signal
import socket
import sys
import threading
from typing import Any

import msgspec

from rankstream.features.errors import RankstreamError
from rankstream.models import frozen_code
from rankstream.models.wire.messages import Experiment, Record
from rankstream.stream.pool.executor import Executor, ProcessConfig, Task
from rankstream.stream.telemetry import logs

LENGTH_BYTES = 8
_PR_SET_PDEATHSIG = 1


class Prepare(msgspec.Struct, tag=True):
    algorithm: str
    parameters: str


class Retain(msgspec.Struct, tag=True):
    parameters: list[str]


class Work(msgspec.Struct, array_like=True):
    records: list[Record]
    active: dict[str, str]
    experiments: dict[str, Experiment]
    task: Task


_encoder = msgspec.msgpack.Encoder()


def frame(message: Any, buffer: bytearray) -> bytearray:
    _encoder.encode_into(message, buffer, LENGTH_BYTES)
    buffer[:LENGTH_BYTES] = (len(buffer) - LENGTH_BYTES).to_bytes(LENGTH_BYTES)
    return buffer


class _Link:
    def __init__(self, descriptor: str) -> None:
        self._socket = socket.socket(fileno=int(descriptor))
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)
        self._buffer = bytearray(LENGTH_BYTES)
        self._reader = self._socket.makefile("rb")

    def receive(self, expected: Any) -> Any:
        """Ends the process when the parent has gone, even while the other thread is stuck."""
        try:
            content = self._reader.read(int.from_bytes(self._reader.read(LENGTH_BYTES)))
            return msgspec.msgpack.decode(content, type=expected)
        except (OSError, msgspec.DecodeError):
            os._exit(0)

    def send(self, message: Any) -> None:
        try:
            self._socket.sendall(frame(message, self._buffer))
        except OSError:
            os._exit(0)


def _follow_orders(orders: _Link, executor: Executor) -> None:
    try:
        while True:
            order = orders.receive(Prepare | Retain)
            if isinstance(order, Prepare):
                orders.send(executor.prepare(order.algorithm, order.parameters))
            else:
                executor.retain(order.parameters)
                gc.collect()
                orders.send(None)
    finally:
        os._exit(1)


def main() -> None:
    # A signal to the whole group is for the parent, which needs this process until it has drained.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        # A closed socket ends this process too, but not while a feature holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL.value)
    batches, orders = map(_Link, sys.argv[1:])
    config = orders.receive(ProcessConfig)
    logs.configure(config.log_format)
    frozen_code.restore(config.sources)
    try:
        executor = Executor(config)
    except RankstreamError as error:
        orders.send(str(error))
        return
    # Imported modules are not garbage, and scanning them would make each full collection a long pause.
    gc.freeze()
    # While a package loads, a batch waits this long each time it needs the GIL back.
    sys.setswitchinterval(0.0002)
    orders.send(None)
    threading.Thread(target=_follow_orders, args=(orders, executor), daemon=True).start()
    while True:
        work = batches.receive(Work)
        batches.send(executor.answer(work.records, work.active, work.experiments, work.task))


if __name__ == "__main__":
    main()
