"""Access to files: the replacement of a local one in one step, and remote ones with no secret in a message."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rankstream.features.errors import RankstreamError, Unavailable

_SECRETS = re.compile(r"(?<=://).*@|\?.*")
"""A URL's user and password, and its query, which may be a signature."""


@contextmanager
def replacement_for(path: Path) -> Iterator[Path]:
    """A hidden file to write, with the same suffix. `path` is its old self or all of that, whenever this is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def without_secrets(url: str) -> str:
    """A URL without its user, password and query."""
    return _SECRETS.sub("", url)


@contextmanager
def reaching(url: str, name: str) -> Iterator[tuple[Any, str]]:
    """The URL's file system and its path there. Any failure becomes Unavailable, with no secret in its text."""
    import fsspec

    try:
        fsspec.get_filesystem_class(url.partition("://")[0])
    except (ImportError, ValueError) as error:
        raise RankstreamError(f"cannot use {name}: {error}") from None
    try:
        yield fsspec.core.url_to_fs(url, use_listings_cache=False)
    except Exception as error:  # Each protocol's library has errors of its own.
        cause = "nothing is there" if isinstance(error, FileNotFoundError) else str(error) or type(error).__name__
        for secret in _SECRETS.findall(url):
            for part in filter(None, (secret, unquote(secret.rstrip("@").partition(":")[2]))):
                cause = cause.replace(part, "")
        raise Unavailable(f"cannot use {name}: {cause}") from None
