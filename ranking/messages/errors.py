"""The errors of messages."""

from rankstream.features.errors import RankstreamError


class InvalidMessage(RankstreamError):
    """A message breaks the wire format. The text names the field."""


class Contradiction(InvalidMessage):
    """A message has the right form, but its parts disagree with each other or with the clock."""
