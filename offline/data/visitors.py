"""Who made a logged request."""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec

from rankstream.offline.data.log import Logged

_USUAL_FIELDS = tuple(
    name + suffix for name in ("user", "visitor", "customer", "session") for suffix in ("", "_id", "Id", "id", ".id")
)


def shared_text(shared: Mapping[str, Any], field: str) -> str | None:
    """A shared field's value as text. `field` may be a path, such as `user.country`. Only a single value counts."""
    value: Any = shared.get(field)
    if value is None and "." in field:
        value = shared
        for name in field.split("."):
            value = value.get(name) if isinstance(value, dict) else None
    return None if value is None or isinstance(value, dict | list) else str(value)


def unit_of(logged: Logged, field: str | None) -> tuple[str | None, int]:
    """The field that names the user, and a hash of them. A request that names nobody is a unit by itself."""
    shared = logged.example.shared or {}
    shared = shared if isinstance(shared, dict) else msgspec.to_builtins(shared)
    found = ((name, shared_text(shared, name)) for name in ([field] if field else _USUAL_FIELDS))
    name, value = next((pair for pair in found if pair[1]), (None, f"{logged.clock}/{logged.example.id}"))
    digest = hashlib.blake2b(f"{name}={value}".encode(errors="surrogatepass"), digest_size=8).digest()
    return name, int.from_bytes(digest, signed=True)
