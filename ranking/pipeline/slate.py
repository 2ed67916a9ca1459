"""Stage 9: the rules, the slots and exploration turn the scores into the ranking that is shown."""

from rankstream.features.columns.sorting import descending_order
from rankstream.ranking.messages.problems import NO_PARAMETERS
from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.slate.exploration import Exploration
from rankstream.ranking.slate.policy import Slate, apply_rules, place


def build_slates(batch: Batch) -> None:
    """Set each request's slate. Of degraded requests, only those that have no package explore, to train a first one."""
    policy = batch.program.policy
    has_slots = any(request.slots is not None for request in batch.requests)
    if policy.is_plain and not (batch.cause or has_slots):
        batch.slates = _sorted_slates(batch)
        return
    explores = batch.cause is None or batch.cause.code == NO_PARAMETERS
    exploration = policy.exploration if explores else Exploration()
    builders = batch.builders or apply_rules(batch.features, batch.scores, batch.program.slate_rules)
    batch.slates = [place(builder, exploration, builder.request.id) for builder in builders]


def _sorted_slates(batch: Batch) -> list[Slate]:
    frame = batch.features.frame
    order, slates = descending_order(batch.scores, frame.row_bounds), []
    for number, request in enumerate(batch.requests):
        ranked = order[frame.bounds[number] : frame.bounds[number + 1]]
        slates.append(Slate(ranked if request.top_k is None else ranked[: request.top_k]))
    return slates
