"""The pause of Python's garbage collector for the work on one batch."""

import gc
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def without_collections(work: Callable[P, R]) -> Callable[P, R]:
    """The same work, with the garbage collector off. It would go over a batch's many objects and free none."""

    @wraps(work)
    def run_work(*arguments: P.args, **options: P.kwargs) -> R:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return work(*arguments, **options)
        finally:
            if was_enabled:
                gc.enable()

    return run_work
