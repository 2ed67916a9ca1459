"""The scoring of shadow variants, which happens after their batch has been answered and only with time to spare."""

import math
from collections.abc import Sequence

from rankstream.ranking.messages.responses import Answer, Record
from rankstream.stream.kafka.request_consumer import BATCH_SIZE
from rankstream.stream.pool.protocol import Reply, Task
from rankstream.stream.pool.supervisor import Pool
from rankstream.stream.telemetry.metrics import Metrics

_LONGEST_WAIT_S = 0.1


async def shadow_audits(pool: Pool, metrics: Metrics, records: Sequence[Record], started: float) -> Sequence[Answer]:
    """The shadows' audits for each record, or none if the batch was full or had to wait."""
    waited_s = started - min(arrival or math.inf for _, arrival in records) / 1000
    reply = (
        await pool.attempt(records, Task("shadow"))
        if len(records) < BATCH_SIZE and waited_s < _LONGEST_WAIT_S
        else None
    )
    answers = reply.answers if isinstance(reply, Reply) else ()
    metrics.shadows["scored" if answers else "shed"] += len(records)
    return answers
