"""Computes a plan's outputs for a batch. Serving, training and replays all come through here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, TypeVar

import numpy as np

from rankstream.features.columns.frame import Arguments, Constants, Frame, Layers, Request
from rankstream.features.columns.layouts import Buffer, Column, Numbers, Rows, RowsById
from rankstream.features.columns.storage import Storage, storage_like
from rankstream.features.columns.types import Index
from rankstream.features.compiler.fusion import Pick, fuse
from rankstream.features.compiler.plan import FIRST_STAGE, Plan, Step
from rankstream.features.errors import BadValue, FeatureError, RankstreamError
from rankstream.features.graph.functions import CallFailed
from rankstream.features.graph.sources import Blob, ModelScore
from rankstream.features.graph.tables import Lookup, Lookups, Query
from rankstream.features.runtime.batch import FeatureBatch, Layout
from rankstream.features.runtime.counters import CounterLookups, CounterStore

Run = Callable[[Arguments], Column]
T = TypeVar("T")
R = TypeVar("R")


class Evaluator:
    """Holds what is memoized across requests, so it lives as long as one package. Not thread-safe."""

    def __init__(self, plan: Plan, constants: Constants | None = None, counters: CounterStore | None = None) -> None:
        self.plan = plan
        self._counters, self._is_live = counters, bool(plan.counter_tables)
        self._slot_fields = [path[1:] for path in plan.reads if path[0] == "slot"]
        self.reads_slots = bool(self._slot_fields)
        self._fused = plan = fuse(plan)
        self._layout = Layout(plan)
        outputs = ((slot, plan.steps[slot]) for slot in plan.outputs.values())
        self._roots = list(dict.fromkeys(s.inputs[0] if isinstance(s.op, Pick) else slot for slot, s in outputs))
        self._constants = constants or Constants()
        self._kept: list[Column | None] = [None] * len(plan.steps)
        self._first = self.plan.first and Evaluator(self.plan.first, self._constants)
        self.forget_rows()
        lookups = [(slot, s, s.op) for slot, s in enumerate(plan.steps) if isinstance(s.op, Lookup)]
        self._levels = [
            [lookup for lookup in lookups if lookup[1].level == level]
            for level in sorted({step.level for _, step, _ in lookups})
        ]

    def evaluate(
        self, requests: Sequence[Request], lookups: Lookups, positions: Sequence[Sequence[int]] | None = None
    ) -> FeatureBatch:
        """Raises FeatureError if any request fails; `isolating` finds out which. Only training gives `positions`."""
        live = CounterLookups(lookups, self._counters, requests) if self._is_live else None
        lookups, kept = live or lookups, None
        if self._first:
            kept = _shortlists(
                FeatureBatch(self._first._layout, self._first._frame(requests, lookups, None)), self.plan.shortlist
            )
            requests = list(map(_narrowed, requests, kept))
            positions = positions and [[own[row] for row in rows] for own, rows in zip(positions, kept, strict=True)]
        return FeatureBatch(self._layout, self._frame(requests, lookups, positions), live, kept)

    def _frame(self, requests: Sequence[Request], lookups: Lookups, positions: Sequence[Sequence[int]] | None) -> Frame:
        layers = list(map(self._layers, requests)) if self.reads_slots else None
        frame = Frame(requests, self._constants, list(self._kept), self._compute, layers, positions)
        with np.errstate(all="ignore"):
            for level in self._levels:
                queries = [_query(op, step, frame) for _, step, op in level]
                for (slot, step, op), rows in zip(level, lookups.resolve(queries), strict=True):
                    frame.columns[slot] = op.result(Arguments(frame, step), rows)
            for slot in self._roots:
                frame.column(slot)
        return frame

    def _layers(self, request: Request) -> Layers:
        """Slots are of one kind if they agree in every field that is read."""
        kinds: dict[Any, tuple[int, Any]] = {}
        of_slots = []
        for slot in request.slots or ():
            read = tuple(repr(_field(slot, path)) for path in self._slot_fields)
            of_slots.append(kinds.setdefault(read, (len(kinds), slot))[0])
        return Layers([slot for _, slot in kinds.values()] or [None], of_slots)

    def compute_constants(self) -> None:
        """Those that need no table. Otherwise the first batch computes them."""
        frame = Frame((), self._constants, list(self._kept), self._compute)
        with np.errstate(all="ignore"):
            for slot, step in enumerate(self._fused.steps):
                if not step.scope and not step.level:
                    frame.column(slot)

    def forget_rows(self) -> None:
        """Drop what was memoized on table rows, and keep the constants, which may be slow to parse."""
        self._runs = [self._score if isinstance(s.op, ModelScore) else _runner(s) for s in self._fused.steps]
        if self._first:
            self._first.forget_rows()

    def _score(self, arguments: Arguments) -> Column:
        op = arguments.step.op
        assert isinstance(op, ModelScore)
        return Numbers(self._constants.score(op, FeatureBatch(self._layout, arguments.frame)))

    def _compute(self, frame: Frame, slot: int) -> Column:
        step = self._fused.steps[slot]
        try:
            column = self._runs[slot](Arguments(frame, step))
        except RankstreamError:
            raise
        except Exception as error:
            raise _failure(error, step, frame) from error
        if not step.scope:
            self._kept[slot] = column
        return column


def _shortlists(batch: FeatureBatch, size: int) -> list[Index]:
    """In input order. Where no action has a score, as early in a training log, all pass."""
    scores = batch.by_action(FIRST_STAGE).floats()
    each = (
        scores[start : start + len(own.actions)]
        for own, start in zip(batch.frame.requests, batch.frame.bounds, strict=False)
    )
    return [np.sort((-own).argsort(kind="stable")[: None if np.isnan(own).all() else size]) for own in each]


def _narrowed(request: Request, rows: Index) -> Request:
    narrowed: Any = copy(request)
    narrowed.actions = tuple(map(request.actions.__getitem__, rows.tolist()))
    return narrowed  # type: ignore[no-any-return]


def _field(value: Any, path: Sequence[str]) -> Any:
    if value is None or not path:
        return value
    return (
        [_field(item, path) for item in value]
        if isinstance(value, tuple | frozenset)
        else _field(getattr(value, path[0]), path[1:])
    )


def _runner(step: Step) -> Run:
    run = step.op.runner()
    return run if step.memo_anchor is None else _RowMemo(run, step.memo_anchor).run


def _query(lookup: Lookup, step: Step, frame: Frame) -> Query:
    try:
        return lookup.query(Arguments(frame, step))
    except BadValue as error:
        raise _failure(error, step, frame) from error


def _failure(error: Exception, step: Step, frame: Frame) -> FeatureError:
    cause = str(error) if isinstance(error, BadValue | CallFailed) else f"{type(error).__name__}: {error}"
    if isinstance(step.op, Blob):
        cause = f"blob {step.op.name!r} could not be parsed: {cause}"
    request = f" on request {frame.requests[0].id!r}" if len(frame.requests) == 1 else ""
    return FeatureError(f"feature {step.needed_by!r} failed{request}: {cause}")


class _RowMemo:
    """Runs a step once for each cached table row, however many requests name that row."""

    def __init__(self, run: Run, anchor: int) -> None:
        self._run = run
        self._anchor = anchor
        self._reset(None)

    def _reset(self, store: RowsById | None) -> None:
        self._store = store
        self._positions = Buffer(np.intp)
        self._results: Storage | None = None
        self._count = 0

    def run(self, arguments: Arguments) -> Column:
        rows = arguments.frame.column(self._anchor)
        assert isinstance(rows, Rows)
        if not len(rows.ids):
            return self._run(arguments)
        if rows.store is not self._store:
            self._reset(rows.store)
        if (short := rows.ids.max() + 1 - self._positions.size) > 0:
            self._positions.extend(np.full(short, -1))
        positions = self._positions.data
        unknown = (positions[rows.ids] < 0).nonzero()[0]
        if len(unknown):
            slots, first = np.unique(rows.ids[unknown], return_index=True)
            column = self._run(Arguments(arguments.frame, arguments.step, unknown[first]))
            self._results = self._results or storage_like(column)
            before = self._results.nbytes()
            self._results.append(column)
            rows.store.memo_bytes += self._results.nbytes() - before + positions.itemsize * len(slots)
            positions[slots] = self._count + np.arange(len(slots))
            self._count += len(slots)
        assert self._results is not None
        return self._results.take(positions[rows.ids])


def isolating(work: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]) -> list[R | Exception]:
    """`work(items)`, with an exception in place of each item that makes it fail.

    The others get the result that they would have had alone.
    """
    try:
        return list(work(items)) if items else []
    except Exception as error:
        if len(items) == 1:
            return [error]
    middle = len(items) // 2
    return isolating(work, items[:middle]) + isolating(work, items[middle:])
