"""Progress as one line of a notebook's output, which is rewritten as the work goes on."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rankstream.offline.progress import Progress, no_progress

_EVERY_S = 0.2


@contextmanager
def shown(progress: Progress | None) -> Iterator[Progress]:
    """The caller's own function if there is one, or else a line in a notebook, or else silence."""
    ipython: Any = sys.modules.get("IPython")
    if progress or not hasattr(ipython and ipython.get_ipython(), "kernel"):
        yield progress or no_progress
        return
    line, due = ipython.display.display({"text/plain": "starting"}, raw=True, display_id=True), dict[str, float]()

    def update(stage: str, done: int, total: int | None) -> None:
        if time.monotonic() >= due.get(stage, 0):
            due[stage] = time.monotonic() + _EVERY_S
            count = f": {done:,} of {total:,}" if total else f": {done:,}" if done else ""
            line.update({"text/plain": stage + count}, raw=True)

    try:
        yield update
    finally:
        line.update({"text/plain": ""}, raw=True)
