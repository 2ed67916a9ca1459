"""Commands in forks of one warm process, which spares each the imports and the loading of the kernels."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = str(Path(__file__).parents[2])
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.warm"])


def run(arguments, environment, stdin, cwd):
    """What `subprocess.run` gives for `rankstream` with these arguments."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("stdin", "stdout", "stderr")]
        for stream, content in zip(streams, (stdin, "", ""), strict=True):
            stream.write_text(content)
        process = _fork(arguments, environment, cwd, streams)
        try:
            process.join()
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, streams[1].read_text(), streams[2].read_text())


class Running:
    """A command that goes on running, with the parts of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, environment, log):
        log.write_text("")
        self._process = _fork(arguments, environment, None, [os.devnull, log, log])
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("rankstream", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _fork(arguments, environment, cwd, streams):
    inherited = dict(environment), cwd or os.getcwd(), os.sched_getaffinity(0)
    process = _context.Process(target=_main, args=(arguments, *inherited, streams))
    process.start()
    return process


def _main(arguments, environment, cwd, cpus, streams):
    from rankstream.cli import main

    os.sched_setaffinity(0, cpus)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.argv = ["rankstream", *arguments]
    sys.path[:] = [path for path in sys.path if path not in ("", ROOT)]
    sys.modules["__main__"] = type(sys)("__main__")
    for number, stream in enumerate(streams):
        os.dup2(os.open(stream, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY), number)
    sys.stdin = open(0)  # noqa: SIM115
    try:
        main()
    finally:
        atexit._run_exitfuncs()
