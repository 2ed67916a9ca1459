"""A description of a graph's features and values, for people."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankstream.features.compiler.planner import check_graph, compile_plan, key_outputs
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.features.graph.nodes import Field
from rankstream.features.graph.sources import Blob, Hyperparameter, ModelScore
from rankstream.features.graph.tables import LogTable, Lookup


@dataclass(frozen=True)
class Entry:
    """The description of one feature or value."""

    name: str
    kind: str
    type: str
    scope: str
    inputs: list[str]
    """The nearest named things that it reads: values, request fields, table columns."""
    reads: list[str]
    """The same, taken apart: `items[shared.clicked].brand` reads `shared.clicked` and `items.brand`."""
    on: bool
    """Whether it is computed: a feature that is switched on, or a value that one of those needs."""


def list_definitions(graph: FeatureGraph, switched_on: Sequence[str]) -> list[Entry]:
    """An entry for each feature and value of a graph, in the order of their declaration."""
    plan = check_graph(graph)
    names = {plan.outputs[name]: name for name in reversed(plan.names)}

    def describe(step_id: int, subject: str, apart: bool) -> list[str]:
        step = plan.steps[step_id]
        if step.path:
            return [".".join(step.path) if len(step.path) > 1 or not apart else f"request.{step.path[0]}"]
        if names.get(step_id, subject) != subject and step_id != plan.outputs[subject]:
            return [names[step_id]]
        if isinstance(step.op, Blob | Hyperparameter):
            return [f"{type(step.op).__name__.lower()} {step.op.name}"]
        if isinstance(step.op, ModelScore):
            return [f"model {step.op.model}"]
        inputs = [text for given in step.inputs for text in describe(given, subject, apart)]
        if apart:
            if isinstance(step.op, Field) and (source := step.input_types[0].leaf).kind == "row":
                return [*inputs, f"{source.owner.name}.{step.op.name}"]
            return inputs
        if isinstance(step.op, Lookup):
            return [f"{step.op.table.name}[{', '.join(inputs)}]"]
        return [f"{inputs[0]}.{step.op.name}"] if isinstance(step.op, Field) else inputs

    used = compile_plan(graph, switched_on)
    log_tables = (table for table in used.tables.values() if isinstance(table, LogTable))
    computed = {*used.step_ids, *compile_plan(graph, (), extra=key_outputs(log_tables)).step_ids}
    entries = []
    for definition in graph.definitions:
        name, step_id = definition.name, plan.outputs[definition.name]
        step = plan.steps[step_id]
        inputs, reads = (list(dict.fromkeys(describe(step_id, name, apart))) for apart in (False, True))
        if definition.is_feature:
            kind, type_name, on = "feature", plan.spec(name).type_name, name in switched_on
        else:
            kind, type_name, on = "value", str(step.type), definition.expression in computed
        entries.append(Entry(name, kind, type_name, str(step.scope.name).lower(), inputs, reads, on))
    return entries
