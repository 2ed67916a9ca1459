"""The codes and messages that tell a client why a request was not ranked."""

from rankstream.features.errors import FeatureError, Late, RankstreamError, Unavailable
from rankstream.ranking.messages.responses import Problem

_MESSAGE_LENGTH = 1000
NO_PARAMETERS, STALE_DATA = "no_parameters", "stale_data"


def problem(code: str, cause: object) -> Problem:
    """A problem whose message is cut to fit and made valid Unicode, since it may quote a user's exception."""
    return Problem(code, str(cause)[:_MESSAGE_LENGTH].encode(errors="backslashreplace").decode())


def cause_of(error: Exception) -> Problem:
    """The problem that a degraded response reports for an exception."""
    if isinstance(error, FeatureError):
        return problem("feature_failed", error)
    if isinstance(error, Unavailable):
        return problem("timeout" if isinstance(error, Late) else "lookup_failed", error)
    return problem(
        "scoring_failed", error if isinstance(error, RankstreamError) else f"{type(error).__name__}: {error}"
    )
