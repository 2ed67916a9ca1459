"""The state that `collect` of 0.1.0 and 0.2.0 left in a data directory.

Those releases logged no events, and recorded a forgotten user by their field and a digest of its value.
"""

import sqlite3
from collections.abc import Callable, Mapping
from typing import Any


class FormerlyForgotten(dict[tuple[str, bytes], int]):
    """The users whom those releases forgot."""

    def __init__(self, database: sqlite3.Connection, digest: Callable[[str], bytes]) -> None:
        has_table = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'forgotten'").fetchone()
        rows = database.execute("SELECT field, value, time FROM forgotten") if has_table else ()
        super().__init__(((field, value), time_ms) for field, value, time_ms in rows)
        self._digest = digest

    def time_ms(self, field: str, value: str) -> int:
        """The time at which a user was forgotten, or -1."""
        return self.get((field, self._digest(value)), -1) if self else -1


def has_logged_no_events(facts: Mapping[str, Any]) -> bool:
    """Whether one of those releases was the last to collect. The events of its examples are only in those."""
    return "parts" in facts and "events since" not in facts


def held_feedback(execute: Callable[..., Any]) -> list[tuple[int, int, bytes]]:
    """The feedback that was read for examples that are still open: a number, its arrival and its value."""
    return list(execute("SELECT rowid, time, value FROM held WHERE kind = 'feedback' ORDER BY rowid").fetchall())
