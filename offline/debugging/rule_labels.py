"""Rules as their code spells them, such as `Filter(keep=stock[action.id].units > 0)`."""

from collections.abc import Iterator

import msgspec

from rankstream.features.errors import brief
from rankstream.features.graph.candidates import RankInSource, ScoreInSource
from rankstream.features.graph.nodes import Constant, Expression, Field, Node, Operator, Pick, expression_of
from rankstream.features.graph.sources import ModelScore
from rankstream.features.graph.tables import Lookup
from rankstream.features.transforms.matches import Leaves
from rankstream.ranking.slate.policy import BoundRule


def label_of(bound: BoundRule) -> str:
    """A rule with the arguments that were given to it."""
    fields = ((field, getattr(bound.rule, field.name)) for field in msgspec.structs.fields(bound.rule))
    given = (f"{f.name}={_spelt(value)}" for f, value in fields if isinstance(value, Node) or value != f.default)
    return f"{type(bound.rule).__name__}({', '.join(given)})"


def operands(bound: BoundRule) -> dict[str, Expression]:
    """The values that a rule's arithmetic and comparisons start from, by how they are spelt."""

    def leaves(expression: Expression) -> Iterator[Expression]:
        if isinstance(expression.op, Operator):
            yield from (leaf for given in expression.inputs for leaf in leaves(given))
        elif not isinstance(expression.op, Constant):
            yield expression

    return {formula(leaf): leaf for expression in bound.inputs.values() for leaf in leaves(expression)}


def formula(expression: Expression, is_nested: bool = False) -> str:
    """An expression as code."""
    op = expression.op
    if isinstance(op, Operator):
        first, *others = (formula(given, is_nested=True) for given in expression.inputs)
        text = f"{first} {op.symbol} {others[0]}" if others else f"{op.symbol}({formula(expression.inputs[0])})"
        return f"({text})" if is_nested and others else text
    inputs = ", ".join(map(formula, expression.inputs))
    match op:
        case str():
            return op
        case Constant():
            return brief(op.value)
        case Field():
            return f"{inputs}.{op.name}"
        case Lookup():
            return f"{op.table.name}[{inputs}]"
        case Pick():
            return f"{('match_count', 'match_share')[op.row]}({', '.join(map(formula, expression.inputs[0].inputs))})"
        case Leaves():
            return inputs
        case RankInSource():
            return f"{op.source}.rank"
        case ScoreInSource():
            return f"{op.source}.score"
        case ModelScore():
            return f"score({op.model!r})"
    name = getattr(op, "name", None) or type(op).__name__.strip("_").lower()
    return f"{name}({inputs})" if inputs else name


def _spelt(value: object) -> str:
    if isinstance(value, Node):
        return formula(expression_of(value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelt, value))}]"
    return getattr(value, "__name__", None) or brief(value)
