"""The evaluator, which computes a plan's outputs for a batch of requests."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from rankstream.features.columns.frame import Arguments, Constants, Frame, Layers, Request
from rankstream.features.columns.layouts import Column, Numbers, Objects
from rankstream.features.columns.types import Floats, Scope, data_type, field_types
from rankstream.features.compiler.fusion import fuse
from rankstream.features.compiler.number_calls import FeatureFailed
from rankstream.features.compiler.outputs import describe_output
from rankstream.features.compiler.plan import Plan, Step
from rankstream.features.errors import BadValue, FeatureError, RankstreamError
from rankstream.features.graph.feature_types import Tokens
from rankstream.features.graph.functions import Call, CallFailed, PerRequestCall
from rankstream.features.graph.nodes import Expression, Pick
from rankstream.features.graph.sources import Blob, ModelScore
from rankstream.features.runtime.batch import FeatureBatch, Layout
from rankstream.features.runtime.row_memo import memoized
from rankstream.features.runtime.schedule import Schedule, schedule_of
from rankstream.features.runtime.sources import TableReader

MAX_COST = 50_000_000
"""The limit on a request's actions times the length of a shared string or list that each of them is given."""
_FEW_ACTIONS = 500
"""With no more actions than this, the limit on a message's strings and lists keeps a request within `MAX_COST`."""

Score = Callable[[ModelScore, FeatureBatch], Floats]
"""A function that gives a model's score for each action row."""

Known = Mapping[Expression, Column]
"""The columns of some nodes that do not depend on actions, which another plan has computed for the same requests."""
Run = Callable[[Arguments], Column]


def no_score(op: ModelScore, batch: FeatureBatch) -> Floats:
    """The score of a model that is not there, which is missing."""
    return np.full(batch.frame.size, np.nan)


class Evaluator:
    """A plan that is ready to run, with what it has memoized across requests. It is not thread-safe."""

    def __init__(self, plan: Plan, constants: Constants | None = None, score: Score = no_score) -> None:
        self.plan, self.constants, self.score = plan, constants or Constants(), score
        self._slot_fields = [path[1:] for path in plan.reads if path[0] == "slot"]
        self.reads_slots = bool(self._slot_fields)
        fused = fuse(plan)
        self._layout = Layout(fused)
        self.steps = steps = fused.steps
        outputs = ((step_id, steps[step_id]) for step_id in fused.outputs.values())
        self._roots = list(dict.fromkeys(step.inputs[0] if isinstance(step.op, Pick) else at for at, step in outputs))
        calls = (step for step in steps if isinstance(step.op, Call) and not isinstance(step.op, PerRequestCall))
        repeated = {*self._roots, *(given for step in calls if step.scope.per_action for given in step.inputs)}
        self._repeated = {at for at in repeated if steps[at].scope is Scope.SHARED}
        """The shared steps whose value a function or a model gets once for each action."""
        self._constant_columns: list[Column | None] = [None] * len(steps)
        self._shared_fields = _shared_fields(steps, self._repeated)
        self._read_shared = attrgetter(*(f"shared.{name}" for name in self._shared_fields.values()), "id", "id")
        """A function from a request to those fields. The ids make its result a tuple, however few they are."""
        self._schedule = schedule_of(steps, self._roots, self._shared_fields)
        self._schedules_by_known: dict[tuple[int, ...], Schedule] = {}
        self.forget_rows()

    def evaluate(self, requests: Sequence[Request], reader: TableReader, known: Known | None = None) -> FeatureBatch:
        """The outputs for these requests: `start`, `fetch` and `compute` in one call."""
        batch = self.start(requests, known=known)
        self.fetch(batch, reader)
        self.compute(batch)
        return batch

    def start(
        self, requests: Sequence[Request], positions: Sequence[Sequence[int]] | None = None, known: Known | None = None
    ) -> FeatureBatch:
        """A batch in which nothing is computed yet. Only training knows the `positions` that actions were shown in."""
        layers = list(map(self._layers, requests)) if self.reads_slots else None
        columns = self._constant_columns.copy()
        for step_id, values in zip(self._shared_fields, zip(*map(self._read_shared, requests))):  # noqa: B905
            columns[step_id] = Objects(values)
        schedule = self._with_known(columns, known) if known else self._schedule
        frame = Frame(requests, self.constants, columns, self._compute_steps, layers, positions)
        return FeatureBatch(self._layout, frame, self._layout.plan, schedule)

    def _with_known(self, columns: list[Column | None], known: Known) -> Schedule:
        """Put known columns in their places, and return the schedule that leaves out what only they need."""
        by_step = {self.plan.step_ids[node]: column for node, column in known.items() if node in self.plan.step_ids}
        for step_id, column in by_step.items():
            columns[step_id] = column
        step_ids = tuple(by_step)
        if step_ids not in self._schedules_by_known:
            self._schedules_by_known[step_ids] = schedule_of(self.steps, self._roots, {*self._shared_fields, *step_ids})
        return self._schedules_by_known[step_ids]

    def fetch(self, batch: FeatureBatch, reader: TableReader) -> None:
        """Look up the batch's rows, with one call to the reader for each level of keys that depend on other rows."""
        frame = batch.frame
        frame.reader = reader
        for keys, does_arithmetic, level in batch.schedule.levels:
            (self._compute_quietly if does_arithmetic else self._compute_steps)(frame, keys)
            queries = []
            for _, step, op in level:
                try:
                    queries.append(op.query(Arguments(frame, step, frame.sizes[step.scope], step.input_types)))
                except BadValue as error:
                    raise _failure(error, step, frame) from error
            for (step_id, _, _), query, rows in zip(level, queries, reader.resolve(queries)):  # noqa: B905
                frame.columns[step_id] = rows if query.lists is None else query.lists.with_items(rows)

    def compute(self, batch: FeatureBatch) -> None:
        """Compute the outputs from the rows that were fetched. It raises `FeatureError` if any request fails."""
        self._compute_quietly(batch.frame, batch.schedule.order)
        batch.frame.reader = None  # It refers back to the frame, and such a cycle would wait for the garbage collector.

    @np.errstate(all="ignore")
    def _compute_quietly(self, frame: Frame, step_ids: Iterable[int]) -> None:
        self._compute_steps(frame, step_ids)

    @np.errstate(all="ignore")
    def compute_constants(self) -> None:
        """Compute the constants that need no table, which would otherwise delay the first batch."""
        frame = self.start(()).frame
        for step_id, step in enumerate(self.steps):
            if not step.scope and not step.level:
                frame.column(step_id)

    def forget_rows(self) -> None:
        """Drop what was memoized, apart from the constants."""
        self._runs = [
            (self._runner(at, step), step, int(step.scope), step.input_types) for at, step in enumerate(self.steps)
        ]

    def _runner(self, step_id: int, step: Step) -> Run:
        op = step.op
        if isinstance(op, ModelScore):
            return lambda arguments: Numbers(
                self.score(op, FeatureBatch(self._layout, arguments.frame, self._layout.plan, self._schedule))
            )
        if not step.scope:
            return partial(self._constant, step_id, op.runner())
        return op.runner() if step.memo_anchor is None else memoized(op.runner(), step)

    def _layers(self, request: Request) -> Layers:
        """Slots are of one kind if they agree in every field that is read."""
        kinds: dict[Any, tuple[int, Any]] = {}
        of_slots = []
        for slot in request.slots or ():
            read = tuple(repr(_field(slot, path)) for path in self._slot_fields)
            of_slots.append(kinds.setdefault(read, (len(kinds), slot))[0])
        return Layers([slot for _, slot in kinds.values()] or [None], of_slots)

    def _compute_steps(self, frame: Frame, step_ids: Iterable[int]) -> None:
        columns, sizes, runs, is_large = frame.columns, frame.sizes, self._runs, frame.size > _FEW_ACTIONS
        try:
            for step_id in step_ids:
                if columns[step_id] is None:
                    run, step, scope, types = runs[step_id]
                    column = run(Arguments(frame, step, sizes[scope], types))
                    if is_large and step_id in self._repeated:
                        _check_cost(column, frame)
                    columns[step_id] = column
        except RankstreamError:
            raise
        except FeatureFailed as failed:
            raise _failure(failed.__cause__, replace(step, needed_by=failed.feature), frame) from failed.__cause__
        except Exception as error:
            raise _failure(error, step, frame) from error

    def _constant(self, step_id: int, run: Run, arguments: Arguments) -> Column:
        step = self.steps[step_id]
        computed, key = {} if step.level else self.constants.computed, self._key(step)
        if key not in computed:
            computed[key] = run(arguments)
        column = self._constant_columns[step_id] = computed[key]
        return column

    def _key(self, step: Step) -> object:
        """What identifies a step in any plan of the same graph."""
        return step.op, *(self._key(self.steps[given]) for given in step.inputs)


