"""The feature graph: what an algorithm declares. Nothing is computed here."""

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, overload

from rankstream.features.columns.types import FLOAT, STRING, DataType, data_type, field_types, list_of
from rankstream.features.errors import GraphError, brief
from rankstream.features.graph.counters import ACTION_KEY, IMPRESSION, CounterTable
from rankstream.features.graph.durations import parse_duration
from rankstream.features.graph.feature_types import AsCategorical, AsEmbedding, AsFeature, AsNumerical, AsText
from rankstream.features.graph.functions import PerRequestCall, PlainCall, VectorizedCall
from rankstream.features.graph.nodes import Expression, Function, Input, Node, P, R, apply, caller, expression_of
from rankstream.features.graph.sources import (
    ActionSource,
    Blob,
    Hyperparameter,
    ModelScore,
    Position,
    SharedSource,
    SlotSource,
)
from rankstream.features.graph.tables import Count, LogTable, Sum, Table

Name = str | tuple["Name | int | enum.Enum", ...]
"""A string, or parts that are joined with underscores: `("clicked", "brand", "count")`."""

FeedbackKey = str | tuple[str, ...] | Mapping[str, Node]

MAX_RECENT = 1_000
_MEMBER_NAME = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class Definition:
    """A named value or feature."""

    name: str
    expression: Expression
    is_feature: bool

    def __str__(self) -> str:
        op = self.expression.op
        kind = f"{op.type} feature" if self.is_feature and isinstance(op, AsFeature) else "value"
        return f"a {kind} at {self.expression.where}"


class Decorator(Protocol):
    """What `graph.numerical(node, ...)` and its like return: a decorator that turns a function into a node."""

    def __call__(self, function: Callable[P, R], /) -> Function[P, R]: ...


class Declare:
    """The type of `graph.value`, `graph.numerical` and their like, which declare from a node or a function of nodes.

        graph.numerical("price", candidate["price"])

        @graph.numerical(candidate["price"], usual_price)
        def price_gap(price, usual): ...

    A plain function is called for each row; `memoize=True` caches it on its arguments.
    `vectorized=True` passes arrays over the rows of many requests, so it must work elementwise.
    `per_request=True` passes arrays over one request's actions. `size` is an embedding's length.
    """

    def __init__(self, definitions: list[Definition], kind: type[AsFeature] | None) -> None:
        self._definitions = definitions
        self._kind = kind

    @overload
    def __call__(self, name: Name, node: Input, /, *, size: int | None = None) -> Node: ...

    @overload
    def __call__(
        self,
        first: Node = ...,
        /,
        *inputs: Input,
        name: Name | None = None,
        vectorized: bool = False,
        per_request: bool = False,
        memoize: bool = False,
        size: int | None = None,
    ) -> Decorator: ...

    def __call__(
        self,
        *inputs: Any,
        name: Name | None = None,
        vectorized: bool = False,
        per_request: bool = False,
        memoize: bool = False,
        size: int | None = None,
    ) -> Node | Decorator:
        where = caller()
        if size is not None and self._kind is not AsEmbedding:
            raise GraphError(f"{where}: only an embedding has a size")
        if inputs and isinstance(inputs[0], str | tuple):
            if len(inputs) != 2 or name or vectorized or per_request or memoize:
                raise GraphError(f"{where}: give a name and one node, or decorate a function of nodes")
            return Node(self._define(_join(inputs[0]), expression_of(inputs[1]), size, where))
        if vectorized + per_request + memoize > 1:
            raise GraphError(f"{where}: choose one of vectorized, per_request and memoize")
        expressions = tuple(map(expression_of, inputs))

        def decorate(function: Callable[P, R], /) -> Function[P, R]:
            joined = _join(name or str(getattr(function, "__name__", "")))
            by_array = PerRequestCall if per_request else VectorizedCall if vectorized else None
            op = by_array(function, joined) if by_array else PlainCall(function, joined, memoize)
            return Function(self._define(joined, Expression(op, expressions, where), size, where), function)

        return decorate

    def _define(self, name: str, expression: Expression, size: int | None, where: str) -> Expression:
        if not re.fullmatch(r"[^\s<>*?\[\]=]+", name):
            raise GraphError(f"{where}: {name!r} cannot be a name: it is empty, or has a space or <>*?[]=")
        if self._kind is None:
            expression = Expression(expression.op, expression.inputs, where)
        else:
            op = AsEmbedding(size) if self._kind is AsEmbedding else self._kind()
            expression = Expression(op, (expression,), where)
        self._definitions.append(Definition(name, expression, self._kind is not None))
        return expression


