from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]
"""Told the stage of some long work, how much of it is done, and its total where that is known."""


def no_progress(stage: str, done: int, total: int | None) -> None:
    pass
