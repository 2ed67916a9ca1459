"""The hook through which a user's function gives OAuth tokens to Kafka's clients."""

import logging
import pkgutil
import runpy
from typing import Any

from rankstream.features.errors import RankstreamError, Unavailable
from rankstream.stream.telemetry.logs import Throttle

_LATEST_EXPIRY_S = 1e11
_warnings = Throttle(logging.getLogger(__name__))


class TokenProvider:
    """A function in `file.py:name` or `module:name` that returns a token and its expiry.

    It is tried at once, because confluent-kafka reports only a timeout for a callback that raises.
    """

    def __init__(self, reference: str) -> None:
        self._reference = reference
        place, _, name = reference.rpartition(":")
        try:
            is_file = place.endswith(".py")
            self._function = runpy.run_path(place)[name] if is_file else pkgutil.resolve_name(f"{place}:{name}")
        except Exception as error:
            raise RankstreamError(
                f"cannot load the token provider {reference}, as file.py:name or module:name: {error!r}"
            ) from error
        self._token()

    def __call__(self, config: str) -> tuple[Any, ...]:
        """The `oauth_cb` of a client. After a failure, librdkafka asks again in ten seconds."""
        try:
            return self._token()
        except RankstreamError as error:
            _warnings.warning("token_failed", str(error))
            raise

    def _token(self) -> tuple[Any, ...]:
        try:
            given = self._function()
        except Exception as error:
            raise Unavailable(f"the token provider {self._reference} failed: {error!r}") from error
        match given:
            case (str(token), int(expiry_s) | float(expiry_s), *others) if expiry_s < _LATEST_EXPIRY_S:
                return token, float(expiry_s), *others
        raise RankstreamError(f"{self._reference} must return a token, and the time of its expiry in Unix seconds")
