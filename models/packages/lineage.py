"""The comparison of two packages' parts by age, so that refreshing tables and retraining never undo each other."""

from rankstream.models.errors import PackageError
from rankstream.models.packages.manifest import Manifest, Origin
from rankstream.models.packages.reader import PackageReader


def origin_of(manifest: Manifest, member: str) -> Origin:
    """How recent a member is. One with no record of its own is as old as its package."""
    return manifest.origins.get(member) or Origin(manifest.created)


def newer_members(published: Manifest, trained: Manifest) -> list[str]:
    """The tables and blobs of `published` that are newer than the files that `trained` was made from."""

    def is_newer(member: str) -> bool:
        origin, digest = origin_of(published, member), trained.members[member].sha256
        # A copy of the data directory gives an old file a new time.
        is_old = origin.updated > trained.origins[member].updated or origin.trained_with == digest
        return is_old and published.members[member].sha256 != digest

    return [member for member in trained.origins if member in published.members and is_newer(member)]


def have_same_models(left: Manifest, right: Manifest) -> bool:
    """Whether two packages hold the same models."""
    members = (member for name, info in left.models.items() for member in info.members(name))
    return left.models == right.models and all(left.members[member] == right.members[member] for member in members)


def check_keeps_model(package: PackageReader, published: PackageReader) -> None:
    """Refuse new tables that were packed with a model that `retrain` has since replaced."""
    new, old = package.manifest, published.manifest
    is_refresh = any(origin.updated > origin_of(old, member).updated for member, origin in new.origins.items())
    if old.retrained and is_refresh and (new.trained or new.created) < (old.trained or 0):
        raise PackageError(
            f"package {package.id} has new tables, but an older model than the one that `retrain` published in "
            f"{published.id}. `rankstream refresh ALGO --table NAME=FILE` keeps that model, "
            "and `force=True` replaces it"
        )
