"""The compilation of a graph into numbered steps. Names, types and scopes are settled here, once."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from rankstream.features.columns.types import Scope, check_frozen, field_types
from rankstream.features.compiler.outputs import Excluded, FoundBy, KeyPart, Output, OutputName
from rankstream.features.compiler.plan import Path, Plan, Step
from rankstream.features.errors import GraphError, suggest
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.feature_graph import Definition, FeatureGraph
from rankstream.features.graph.functions import PlainCall
from rankstream.features.graph.nodes import Expression, Field, Op, RequestWide, expression_of
from rankstream.features.graph.sources import Hyperparameter, ModelScore, Source
from rankstream.features.graph.tables import EventTable, LiveTable, LogTable, Lookup, SourceTable


def definitions_by_name(graph: FeatureGraph) -> dict[str, Definition]:
    """A graph's features and values by name. It raises `GraphError` if a name is used twice."""
    named: dict[str, Definition] = {}
    for definition in graph.definitions:
        first = named.setdefault(definition.name, definition)
        if first is not definition:
            raise GraphError(f"{definition.name!r} is both {first} and {definition}; rename one")
    return named


def compile_plan(
    graph: FeatureGraph,
    names: Iterable[str],
    *,
    memoize: Mapping[str, bool] | None = None,
    volatile: Collection[str] = (),
    extra: Mapping[Output, Expression] | None = None,
    models: Mapping[str, Sequence[str]] | None = None,
) -> Plan:
    """The plan for these features or values, and for the `extra` outputs.

    `memoize` overrides the functions' own settings. The rows of `volatile` tables differ from one
    request to the next, so nothing that depends on them is kept. `models` gives the features of those whose scores
    are read, which become outputs too.
    """
    outputs: dict[OutputName, Expression] = {name: Expression(name, where="the model") for name in names}
    outputs.update((extra or {}).items())
    return _Compiler(graph, memoize or {}, volatile, models).plan(outputs)


def check_graph(graph: FeatureGraph) -> Plan:
    """Compile everything, used or not, so that a mistake shows before it is switched on."""
    for root in filter(None, (graph.action_type, graph.shared_type, graph.slot_type)):
        check_frozen(root)
    if "id" not in field_types(graph.action_type):
        raise GraphError(f"{graph.action_type.__name__} needs an id: derive it from rankstream.Action")
    if graph.slot_type and not {"id", "allowed"} <= field_types(graph.slot_type).keys():
        raise GraphError(f"derive {graph.slot_type.__name__} from rankstream.Slot")
    for table in graph.tables.values():
        if isinstance(table, EventTable):
            _check_log_key(graph, table)
        elif isinstance(table, SourceTable):
            _check_source_key(graph, table)
    plan = compile_plan(graph, definitions_by_name(graph), extra=candidate_outputs(graph))
    _check_candidates(graph, plan)
    return plan


def candidate_outputs(graph: FeatureGraph) -> dict[Output, Expression]:
    """A graph's sources and exclusions, as a plan's outputs."""
    declared = graph.declared_candidates
    if declared is None:
        return {}
    outputs: dict[Output, Expression] = {FoundBy(name): source.found for name, source in declared.sources.items()}
    return outputs | {Excluded(number): node for number, node in enumerate(declared.excluded)}


def _check_candidates(graph: FeatureGraph, plan: Plan) -> None:
    for output in candidate_outputs(graph):
        assert graph.declared_candidates
        step, where = plan.steps[plan.outputs[output]], graph.declared_candidates.where
        if step.scope.per_action:
            raise GraphError(
                f"{where}: {output} depends on an action, and there is none until the sources have run; a Popular "
                "whose `by` is an action's needs `within`"
            )
        if isinstance(output, Excluded) and (step.type.item or step.type).kind not in ("str", "int", "any"):
            raise GraphError(f"{where}: exclude takes ids, not {step.type}")


def _check_source_key(graph: FeatureGraph, table: SourceTable) -> None:
    plan = compile_plan(graph, (), extra=key_outputs([table]))
    if plan.models or any(isinstance(used, SourceTable) for used in plan.tables.values()):
        raise GraphError(f"{table.where}: the source {table.name!r} cannot be learnt from a source or a score")


def key_outputs(tables: Iterable[EventTable | SourceTable]) -> dict[Output, Expression]:
    """The parts of some tables' keys, as a plan's outputs."""
    return {KeyPart(table.name, part): node for table in tables for part, node in table.key_nodes.items()}


def _check_log_key(graph: FeatureGraph, table: EventTable) -> None:
    plan = compile_plan(graph, (), extra=key_outputs([table]))
    if (
        plan.models
        or plan.counter_tables
        or any(isinstance(used, LogTable | SourceTable) for used in plan.tables.values())
    ):
        raise GraphError(f"{table.where}: the key of {table.name!r} cannot depend on a log table, a counter or a score")
    if isinstance(table, CounterTable) and plan.has(Hyperparameter):
        raise GraphError(
            f"{table.where}: the key of {table.name!r} cannot depend on a hyperparameter, since its counts outlive "
            "a package; use a constant"
        )
    if any(plan.steps[step_id].type.item for step_id in plan.outputs.values()):
        raise GraphError(f"{table.where}: the key of {table.name!r} must be one value an action, not a list")


