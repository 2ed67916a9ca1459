"""Stage 8: the rules, the slots and exploration turn the scores into the ranking that is shown."""

from itertools import pairwise

from rankstream.models.pipeline.batch import Batch
from rankstream.models.slate.exploration import Exploration
from rankstream.models.slate.policy import Slate, apply_rules, place
from rankstream.models.wire.problems import NO_PARAMETERS


def build_slates(batch: Batch) -> None:
    """Set each request's slate. Of degraded requests, only those that have no package explore, to train a first one."""
    policy = batch.context.policy
    if not batch.cause and policy.is_plain and all(request.slots is None for request in batch.requests):
        negated, bounds = -batch.scores, pairwise(batch.features.frame.bounds)
        batch.slates = [
            Slate(negated[start:end].argsort(kind="stable")[: request.top_k].tolist())
            for request, (start, end) in zip(batch.requests, bounds, strict=True)
        ]
        return
    exploration = Exploration() if batch.cause and batch.cause.code != NO_PARAMETERS else policy.exploration
    builders = batch.builders or apply_rules(batch.features, batch.scores, policy.rules)
    batch.slates = [place(builder, exploration, builder.request.id) for builder in builders]
