"""The error of packages and their models."""

from rankstream.features.errors import RankstreamError


class PackageError(RankstreamError):
    """A package is damaged, or does not fit the code. Trying again will not help."""
