"""The writers that turn a batch's columns into the parts of responses and audits. Each codec has one."""

from itertools import repeat
from typing import Any

import msgspec
import orjson

from rankstream.features.columns.layouts import Column, picked
from rankstream.features.columns.types import Array, Floats
from rankstream.features.runtime.batch import FeatureBatch
from rankstream.ranking.formats.audit_values import AuditValues, JsonAuditValues, PackedAuditValues
from rankstream.ranking.formats.packing import packed_counts, packed_numbers, packed_ranking
from rankstream.ranking.messages.responses import Ranked
from rankstream.ranking.slate.policy import Slate


class ColumnWriter:
    """The writer of plain Python values, which suits any format, and callers in this process."""

    def ranking(self, ids: Column, slate: Slate, scores: Floats | None) -> Any:
        """A response's ranking. With no `scores`, no entry has one."""
        ranked_ids = picked(ids.objects(), slate.actions)
        ranked_scores = repeat(None) if scores is None else scores[slate.actions].tolist()
        if not (slate.probabilities or slate.slots):
            return list(map(Ranked, ranked_ids, ranked_scores))
        probabilities, slots = slate.probabilities or repeat(None), slate.slots or repeat(None)
        return list(map(Ranked, ranked_ids, ranked_scores, probabilities, slots))

    def values(self, column: Column) -> Any:
        """A list of a column's values."""
        return list(column.objects())

    def numbers(self, values: Floats) -> Any:
        """A list of some numbers."""
        return values.tolist()

    def counts(self, matrix: Array) -> Any:
        """A list of the rows of a matrix of integers or of floats."""
        return matrix.tolist()

    def features(self, batch: FeatureBatch) -> AuditValues:
        """The feature values of a batch's audits."""
        return AuditValues(batch)


class PackingWriter(ColumnWriter):
    """The writer of ready MessagePack, which makes no Python object for each action."""

    def ranking(self, ids: Column, slate: Slate, scores: Floats | None) -> Any:
        if scores is None or slate.slots:
            return super().ranking(ids, slate, scores)
        return packed_ranking(ids.packed(), slate.actions, scores, slate.probabilities)

    def values(self, column: Column) -> Any:
        return msgspec.Raw(column.packed())

    def numbers(self, values: Floats) -> Any:
        return packed_numbers(values)

    def counts(self, matrix: Array) -> Any:
        return packed_counts(matrix)

    def features(self, batch: FeatureBatch) -> AuditValues:
        return PackedAuditValues(batch)


class JsonWriter(ColumnWriter):
    """The writer for JSON, which makes no Python object for each number of an audit."""

    def counts(self, matrix: Array) -> Any:
        return msgspec.Raw(orjson.dumps(matrix, option=orjson.OPT_SERIALIZE_NUMPY))

    def features(self, batch: FeatureBatch) -> AuditValues:
        return JsonAuditValues(batch)


PLAIN_WRITER = ColumnWriter()