class _Compiler:
    def __init__(
        self,
        graph: FeatureGraph,
        memoize: Mapping[str, bool],
        volatile: Collection[str],
        models: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.steps: list[Step] = []
        self._graph, self._models = graph, models
        self._model_inputs: dict[OutputName, int] = {}
        self._roots = {
            op.name: op
            for node in (graph.action, graph.shared, graph.slot)
            if isinstance(op := expression_of(node).op, Source)
        }
        self._named = definitions_by_name(graph)
        self._memoize = memoize
        self._volatile = volatile
        self._visited: dict[Expression, int] = {}
        self._step_ids: dict[tuple[Op, tuple[int, ...]], int] = {}
        self._open_names: list[str] = []

    def plan(self, outputs: Mapping[OutputName, Expression]) -> Plan:
        step_ids = {name: self._add(expression, name) for name, expression in outputs.items()}
        return Plan(self.steps, step_ids | self._model_inputs, self._visited)

    def _add(self, expression: Expression, needed_by: OutputName) -> int:
        if expression in self._visited:
            return self._visited[expression]
        op = expression.op
        if isinstance(op, str):
            return self._follow(op, expression.where, needed_by)
        if isinstance(op, ModelScore) and op.model in self._graph.aliases:
            return self._add(self._graph.aliases[op.model], needed_by)
        inputs = tuple(self._add(given, needed_by) for given in expression.inputs)
        # An included graph reads this one's request and tables, so that equal steps are one.
        if isinstance(op, Source):
            op = self._roots.get(op.name, op)
        elif isinstance(op, Lookup):
            op = Lookup(self._graph.tables.get(op.table.name, op.table))
        elif isinstance(op, ModelScore):
            inputs = self._features_of(op.model, expression.where)
        if isinstance(op, PlainCall) and op.name in self._memoize:
            op = replace(op, memoize=self._memoize[op.name])
        if (op, inputs) not in self._step_ids:
            try:
                self.steps.append(self._step(op, inputs, needed_by))
            except GraphError as error:
                place = repr(needed_by) if isinstance(needed_by, str) else needed_by
                raise GraphError(f"{expression.where}: in {place}, {error}") from None
            self._step_ids[op, inputs] = len(self.steps) - 1
        step_id = self._visited[expression] = self._step_ids[op, inputs]
        return step_id

    def _features_of(self, model: str, where: str) -> tuple[int, ...]:
        if self._models is None:
            return ()
        if model not in self._models:
            raise GraphError(
                f"{where}: there is no model {model!r}; {suggest(model, [*self._models, *self._graph.aliases])}"
            )
        step_ids = {name: self._follow(name, where, name) for name in self._models[model]}
        self._model_inputs.update(step_ids.items())
        return tuple(step_ids.values())

    def _follow(self, name: str, where: str, needed_by: OutputName) -> int:
        if name not in self._named:
            raise GraphError(f"{where}: nothing is named {name!r}; {suggest(name, self._named)}")
        if name in self._open_names:
            cycle = [*self._open_names[self._open_names.index(name) :], name]
            raise GraphError(f"{where}: a cycle: {' -> '.join(cycle)}")
        self._open_names.append(name)
        step_id = self._add(self._named[name].expression, needed_by)
        self._open_names.pop()
        return step_id

    def _step(self, op: Op, inputs: tuple[int, ...], needed_by: OutputName) -> Step:
        given = [self.steps[step_id] for step_id in inputs]
        types = tuple(step.type for step in given)
        result = op.result_type(*types)
        scopes = tuple(step.scope for step in given)
        scope = reduce(or_, scopes, op.scope)
        level = max((step.level for step in given), default=0)
        varying = [step.anchors for step in given if step.scope]
        anchors = frozenset.intersection(*varying) if varying else frozenset()
        path: Path | None = None
        if isinstance(op, Lookup):
            level += 1
            if op.table.name in self._volatile or isinstance(op.table, CounterTable):
                anchors, scope = frozenset(), scope or Scope.SHARED
            else:
                if isinstance(op.table, LiveTable):  # Its row can change while the row that gave its key stays.
                    anchors, scope = frozenset(), scope or Scope.SHARED
                anchors |= {len(self.steps)} if scope and not result.item else set()
        elif isinstance(op, RequestWide | ModelScore):
            anchors = frozenset()
        elif isinstance(op, Source):
            path = (op.name,)
        elif isinstance(op, Field) and given[0].path:
            path = (*given[0].path, op.name)
        elif isinstance(op, PlainCall) and op.memoize:
            for step in given:
                if step.scope and step.type.leaf.kind in ("embedding", "row"):
                    raise GraphError(f"memoize cannot use {step.type} as a key: pass ids or columns")
        return Step(inputs, types, scopes, result, scope, op, level, anchors, path, needed_by)