def _join(name: Name | int | enum.Enum) -> str:
    if isinstance(name, tuple):
        return "_".join(map(_join, name))
    if isinstance(name, enum.Enum):
        return name.value if isinstance(name.value, str) else name.name
    if isinstance(name, str | int):
        return str(name)
    raise GraphError(f"{caller()}: a name is made of strings, integers and enums, not {brief(name)}")


class FeatureGraph:
    """The values and features of one algorithm, over its `shared` and `action` types.

    `graph.shared`, `graph.action` and `graph.timestamp` are the request, and `graph.slot` is the place
    that an action is scored for. `graph.position` is where it was shown in training, and 1 anywhere else.
    `graph["name"]` refers to a value or a feature, also one that is declared later.

    >>> from rankstream import Action, FeatureGraph
    >>> from rankstream.testing import feature_values
    >>> graph = FeatureGraph(action=Action)
    >>> @graph.numerical(graph.action.id)
    ... def id_length(action_id):
    ...     return len(action_id)
    >>> feature_values(graph, "id_length", {"actions": [{"id": "abc"}]})
    [3.0]
    """

    __iter__ = None

    def __init__(self, *, action: type, shared: type | None = None, slot: type | None = None) -> None:
        self.action_type = action
        self.shared_type = shared
        self.slot_type = slot
        self.definitions: list[Definition] = []
        self.tables: dict[str, Table] = {}
        self.blobs: list[str] = []
        self.hyperparameters: dict[str, Any] = {}
        self.scored: set[str] = set()
        self.aliases: dict[str, Expression] = {}
        """The scores of the algorithms that it includes."""

        self.action = apply(ActionSource("action", action))
        self.shared = apply(SharedSource("shared", shared or type(None)))
        self.timestamp = apply(SharedSource("timestamp", int))
        self.slot = apply(SlotSource("slot", slot or type(None)))
        self.position = apply(Position())

        self.value = Declare(self.definitions, None)
        self.numerical = Declare(self.definitions, AsNumerical)
        self.categorical = Declare(self.definitions, AsCategorical)
        self.text = Declare(self.definitions, AsText)
        self.embedding = Declare(self.definitions, AsEmbedding)

    def __getitem__(self, name: Name) -> Node:
        return Node(Expression(_join(name)))

    def table(
        self,
        name: str,
        columns: Mapping[str, Any] | None = None,
        /,
        *,
        key: str | tuple[str, ...] | None = None,
        **named: Any,
    ) -> Table:
        """A lookup table. `key` names its key columns; by default the key is the first column.

        A column is `str`, `int`, `float`, `bool`, a `tuple[..., ...]` of one of those, or an `Embedding`.
        """
        types = {column: _column_type(column, given) for column, given in {**(columns or {}), **named}.items()}
        table = Table(name, types, (key,) if isinstance(key, str) else key, caller())
        self._add_table(table)
        return table

    def log_table(self, name: str, /, *, key: Node | tuple[Node, ...], **columns: Count | Sum) -> Table:
        """A table that training computes from the log, such as clicks by item.

        Each example sees it as it stood before that example. The package holds the latest.
        """
        for column, aggregate in columns.items():
            if not isinstance(aggregate, Count | Sum):
                raise GraphError(f"{caller()}: column {column!r} must be a Count or a Sum")
        nodes = tuple(map(expression_of, key if isinstance(key, tuple) else (key,)))
        names = tuple(f"key {part + 1}" for part in range(len(nodes)))
        table = LogTable(
            name, dict.fromkeys(columns, FLOAT), names, caller(), dict(zip(names, nodes, strict=True)), columns
        )
        self._add_table(table)
        return table

    def counter(self, name: str, /, *, window: str, key: FeedbackKey = ACTION_KEY, **columns: Count) -> Table:
        """A table that feedback keeps current: how often each event happened in the `window` before the request.

        `key` names one or more of the feedback's `keys`, or `"action"`. To rebuild the counter from a log that
        has no such keys, a field of the same name is used, or the node that a mapping gives for it.
        """
        if not columns or not all(isinstance(column, Count) for column in columns.values()):
            raise GraphError(f"{caller()}: a counter's columns are Counts, such as clicks=Count('click')")
        events = [column.event or IMPRESSION for column in columns.values()]
        return self._counter_table(name, dict.fromkeys(columns, FLOAT), key, events, window, None)

    def recent(self, name: str, /, *, key: FeedbackKey, event: str, size: int = 20, window: str = "7d") -> Table:
        """A live table with one column, `actions`, which lists the latest that had this event, oldest first."""
        if not 1 <= size <= MAX_RECENT:
            raise GraphError(f"{caller()}: size must be from 1 to {MAX_RECENT}")
        return self._counter_table(name, {"actions": list_of(STRING)}, key, [event], window, size)

    def _counter_table(
        self,
        name: str,
        types: Mapping[str, DataType],
        key: FeedbackKey,
        events: list[str],
        window: str,
        size: int | None,
    ) -> Table:
        try:
            window_ms = parse_duration(window)
        except (ValueError, TypeError) as error:
            raise GraphError(f"{caller()}: window: {error}") from None
        parts = (key,) if isinstance(key, str) else key
        if not (isinstance(parts, tuple | Mapping) and parts and all(isinstance(part, str) for part in parts)):
            raise GraphError(f'{caller()}: key takes the names of feedback keys, as in key="user" or {{"brand": node}}')
        nodes = {ACTION_KEY: self.action.id}
        for root, kind in ((self.action, self.action_type), (self.shared, self.shared_type)):
            nodes = {field: root[field] for field in (field_types(kind) if kind else ())} | nodes
        nodes |= parts if isinstance(parts, Mapping) else {}
        found = {part: expression_of(nodes[part]) for part in parts if part in nodes}
        lowered = tuple(event.strip().casefold() for event in events)
        table = CounterTable(name, types, tuple(parts), caller(), found, lowered, window_ms, size)
        self._add_table(table)
        return table

    def score(self, model: str, class_name: str | None = None) -> Node:
        """The score of one of the algorithm's models, or of an algorithm that it `uses`; or one class's probability.

        In training, each example gets it from a model that has seen only earlier examples.
        """
        self.scored.add(model)
        return apply(ModelScore(model, class_name))

    def blob(self, name: str, parse: Callable[[bytes], Any] = bytes) -> Node:
        """A node for a file in the package, which is parsed once by `parse`."""
        _check_member_name("blob", name, self.blobs)
        self.blobs.append(name)
        return apply(Blob(name, parse))

    def hyperparameter(self, name: str, default: Any) -> Node:
        """A JSON setting, which `--set NAME=VALUE` overrides. The package keeps the value."""
        if not name.isidentifier() or name in self.hyperparameters:
            raise GraphError(f"{caller()}: hyperparameter {name!r} is declared twice, or is no identifier")
        self.hyperparameters[name] = default
        return apply(Hyperparameter(name, default))

    def _add_table(self, table: Table) -> None:
        _check_member_name("table", table.name, list(self.tables))
        self.tables[table.name] = table


def _check_member_name(kind: str, name: str, taken: list[str]) -> None:
    if name in taken:
        raise GraphError(f"{caller()}: {kind} {name!r} is declared twice")
    if not _MEMBER_NAME.fullmatch(name):
        raise GraphError(f"{caller()}: {kind} {name!r} names a file, so use letters, digits and _.- only")


def _column_type(name: str, annotation: Any) -> DataType:
    declared = data_type(annotation)
    scalar = declared.item or declared
    for base in (str, int, float, bool):
        if scalar.annotation in (base, base | None):
            plain = data_type(base)
            return DataType("list", item=plain) if declared.item else plain
    if declared.size:
        return declared
    raise GraphError(
        f"{caller()}: column {name!r} is {annotation!r}; use str, int, float, bool, "
        "tuple[one of those, ...] or Embedding(size)"
    )
