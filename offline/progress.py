"""The reporting of long work."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""A function that is told the stage of some work, how much of it is done, and its total where that is known."""


def no_progress(stage: str, done: int, total: int | None) -> None:
    """Report nothing."""
