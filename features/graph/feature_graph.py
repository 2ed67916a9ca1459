"""The feature graph: what an algorithm declares. Nothing is computed here."""

import copy
import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, overload

from rankstream.features.columns.types import FLOAT, STRING, DataType, data_type, field_types, list_of
from rankstream.features.errors import GraphError, brief, suggest
from rankstream.features.graph.candidates import Candidates, CandidateSource, NodesBySource, declare_candidates
from rankstream.features.graph.cells import Declarations, running_cell
from rankstream.features.graph.counters import ACTION_KEY, IMPRESSION, RESPONSE, CounterTable, field_name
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
from rankstream.features.graph.tables import LIVE_NAME, Count, ItemVectors, LiveTable, LogTable, Sum, Table, event_name

Name = str | tuple["Name | int | enum.Enum", ...]
"""A string, or parts that are joined with underscores: `("clicked", "brand", "count")`."""

EventKey = str | Node | tuple[str | Node, ...] | Mapping[str, Node]
"""The key of a counter or a log table: names of fields, nodes, or nodes by name."""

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

    def __init__(self, definitions: list[Definition], kind: type[AsFeature] | None, cells: Declarations) -> None:
        self._definitions, self._cells = definitions, cells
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
        definition = Definition(name, expression, self._kind is not None)
        outdated = self._cells.forget_earlier_run("value")
        if outdated:
            self._definitions[:] = [other for other in self._definitions if other.name not in outdated]
        if self._cells.replaces("value", name):
            self._definitions[:] = [definition if other.name == name else other for other in self._definitions]
        else:
            self._definitions.append(definition)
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
        self.declared_candidates: Candidates | None = None
        self.aliases: dict[str, Expression] = {}
        """The scores of the algorithms that it includes."""

        self.action = apply(ActionSource("action", action))
        self.shared = apply(SharedSource("shared", shared or type(None)))
        self.timestamp = apply(SharedSource("timestamp", int))
        self.slot = apply(SlotSource("slot", slot or type(None)))
        self.position = apply(Position())

        self._cells = Declarations()
        self.value = Declare(self.definitions, None, self._cells)
        self.numerical = Declare(self.definitions, AsNumerical, self._cells)
        self.categorical = Declare(self.definitions, AsCategorical, self._cells)
        self.text = Declare(self.definitions, AsText, self._cells)
        self.embedding = Declare(self.definitions, AsEmbedding, self._cells)

    def __getitem__(self, name: Name) -> Node:
        return Node(Expression(_join(name)))

    def as_it_stands(self) -> "FeatureGraph":
        """The graph itself, or in a notebook a copy, so that a later cell cannot change an algorithm that exists."""
        if running_cell() is None:
            return self
        graph = copy.copy(self)
        for name in ("definitions", "tables", "blobs", "hyperparameters", "scored"):
            setattr(graph, name, copy.copy(getattr(self, name)))
        return graph

    def table(
        self,
        name: str,
        columns: Mapping[str, Any] | None = None,
        /,
        *,
        key: str | tuple[str, ...] | None = None,
        live: bool = False,
        **named: Any,
    ) -> Table:
        """A lookup table. `key` names its key columns; by default the key is the first column.

        A column is `str`, `int`, `float`, `bool`, a `tuple[..., ...]` of one of those, or an `Embedding`.
        A `live` table is in no package: its rows come from the topic `rank.tables.NAME`, and change at any time.
        """
        types = {column: _column_type(column, given) for column, given in {**(columns or {}), **named}.items()}
        if not isinstance(live, bool):
            raise GraphError(f'{caller()}: live is True or False; declare a column of that name as {{"live": bool}}')
        if live and not re.fullmatch(LIVE_NAME, name):
            raise GraphError(f"{caller()}: {name!r} names a topic, so use up to 40 ASCII letters, digits and _.-")
        table = (LiveTable if live else Table)(name, types, (key,) if isinstance(key, str) else key, caller())
        return self.add_table(table)

    def log_table(
        self, name: str, /, *, key: EventKey = ACTION_KEY, window: str = "", half_life: str = "", **columns: Count | Sum
    ) -> Table:
        """A table that training computes from the log, such as clicks by item.

        It adds up all events, or those of the last `window`, or all with weights that halve in each `half_life`.
        Each example sees it as it stood before that example. The package holds the latest.
        """
        for column, aggregate in columns.items():
            if not isinstance(aggregate, Count | Sum):
                raise GraphError(f"{caller()}: column {column!r} must be a Count or a Sum")
        names, nodes = self._event_key(name, key)
        for part in (part for part in names if part not in nodes):
            raise GraphError(f"{caller()}: the key {part!r} is no field; {suggest(part, self._key_fields())}")
        types = dict.fromkeys(columns, FLOAT)
        return self.add_table(LogTable(name, types, names, caller(), nodes, *_durations(window, half_life), columns))

    def item_vectors(self, name: str, /, *, user: str, event: str, size: int = 32) -> Table:
        """A table with one column, `vector`, in which two actions are alike if the same users had `event` on both.

        `user` names a shared field of the log. Each example sees vectors that were learnt before its own time.
        """
        if not 2 <= size <= 512:
            raise GraphError(f"{caller()}: size must be from 2 to 512")
        columns = {"vector": DataType("embedding", size=size)}
        return self.add_table(ItemVectors(name, columns, None, caller(), event_name(event), user))

    def counter(
        self, name: str, /, *, key: EventKey = ACTION_KEY, window: str = "", half_life: str = "", **columns: Count
    ) -> Table:
        """A table that feedback keeps current: how often each event happened in the `window` before the request.

        With a `half_life` in place of the window, an event counts for half as much after each.
        Each part of the `key` comes from the feedback's `keys` under its name, or else from the feedback's request.
        """
        if not columns or not all(isinstance(column, Count) for column in columns.values()):
            raise GraphError(f"{caller()}: a counter's columns are Counts, such as clicks=Count('click')")
        if any(column.from_responses and column.event for column in columns.values()):
            raise GraphError(f"{caller()}: responses hold no events; use Count(from_responses=True) alone")
        events = [RESPONSE if c.from_responses else event_name(c.event or IMPRESSION) for c in columns.values()]
        return self._counter_table(name, dict.fromkeys(columns, FLOAT), key, events, (window, half_life), None)

    def recent(self, name: str, /, *, key: EventKey, event: str, size: int = 20, window: str = "7d") -> Table:
        """A counter with one column, `actions`, which lists the latest that had this event, oldest first."""
        if not 1 <= size <= MAX_RECENT:
            raise GraphError(f"{caller()}: size must be from 1 to {MAX_RECENT}")
        return self._counter_table(name, {"actions": list_of(STRING)}, key, [event_name(event)], (window, ""), size)

    def _counter_table(
        self,
        name: str,
        types: Mapping[str, DataType],
        key: EventKey,
        events: list[str],
        durations: tuple[str, str],
        size: int | None,
    ) -> Table:
        lengths_ms = _durations(*durations)
        if not any(lengths_ms):
            raise GraphError(f'{caller()}: a counter needs a window or a half_life, such as window="1h"')
        names, nodes = self._event_key(name, key)
        return self.add_table(CounterTable(name, types, names, caller(), nodes, *lengths_ms, tuple(events), size))

    def _event_key(self, table: str, key: EventKey) -> tuple[tuple[str, ...], dict[str, Expression]]:
        """The name of each part, and the node of each part that the request can give."""
        parts = key if isinstance(key, tuple | Mapping) else (key,)
        if not (parts and all(isinstance(part, str | Node) for part in parts)):
            raise GraphError(
                f'{caller()}: key takes names or nodes, as in key="user" or key=(graph.shared.user, brand)'
            )
        nodes, names = self._key_fields() | (dict(key) if isinstance(key, Mapping) else {}), list[str]()
        for number, part in enumerate(parts, 1):
            name = part if isinstance(part, str) else field_name(expression_of(part))
            if isinstance(part, Node):
                nodes[name := name if name and name not in names else f"{table} key {number}"] = part
            names.append(name)
        return tuple(names), {name: expression_of(nodes[name]) for name in names if name in nodes}

    def _key_fields(self) -> dict[str, Node]:
        nodes = {ACTION_KEY: self.action.id}
        for root, kind in ((self.action, self.action_type), (self.shared, self.shared_type)):
            nodes = {field: root[field] for field in (field_types(kind) if kind else ())} | nodes
        return nodes

    def candidates(self, /, *, exclude: Node | tuple[Node, ...] = (), **sources: CandidateSource) -> NodesBySource:
        """The sources that give a request its actions, if it leaves them out. They are in `rankstream.candidates`.

        `exclude` is a node, or several, with an id or a list of ids that are never candidates. The result has the nodes
        `NAME.score` and `NAME.rank` for each source, which have values for actions that the caller sent too.
        """
        if not self._cells.replaces("candidates", "") and self.declared_candidates:
            raise GraphError(f"{caller()}: the candidates are declared at {self.declared_candidates.where} already")
        self.declared_candidates, nodes = declare_candidates(self, sources, exclude)
        return nodes

    def score(self, model: str, class_name: str | None = None) -> Node:
        """The score of one of the algorithm's models, or of an algorithm that it `uses`; or one class's probability.

        In training, each example gets it from a model that has seen only earlier examples.
        """
        self.scored.add(model)
        return apply(ModelScore(model, class_name))

    def blob(self, name: str, parse: Callable[[bytes], Any] = bytes) -> Node:
        """A node for a file in the package, which is parsed once by `parse`."""
        if not self._cells.replaces("blob", name):
            _check_member_name("blob", name, self.blobs)
            self.blobs.append(name)
        return apply(Blob(name, parse))

    def hyperparameter(self, name: str, default: Any) -> Node:
        """A JSON setting, which `--set NAME=VALUE` overrides. The package keeps the value."""
        if not name.isidentifier() or (
            not self._cells.replaces("hyperparameter", name) and name in self.hyperparameters
        ):
            raise GraphError(f"{caller()}: hyperparameter {name!r} is declared twice, or is no identifier")
        self.hyperparameters[name] = default
        return apply(Hyperparameter(name, default))

    def add_table(self, table: Table) -> Table:
        """Declare a table of any kind, and return it."""
        _check_member_name("table", table.name, [] if self._cells.replaces("table", table.name) else list(self.tables))
        self.tables[table.name] = table
        return table


def _durations(window: str, half_life: str) -> tuple[int, int]:
    if window and half_life:
        raise GraphError(f"{caller()}: give a window or a half_life, and not both")
    try:
        return parse_duration(window or "0"), parse_duration(half_life or "0")
    except (ValueError, TypeError) as error:
        raise GraphError(f"{caller()}: {'window' if window else 'half_life'}: {error}") from None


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
