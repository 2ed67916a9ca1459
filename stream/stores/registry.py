"""The package stores that `--packages` can name."""

from collections.abc import Callable, Mapping
from pathlib import Path

from rankstream.stream.stores.folder import FolderStore
from rankstream.stream.stores.package_store import PackageStore
from rankstream.stream.stores.url import UrlStore

PACKAGE_STORES: Mapping[str, Callable[[str, str], PackageStore]] = {
    "": lambda place, namespace: FolderStore(Path(place), namespace),
}
"""The stores by their URL scheme. Any other scheme is left to fsspec."""


def open_package_store(place: str, namespace: str) -> PackageStore:
    """The store at a folder or a URL."""
    scheme = place.partition("://")[0] if "://" in place else ""
    return PACKAGE_STORES[scheme](place, namespace) if scheme in PACKAGE_STORES else UrlStore(place)
