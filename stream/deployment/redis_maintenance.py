"""A worker's recurring work on Redis: it puts back the packages that serve, and deletes those that nothing names."""

from collections.abc import Sequence
from contextlib import suppress

from rankstream.features.errors import Unavailable
from rankstream.stream.deployment.heartbeats import needed_packages
from rankstream.stream.deployment.reloader import Reloader
from rankstream.stream.deployment.state_log import StateLog, stateless_packages
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.stores.stores import PackageLost, Stores


class RedisMaintenance:
    """One worker's upkeep of Redis. Its methods block, so they run on a thread."""

    def __init__(self, kafka: Kafka, stores: Stores, states: StateLog, reloader: Reloader) -> None:
        self.trouble: str | None = None
        """A message that names a package that serves and that no store has any more."""
        self._kafka, self._stores, self._states, self._reloader = kafka, stores, states, reloader

    def refill(self, package_ids: Sequence[str]) -> None:
        """Put back whatever Redis has lost of these packages."""
        try:
            for package_id in package_ids:
                self._reloader.refill(package_id, 0)
        except PackageLost as error:
            self.trouble = str(error)
            raise
        self.trouble = None

    def clean_up(self) -> None:
        """Delete the packages that no state and no heartbeat names."""
        if self._deletable(self._states):
            # Our view of the topic may lag behind a publish, so it is read afresh under the lock.
            store = self._stores.serving
            with suppress(Unavailable), store.lock(0) as confirm_lock, StateLog(self._kafka, store) as states:
                deletable = self._deletable(states)
                if deletable:
                    kept = self._stores.cached() - deletable
                    confirm_lock()
                    self._stores.retain(kept)

    def _deletable(self, states: StateLog) -> set[str]:
        """Nothing, while any state may be unknown."""
        if not states.latest or states.troubles:
            return set()
        needed = needed_packages(states.latest.values(), self._stores.serving)
        return self._stores.cached() - needed - stateless_packages(self._stores, states).keys()
