"""What two versions of an algorithm must agree on to run side by side."""

from typing import Any

from rankstream.features.compiler.outputs import KeyPart
from rankstream.features.compiler.plan import Step
from rankstream.features.compiler.planner import compile_plan
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.counters import CounterTable
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.ranking.algorithms.algorithm import Algorithm


def check_shared_counters(first: Algorithm, second: Algorithm) -> None:
    """Refuse a counter whose key the two compute differently, since each would count where the other does not read."""
    others = {table.name: table for table in second.counter_tables}
    for table in first.counter_tables:
        other = others.get(table.name)
        for part in table.key_nodes.keys() & (other.key_nodes if other else ()):
            if other and _recipe(first.graph, table, part) != _recipe(second.graph, other, part):
                raise RankstreamError(
                    f"{first} and {second} compute the key {part!r} of the counter {table.name!r} differently; give "
                    "the newer one's counter another name"
                )


def _recipe(graph: FeatureGraph, table: CounterTable, part: str) -> list[tuple[Any, ...]]:
    plan = compile_plan(graph, (), extra={KeyPart(table.name, part): table.key_nodes[part]})
    return list(map(_description, plan.steps))


def _description(step: Step) -> tuple[Any, ...]:
    """What a step does, without the objects that each version has its own of."""
    code = getattr(getattr(step.op, "function", None), "__code__", None)
    body = code and (code.co_code, code.co_names)
    names = getattr(step.op, "name", None), getattr(getattr(step.op, "table", None), "name", None)
    return type(step.op), names, repr(getattr(step.op, "value", None)), body, step.path, step.inputs
