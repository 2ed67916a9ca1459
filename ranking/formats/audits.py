"""The splitting of an audit that is too large for one message, and the joining of its parts."""

from collections.abc import Sequence

import msgspec

from rankstream.features.columns.layouts import concatenated
from rankstream.features.graph.counters import Reading
from rankstream.features.runtime.versions import TableReading
from rankstream.ranking.formats.codec import Codec
from rankstream.ranking.messages.responses import Audit


def encode_audit(audit: Audit, codec: Codec, max_bytes: int) -> list[bytes]:
    """One message, or numbered parts that each hold some of the actions."""
    encoded = [codec.encode(audit)]
    if len(encoded[0]) <= max_bytes:
        return encoded
    audit = codec.load(encoded[0]).read(Audit)  # What a writer has made may be ready bytes, which cannot be sliced.
    while len(encoded) < len(audit.actions):
        largest = max(map(len, encoded))
        if largest <= max_bytes:
            break
        parts = min(len(audit.actions), len(encoded) * (largest // max_bytes + 1))
        encoded = [codec.encode(_part_of(audit, part, parts)) for part in range(parts)]
    return encoded


def _part_of(audit: Audit, part: int, parts: int) -> Audit:
    actions = _share_of(len(audit.actions), part, parts)
    counters, tables = {}, {}
    for name, counted in (audit.counters or {}).items():
        keys = _share_of(len(counted.keys), part, parts)
        counters[name] = Reading(counted.keys[keys], counted.rows[keys])
    for name, read in (audit.tables or {}).items():
        tables[name] = TableReading(read.versions[part::parts], read.unknown[part::parts])
    return msgspec.structs.replace(
        audit,
        actions=audit.actions[actions],
        shared={} if part else audit.shared,
        features={name: values[actions] for name, values in audit.features.items()},
        scores=audit.scores[actions],
        counters=counters or None,
        tables=tables or None,
        part=part,
        parts=parts,
    )


def _share_of(count: int, part: int, parts: int) -> slice:
    return slice(count * part // parts, count * (part + 1) // parts)


def _whole(readings: Sequence[Reading]) -> Reading:
    return Reading(
        [key for reading in readings for key in reading.keys], [row for reading in readings for row in reading.rows]
    )


def _all_versions(readings: Sequence[TableReading]) -> TableReading:
    return TableReading(concatenated(r.versions for r in readings), concatenated(r.unknown for r in readings))


def join_audit(parts: Sequence[Audit]) -> Audit:
    """The inverse of `encode_audit`'s split, from all the parts in any order."""
    parts = sorted(parts, key=lambda audit: audit.part or 0)
    counters = [part.counters for part in parts if part.counters]
    tables = [part.tables for part in parts if part.tables]
    return msgspec.structs.replace(
        parts[0],
        tables={name: _all_versions([table[name] for table in tables]) for name in tables[0]} if tables else None,
        counters={name: _whole([counter[name] for counter in counters]) for name in counters[0]} if counters else None,
        actions=[action for part in parts for action in part.actions],
        features={name: [value for part in parts for value in part.features[name]] for name in parts[0].features},
        scores=[score for part in parts for score in part.scores],
        part=None,
        parts=None,
    )
