"""What differs between two sets of audits, feature by feature."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import msgspec

from rankstream.features.errors import RankstreamError, brief, suggest
from rankstream.features.graph.counters import Reading
from rankstream.features.runtime.versions import TableReading
from rankstream.offline.data.database import scratch_database
from rankstream.offline.data.files import DataError, read_lines
from rankstream.ranking.formats.audits import join_audit
from rankstream.ranking.formats.decoder import Decoder
from rankstream.ranking.goldens.records import close
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.requests import Id

_EXAMPLES = 3


class Features(msgspec.Struct, omit_defaults=True):
    """What is compared of an audit."""

    id: Id
    actions: list[Id]
    shared: dict[str, Any]
    features: dict[str, list[Any]]
    scores: list[float | None] = []
    counters: dict[str, Reading] | None = None
    tables: dict[str, TableReading] | None = None
    attempt: str | None = None
    part: int | None = None
    parts: int | None = None
    shadow: bool = False


class Example(msgspec.Struct):
    """One value that differs."""

    request: Id
    action: Id | None
    before: Any
    after: Any


class Change(msgspec.Struct):
    """The differences in one feature."""

    values: int = 0
    compared: int = 0
    requests: int = 0
    largest: float | None = None
    """The largest of the differences between two numbers."""
    examples: list[Example] = []

    @property
    def share(self) -> float | None:
        """The share of the values that differ, or `None` if none was compared."""
        return self.values / self.compared if self.compared else None


class AuditDiff:
    """The differences between two sets of audits.

    Numbers are equal within `tolerance`, as a share of their size or absolutely. `renames` maps old names to new.
    """

    def __init__(self, tolerance: float | None = None, renames: Mapping[str, str] | None = None) -> None:
        self._tolerances = () if tolerance is None else (tolerance, tolerance)
        self._renames = renames or {}
        self._changes: dict[str, Change] = defaultdict(Change)
        self._names: tuple[set[str], set[str]] = (set(), set())
        self.scores = Change()
        self.requests = dict.fromkeys(("compared", "only_before", "only_after", "degraded", "other_actions"), 0)

    @property
    def changed(self) -> dict[str, Change]:
        """The features that differ, by name."""
        return {name: change for name, change in self._changes.items() if change.values}

    def change(self, name: str) -> Change:
        """The differences in one feature."""
        return self._changes.get(name, Change())

    @property
    def removed(self) -> list[str]:
        """The features that only the earlier audits have."""
        return sorted(self._renamed - self._names[1])

    @property
    def added(self) -> list[str]:
        """The features that only the later audits have."""
        return sorted(self._names[1] - self._renamed)

    @property
    def _renamed(self) -> set[str]:
        return {self._renames.get(name, name) for name in self._names[0]}

    @property
    def differs(self) -> bool:
        """Whether anything differs."""
        return bool(self.changed or self.added or self.removed or self.scores.values or self.requests["other_actions"])

    def compare(self, before: Features, after: Features) -> None:
        """Add the differences between one request's two audits."""
        if not before.actions and not after.actions:
            return
        if not all(audit.shared or audit.features for audit in (before, after)):
            self.requests["degraded"] += 1
            return
        rows = {str(action): row for row, action in enumerate(after.actions)}
        if sorted(map(str, before.actions)) != sorted(map(str, after.actions)):
            self.requests["other_actions"] += 1
            return
        self.requests["compared"] += 1
        order = [rows[str(action)] for action in before.actions]
        for names, audit in zip(self._names, (before, after), strict=True):
            names.update(audit.shared, audit.features)
        for old in (*before.shared, *before.features):
            new = self._renames.get(old, old)
            if old in before.shared and new in after.shared:
                self._note(self._changes[new], before.id, [None], [before.shared[old]], [after.shared[new]])
            elif new in after.shared or new in after.features:
                values = _by_action(after, new)
                self._note(
                    self._changes[new], before.id, before.actions, _by_action(before, old), [values[i] for i in order]
                )
        if all(audit.scores and None not in audit.scores for audit in (before, after)):
            self._note(self.scores, before.id, before.actions, before.scores, [after.scores[row] for row in order])

    def _note(
        self, change: Change, request: Id, actions: Sequence[Any], old: Sequence[Any], new: Sequence[Any]
    ) -> None:
        change.compared += len(old)
        if old == new:
            return
        differing = [
            triple
            for triple in zip(actions, old, new, strict=True)
            if not close(triple[1], triple[2], *self._tolerances)
        ]
        change.values += len(differing)
        change.requests += bool(differing)
        for _, before, after in differing:
            if isinstance(before, int | float) and isinstance(after, int | float):
                change.largest = max(change.largest or 0, abs(after - before))
        if differing and len(change.examples) < _EXAMPLES:
            change.examples.append(Example(request, *differing[0]))

    def check_renames(self) -> None:
        """Refuse a rename of a feature that the audits lack."""
        for pair in self._renames.items():
            for name, known, side in zip(pair, self._names, ("first", "second"), strict=True):
                if name not in known:
                    raise RankstreamError(f"--rename: the {side} file has no feature {name!r}; {suggest(name, known)}")

    def lines(self) -> Iterator[str]:
        """The differences, as lines for people."""
        for name, change in self.changed.items():
            yield from _described(name, change)
        for heading, names in (("only before", self.removed), ("only after", self.added)):
            if names:
                yield f"{heading}: {', '.join(names)}"
        if self.scores.values:
            yield next(_described("(scores)", self.scores))
        count = self.requests["other_actions"]
        if count:
            yield f"{count:,} requests have other actions"

    def summary(self) -> dict[str, Any]:
        """The differences, as a record for JSON."""
        parts = {"changed": self.changed, "added": self.added, "removed": self.removed, "scores": self.scores}
        return {"differs": self.differs, "requests": self.requests, **parts}


