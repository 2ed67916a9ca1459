"""The search for what would break a ranker: features that leak the outcome or say nothing, and unmatched tables."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from rankstream.features.columns.layouts import Vocabulary
from rankstream.features.columns.types import Array, Floats
from rankstream.features.compiler.plan import Plan
from rankstream.features.errors import brief
from rankstream.features.graph.candidates import RankInSource, ScoreInSource
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.sources import ModelScore, Source
from rankstream.features.graph.tables import LogTable, Lookup, SourceTable
from rankstream.features.runtime.encoder import MISSING_CATEGORY, Encoder
from rankstream.offline.materialize.dataset import Dataset
from rankstream.offline.metrics import Rankings

_LEAK_AUC, _LEAK_SHARE = 0.97, 0.99
_LEAST_REQUESTS = 30
_BY_CHANCE = 1e-6
"""So unlikely must it be that some rows were all rewarded by luck."""
_SAMPLE_ROWS = 50_000


class Leak(Struct, frozen=True, tag=True):
    """A feature that seems to be known only after the outcome."""

    feature: str
    evidence: str

    def __str__(self) -> str:
        return f"feature {self.feature!r} seems to leak the outcome ({self.evidence})"


class UnmatchedTable(Struct, frozen=True, tag=True):
    """A table that has none of the keys that the examples ask for."""

    table: str
    key: str

    def __str__(self) -> str:
        return f"table {self.table!r} has none of the examples' keys, such as {self.key}"


Finding = Leak | UnmatchedTable


def constant_features(dataset: Dataset, encoder: Encoder) -> list[str]:
    """The features that never vary, apart from those that are always missing or 0, which the dataset has named."""
    numbers = zip(encoder.numerical, dataset.inputs.numbers.T, strict=False)
    constant = [name for name, values in numbers if values.min() == values.max() != 0]
    for name, values in zip(encoder.categorical, dataset.inputs.categories.T, strict=True):
        if values[0] != MISSING_CATEGORY and (values == values[0]).all():
            constant.append(name)
    return constant


def find_leaks(dataset: Dataset, encoder: Encoder) -> Iterator[Leak]:
    """The features that seem to leak the outcome."""
    numbers = dict(zip(encoder.numerical, dataset.inputs.numbers.T, strict=False))
    words = dict(zip(encoder.categorical, dataset.inputs.categories.T, strict=True))
    for name, (_, missing) in encoder.columns(dataset.inputs).items():
        evidence = leak_evidence(numbers.get(name, words.get(name)), missing, dataset.labels, dataset.groups)
        if evidence:
            yield Leak(name, evidence)


def can_leak(plan: Plan, step_id: int) -> bool:
    """Whether a step reads the request other than through counts, which hold only the past, or a checked model."""
    step = plan.steps[step_id]
    if isinstance(step.op, ModelScore):
        return False
    if isinstance(step.op, Lookup) and isinstance(step.op.table, LogTable | CounterTable | SourceTable):
        return False
    if isinstance(step.op, RankInSource | ScoreInSource):
        return can_leak(plan, step.inputs[1])
    return isinstance(step.op, Source) or any(can_leak(plan, given) for given in step.inputs)


def leak_evidence(values: Array | None, missing: Array, labels: Floats, groups: Array) -> str | None:
    """What shows that a column leaks, if anything does. `values` are numbers, categories as objects, or None."""
    labels = labels - max(labels.min(initial=np.inf), 0)  # Where grades start at 1, that is no reward.
    rewarded, is_number = labels > 0, values is not None and values.dtype != object
    cases = {"present": ~missing, "missing": missing}
    if values is not None:
        present = values[~missing][:_SAMPLE_ROWS]
        for usual, count in Counter(present.tolist()).most_common(1):
            if count > len(present) / 2:
                cases[f"not {usual:g}" if is_number else f"not {brief(usual)}"] = ~missing & (values != usual)
    for case, rows in cases.items():
        count, hits = int(rows.sum()), int(rewarded[rows].sum())
        if hits >= _LEAK_SHARE * count and rewarded.mean() ** hits < _BY_CHANCE and rewarded.mean() < 0.9:
            return f"{hits:,} of the {count:,} actions for which it is {case} were rewarded"

    sample = (groups % -(-len(labels) // _SAMPLE_ROWS) == 0).nonzero()[0]
    labels, groups, missing = labels[sample], groups[sample], missing[sample]
    if len(sample) < 2 * len(np.unique(groups)):
        groups = np.arange(len(sample)) // 100  # With one action a request, there is nothing to compare it with.
    scores = {"its absence": missing.astype(float)} if missing.any() else {}
    if values is not None and not missing.all():
        sampled = values[sample]
        scores["it"] = (
            np.where(missing, sampled[~missing].mean(), sampled) if is_number else _mean_labels(sampled, labels, groups)
        )
    for subject, score in scores.items():
        aucs = Rankings(labels, score, groups).auc()
        aucs = aucs[~np.isnan(aucs)]
        if len(aucs) >= _LEAST_REQUESTS and (auc := max(aucs.mean(), 1 - aucs.mean())) >= _LEAK_AUC:
            return f"{subject} alone tells the rewarded actions apart, with an AUC of {auc:.3f}"
    return None


def _mean_labels(words: Array, labels: Floats, groups: Array) -> Floats:
    """Each row's category's mean label in the other half of the requests."""
    half, codes = np.unique(groups, return_inverse=True)[1] % 2, 2 * Vocabulary().encode(words.tolist()).codes
    counts, sums = (np.bincount(codes + half, weights, codes.max(initial=0) + 2) for weights in (None, labels))
    return ((sums + labels.mean()) / (counts + 1))[codes + 1 - half]  # type: ignore[no-any-return]
