"""What one message may hold. docs/failures.md lists these limits."""

from typing import Any

from rankstream.ranking.messages.errors import InvalidMessage

MAX_MESSAGE_BYTES = 8 * 2**20
MAX_ACTIONS = 10_000
MAX_SLOTS, MAX_PAIRS = 1_000, 200_000
"""The limits on slots, and on slots times actions."""
MAX_ID_LENGTH = 1_000
MAX_LENGTH = 100_000
"""The limit on a string or a list. A message of no more bytes than this need not be checked for it."""


def check_lengths(value: Any, place: str = "$") -> None:
    """Refuse a string or a list that is too long, anywhere in plain dicts and lists."""
    if isinstance(value, dict):
        for name, item in value.items():
            check_lengths(item, f"{place}.{name}")
    elif isinstance(value, str | bytes | list | tuple):
        if len(value) > MAX_LENGTH:
            raise InvalidMessage(f"the length is {len(value)}; the limit is {MAX_LENGTH} - at `{place}`")
        if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
            for position, item in enumerate(value):
                check_lengths(item, f"{place}[{position}]")
