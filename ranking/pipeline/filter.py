"""Stage 4: the rules that need no score say which actions a first stage may choose, and which it must."""

import numpy as np

from rankstream.ranking.pipeline.batch import Batch
from rankstream.ranking.slate.policy import apply_rules


def apply_filters(batch: Batch) -> None:
    """Apply the filters and pins. With no first stage, every action is scored and audited, so `slate` applies them."""
    first_stage = batch.program.first_stage
    if first_stage:
        values = batch.evaluate(first_stage.rule_values)
        batch.filtered = list(apply_rules(values, np.zeros(values.frame.size), first_stage.rules))