def _by_action(audit: Features, name: str) -> list[Any]:
    return [audit.shared[name]] * len(audit.actions) if name in audit.shared else audit.features[name]


def _described(name: str, change: Change) -> Iterator[str]:
    by = "" if change.largest is None else f", by up to {change.largest:.4g}"
    yield f"{name}: {change.values:,} of {change.compared:,} values differ, in {change.requests:,} requests{by}"
    for example in change.examples:
        action = "" if example.action is None else f", action {brief(example.action)}"
        yield f"    request {brief(example.request)}{action}: {brief(example.before)} -> {brief(example.after)}"


def compare_files(before: Path, after: Path, diff: AuditDiff) -> None:
    """Add two files' differences to `diff`. Requests are matched by id, and of several attempts the first counts."""
    decoder = Decoder(Features)

    def rows() -> Iterator[tuple[str, bytes]]:
        for side, path in enumerate((before, after)):
            for place, line in read_lines(path):
                try:
                    audit = decoder.decode(b" " + line)
                    if {len(audit.actions)} != {len(audit.scores or audit.actions), *map(len, audit.features.values())}:
                        raise InvalidMessage("each feature needs one value for each action")
                except InvalidMessage as error:
                    raise DataError(f"{place}: not an audit: {error}") from None
                if not audit.shadow:
                    yield str(audit.id), bytes([side]) + line

    with scratch_database() as database:
        for _, lines in database.groups(rows()):
            old, new = (
                _first([decoder.decode(b" " + line[1:]) for line in lines if line[0] == side]) for side in (0, 1)
            )
            if old and new:
                diff.compare(old, new)
            else:
                diff.requests["only_before" if old else "only_after"] += 1
    if not (diff.requests["compared"] or diff.requests["other_actions"]):
        raise DataError(f"{before} and {after} have no scored request in common")
    diff.check_renames()


def _first(audits: Sequence[Features]) -> Features | None:
    if not audits or audits[0].part is None:
        return next(iter(audits), None)
    parts: dict[int | None, Any] = {audit.part: audit for audit in audits if audit.attempt == audits[0].attempt}
    return cast(Features, join_audit(list(parts.values())))
