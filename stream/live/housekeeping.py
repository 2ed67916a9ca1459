"""The thread that keeps a worker's notes in Redis, and deletes the views that nobody keeps any more."""

import logging
import threading
from collections.abc import Sequence

from rankstream.features.errors import Unavailable
from rankstream.ranking.clock import unix_ms
from rankstream.stream.live.backfills import Backfills
from rankstream.stream.live.checkpoints import Checkpoints
from rankstream.stream.live.freshness import Freshness
from rankstream.stream.live.migrations import delete_former_view, former_declarations
from rankstream.stream.live.views import declared_views
from rankstream.stream.stores.redis import RedisStore
from rankstream.stream.telemetry.logs import Throttle

log = logging.getLogger(__name__)

_INTERVAL_S = 1.0
_RENEW_MS = 900_000
_UNUSED_MS = 86_400_000
"""A view that no worker has kept for this long is deleted."""
_SETTLED_MS = 3_600_000
"""After an outage of all workers, the others get this long to start and to renew their views."""


class Housekeeping:
    """One server's loop. `checkpoints` is `None` where there is no Kafka."""

    def __init__(
        self, store: RedisStore, kept: Sequence[Freshness], backfills: Backfills, checkpoints: Checkpoints | None
    ) -> None:
        self._store, self._backfills, self._checkpoints = store, backfills, checkpoints
        self._kept = {freshness.view.id: freshness for freshness in kept}
        self._started_ms = unix_ms()
        self._stopping, self._warnings = threading.Event(), Throttle(log)

    def run(self) -> None:
        """Work until `stop` is called."""
        while not self._stopping.is_set():
            try:
                self._renew_notes()
                self._delete_unused_views()
            except Unavailable as error:
                self._warnings.warning("live_data", str(error))
            self._stopping.wait(_INTERVAL_S)

    def stop(self) -> None:
        """Make `run` return."""
        self._stopping.set()

    def _renew_notes(self) -> None:
        renewed_ms = {view.id: view.declaration.renewed_ms for view in declared_views(self._store)}
        for view_id, freshness in self._kept.items():
            if renewed_ms.get(view_id, 0) < unix_ms() - _RENEW_MS:
                freshness.view.declare()
        self._backfills.renew()

    def _delete_unused_views(self) -> None:
        is_settled = unix_ms() - self._started_ms > _SETTLED_MS
        for declaration in former_declarations(self._store):
            is_taken_over = declaration.id in self._kept and self._kept[declaration.id].is_current
            if is_taken_over or unix_ms() - self._started_ms > _UNUSED_MS:
                delete_former_view(self._store, declaration.id)
        for view in declared_views(self._store) if is_settled else ():
            if view.id not in self._kept and view.declaration.renewed_ms < unix_ms() - _UNUSED_MS:
                if self._checkpoints and view.declaration.kind == "counter":
                    self._checkpoints.delete(view.id)
                view.delete()
