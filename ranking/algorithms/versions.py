"""What two versions of an algorithm must agree on to run side by side."""

from rankstream.features.compiler.planner import definitions_by_name
from rankstream.features.errors import RankstreamError
from rankstream.features.graph.feature_graph import FeatureGraph
from rankstream.features.graph.nodes import Expression
from rankstream.features.graph.recipes import recipe
from rankstream.ranking.algorithms.algorithm import Algorithm


def check_shared_counters(first: Algorithm, second: Algorithm) -> None:
    """Refuse a counter whose key the two compute differently, since each would count where the other does not read."""
    others = {table.name: table.key_nodes for table in second.counter_tables}
    for table in first.counter_tables:
        for part, node in table.key_nodes.items():
            other_node = others.get(table.name, {}).get(part)
            if other_node and _recipe(first.graph, node) != _recipe(second.graph, other_node):
                raise RankstreamError(
                    f"{first} and {second} compute the key {part!r} of the counter {table.name!r} differently; give "
                    "the newer one's counter another name"
                )


def _recipe(graph: FeatureGraph, expression: Expression) -> object:
    named = definitions_by_name(graph)
    return recipe(expression, lambda name: _recipe(graph, named[name].expression))
