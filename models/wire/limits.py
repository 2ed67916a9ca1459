"""What one message or package may hold. docs/failures.md lists these limits."""

from typing import Any

from rankstream.models.errors import InvalidMessage

MAX_MESSAGE_BYTES = 8 * 2**20
MAX_ACTIONS = 10_000
MAX_SLOTS, MAX_PAIRS = 1_000, 200_000
"""The limits on slots, and on slots times actions."""
MAX_ID_LENGTH = 1_000
MAX_LENGTH = 100_000
"""The limit on a string or a list. A message of no more bytes than this need not be checked for it."""

MAX_MANIFEST_BYTES = 16 * 2**20
MAX_MEMBER_BYTES = 512 * 2**20
"""The limit on any member but a table, which is the most that Redis holds in one value."""
MAX_ROW_GROUP_BYTES = 2**30
MAX_TABLE_BYTES = 64 * 2**30
"""The limit on a table once it is unpacked, as is the one on a row group."""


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
