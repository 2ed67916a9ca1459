"""Stage 8: the rules, the slots and exploration turn the scores into the ranking that is shown."""

from itertools import pairwise

from rankstream.features.columns.sorting import descending_order
from rankstream.ranking.messages.problems import NO_PARAMETERS
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.slate.exploration import Exploration
from rankstream.ranking.slate.policy import Slate, apply_rules, place


def build_slates(batch: Batch) -> None:
    """Set each request's slate. Of degraded requests, only those that have no package explore, to train a first one."""
    policy = batch.context.policy
    if not batch.cause and policy.is_plain and all(request.slots is None for request in batch.requests):
        frame = batch.features.frame
        order = descending_order(batch.scores, frame.row_bounds)
        batch.slates = [
            Slate(order[start : end if request.top_k is None else min(end, start + request.top_k)])
            for request, (start, end) in zip(batch.requests, pairwise(frame.bounds), strict=True)
        ]
        return
    exploration = Exploration() if batch.cause and batch.cause.code != NO_PARAMETERS else policy.exploration
    builders = batch.builders or apply_rules(batch.features, batch.scores, batch.context.slate_rules)
    batch.slates = [place(builder, exploration, builder.request.id) for builder in builders]