def _shared_fields(steps: Sequence[Step], others: Container[int]) -> dict[int, str]:
    """The steps that only read a field of the shared context, which one call does for them all."""
    paths = {at: step.path for at, step in enumerate(steps) if step.path and step.type.kind != "float"}
    return {at: path[1] for at, path in paths.items() if len(path) == 2 and path[0] == "shared" and at not in others}


def _check_cost(column: Column, frame: Frame) -> None:
    for value, rows in zip(column.objects(), frame.counts, strict=True):
        length = _length(value) if rows > _FEW_ACTIONS else 0
        if length * rows > MAX_COST:
            raise CallFailed(
                f"each of {rows:,} actions would be given a shared value of length {length:,}; the limit on their "
                f"product is {MAX_COST:,}"
            )


def _length(value: Any) -> int:
    if isinstance(value, str | tuple):
        return len(value.joined if isinstance(value, Tokens) else value)
    struct = data_type(type(value)).owner
    fields = field_types(struct) if struct else ()
    return sum(_length(getattr(value, name)) for name in fields)


def _field(value: Any, path: Sequence[str]) -> Any:
    if value is None or not path:
        return value
    return (
        [_field(item, path) for item in value]
        if isinstance(value, tuple | frozenset)
        else _field(getattr(value, path[0]), path[1:])
    )


def _failure(error: BaseException | None, step: Step, frame: Frame) -> FeatureError:
    cause = str(error) if isinstance(error, BadValue | CallFailed) else f"{type(error).__name__}: {error}"
    if isinstance(step.op, Blob):
        cause = f"blob {step.op.name!r} could not be parsed: {cause}"
    request = f" on request {frame.requests[0].id!r}" if len(frame.requests) == 1 else ""
    return FeatureError(f"{describe_output(step.needed_by)} failed{request}: {cause}")
