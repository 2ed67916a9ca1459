"""The errors of messages, packages and servers."""

from rankstream.features.errors import RankstreamError


class InvalidMessage(RankstreamError):
    """A message breaks the wire format. The text names the field."""


class Contradiction(InvalidMessage):
    """A message has the right form, but its parts disagree with each other or with the clock."""


class PackageError(RankstreamError):
    """A package is damaged, or does not fit the code. Trying again will not help."""


class Unavailable(RankstreamError):
    """A server cannot be reached, or has lost something. Trying again may help."""


class Denied(Unavailable):
    """A server refuses our credentials, or this use of it, until someone changes its rules."""


class Late(Unavailable):
    """A request's time ran out while it waited for a server."""


class Stale(Unavailable):
    """A live table or a counter is not known to be current, although its server answers."""


class Locked(Unavailable):
    """Another process holds a lock."""
