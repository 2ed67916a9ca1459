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
from rankstream.stream.pool.allocator import keep_freed_memory
from rankstream.stream.pool.executor import Executor
from rankstream.stream.pool.protocol import LENGTH_BYTES, Prepare, ProcessConfig, Retain, Work, frame
from rankstream.stream.telemetry import logs

_PR_SET_PDEATHSIG = 1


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
    """Answer batches on this thread and follow orders on another, until the parent has gone."""
    # A signal to the whole group is for the parent, which needs this process until it has drained.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        # A closed socket ends this process too, but not while a feature holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL.value)
    keep_freed_memory()
    batches, orders = map(_Link, sys.argv[1:])
    config = orders.receive(ProcessConfig)
    logs.configure(config.log_format)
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
        executor.execute(batches.receive(Work), batches.send)


if __name__ == "__main__":
    main()
