"""Business rules, as an algorithm or its hyperparameters declare them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct

from rankstream.features.columns.layouts import Column, object_array
from rankstream.features.columns.types import Array, DataType, Floats, Index
from rankstream.features.columns.values import to_floats
from rankstream.features.errors import BadValue
from rankstream.features.graph.nodes import Node
from rankstream.features.kernels import Doubles, Out, kernel
from rankstream.ranking.messages.requests import Id
from rankstream.ranking.slate.builder import FrequencyCap, MarginalRelevance, SlateBuilder
from rankstream.ranking.slate.diversity import Sets, codes_of, likeness_values

# A node in code. In code or hyperparameters: the name of a value or a feature, or a path such as "action.brand".
if TYPE_CHECKING:
    Value = str | Node
else:
    Value = str

_LARGEST = 1e100
_LAST_POSITION = 2**62

Positive = Annotated[int, Meta(ge=1)]


class Rule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, tag_field="rule"):
    """The base of the rules. A rule names the values that it reads, and applies them to a `SlateBuilder`."""

    precedes_shortlist: ClassVar[bool] = False
    """Whether a first stage must heed the rule when it chooses the actions to score."""

    @property
    def reads(self) -> Sequence[Value]:
        """The values that `apply` is given."""
        raise NotImplementedError

    @property
    def stand_in(self) -> bool | None:
        """The value for an action whose own cannot be had. With `None`, the whole rule is skipped instead."""
        return None

    def convert(self, column: Column, value_type: DataType) -> Any:
        """A batch's column of a value that the rule reads, as an array that `apply` gets one request's slice of."""
        return column.floats()

    def apply(self, builder: SlateBuilder, *values: Any) -> None:
        """Change one request's builder."""
        raise NotImplementedError


def _one_of(rule: Rule, first: str, second: str) -> None:
    if (getattr(rule, first) is None) == (getattr(rule, second) is None):
        raise ValueError(f"{type(rule).__name__} takes either `{first}` or `{second}`")


class Filter(Rule, frozen=True, tag="filter"):
    """A rule that shows only the actions for which `keep` is true, or all but those for which `drop` is.

    A missing value is not true. Where the value cannot be had at all, as in an outage, the action is left out, unless
    `on_failure` is `"keep"`.

    >>> ranking(Filter(drop="action.flagged"))
    ['a', 'b']
    """

    precedes_shortlist = True
    keep: Value | None = None
    drop: Value | None = None
    on_failure: Literal["drop", "keep"] = "drop"

    @property
    def stand_in(self) -> bool:
        return (self.on_failure == "keep") == (self.keep is not None)

    def __post_init__(self) -> None:
        _one_of(self, "keep", "drop")

    @property
    def reads(self) -> Sequence[Value]:
        return [value for value in (self.keep, self.drop) if value is not None]

    def apply(self, builder: SlateBuilder, *values: Any) -> None:
        _remove(values[0], self.keep is None, builder.utility.ravel())


class Boost(Rule, frozen=True, tag="boost"):
    """A rule that adds `by` times the value to the score. True is 1, and a missing value is 0.

    >>> ranking(Boost("action.flagged", by=0.75))
    ['a', 'c', 'b']
    """

    value: Value
    by: float = 1.0

    @property
    def reads(self) -> Sequence[Value]:
        return [self.value]

    def apply(self, builder: SlateBuilder, *values: Any) -> None:
        largest = _add(values[0], float(self.by), builder.utility.ravel())
        if not abs(largest) * abs(self.by) <= _LARGEST:
            raise BadValue(largest, f"a boost of at most {_LARGEST:g}")


class Pin(Rule, frozen=True, tag="pin"):
    """A rule that holds a position, from 1, for the best action for which `when` is true, or for one `action`.

    If the `position` is a value, each action that has one is pinned there, unless `when` is not true for it.

    >>> ranking(Pin(action="c", position=1))
    ['c', 'a', 'b']
    """

    precedes_shortlist = True
    when: Value | None = None
    position: Positive | Value = 1
    action: Id | None = None

    def __post_init__(self) -> None:
        if isinstance(self.position, int) or self.action is not None:
            _one_of(self, "when", "action")

    @property
    def reads(self) -> Sequence[Value]:
        return [value for value in (self.when, self.position) if not isinstance(value, int | np.integer | None)]

    def apply(self, builder: SlateBuilder, *values: Any) -> None:
        layers = [given.reshape(builder.utility.shape) for given in values]
        matches = np.ones(builder.utility.shape, bool)
        if self.when is not None:
            matches &= np.abs(layers[0]) > 0
        if self.action is not None:
            matches &= builder.among([self.action])
        if isinstance(self.position, int | np.integer):
            builder.claims.append((min(int(self.position), _LAST_POSITION) - 1, matches))
            return
        positions = np.where(matches & (layers[-1] >= 1), np.minimum(layers[-1], _LAST_POSITION), 0).astype(int)
        for position in np.unique(positions[positions > 0]).tolist():
            builder.claims.append((position - 1, positions == position))


class AtMost(Rule, frozen=True, tag="at-most"):
    """A rule that shows at most `count` actions with one value `of` something, in any `window` or else in all.

    Where only such actions are left, the ranking ends. With `relax`, they follow instead.

    >>> ranking(AtMost(1, of="action.brand"))
    ['a', 'c']
    """

    count: Positive
    of: Value
    window: Positive | None = None
    relax: bool = False

    @property
    def reads(self) -> Sequence[Value]:
        return [self.of]

    def convert(self, column: Column, value_type: DataType) -> Index:
        return codes_of(column)

    def apply(self, builder: SlateBuilder, *values: Any) -> None:
        looks_back = min(self.window - 1, builder.size) if self.window else builder.size
        builder.caps.append(
            FrequencyCap(values[0][: builder.size], min(self.count, builder.size), looks_back, self.relax)
        )


class Diversify(Rule, frozen=True, tag="diversify"):
    """A rule of maximal marginal relevance: `weight` trades score against likeness to the actions above.

    Likeness is the cosine of embeddings, the Jaccard index of lists, or the equality of other values.

    >>> ranking(Diversify(by="action.brand", weight=0.5))
    ['a', 'c', 'b']
    """

    by: Value
    weight: Annotated[float, Meta(ge=0, lt=1)] = 0.3

    @property
    def reads(self) -> Sequence[Value]:
        return [self.by]

    def convert(self, column: Column, value_type: DataType) -> Sets | Floats:
        return likeness_values(column)

    def apply(self, builder: SlateBuilder, *values: Any) -> None:
        builder.diversifiers.append(MarginalRelevance(values[0][0 : builder.size], self.weight / (1 - self.weight)))


class Adjust(Rule, frozen=True):
    """Your own rule: `function(scores, *values)` gets arrays over one request's actions, and returns new scores.

    NaN removes an action. One that an earlier rule removed has the score NaN, and stays removed.

    >>> ranking(Adjust(lambda scores: -scores))
    ['c', 'b', 'a']
    """

    function: Callable[..., Any]
    values: Sequence[Value] = ()

    @property
    def reads(self) -> Sequence[Value]:
        return self.values

    def convert(self, column: Column, value_type: DataType) -> Array | list[Any]:
        if value_type.kind in ("float", "int"):
            return column.floats().copy()
        # The form of an untyped value is chosen in `apply`, so that other requests have no say in it.
        return list(column.objects()) if value_type.kind == "any" else object_array(column.objects())

    def apply(self, builder: SlateBuilder, *values: Any) -> None:
        arrays = [_as_array(given).reshape(builder.utility.shape) for given in values]
        for layer, scores in enumerate(builder.utility):
            result = self.function(scores.copy(), *(array[layer] for array in arrays))
            if np.shape(result) != scores.shape or (np.abs(adjusted := np.asarray(result, float)) > _LARGEST).any():
                raise BadValue(result, f"a finite score or NaN for each of {builder.size} actions")
            scores[:] = np.where(np.isnan(scores), np.nan, adjusted)


def _as_array(values: Array | list[Any]) -> Array:
    if not isinstance(values, list):
        return values
    return to_floats(values) if all(isinstance(value, int | float | None) for value in values) else object_array(values)


@kernel
def _remove(values: Doubles, if_true: bool, utility: Out[Doubles]) -> None:
    for row in range(min(len(values), len(utility))):
        utility[row] = np.nan if (abs(values[row]) > 0) == if_true else utility[row]


@kernel
def _add(values: Doubles, factor: float, utility: Out[Doubles]) -> float:
    """Add the finite values, unless the largest of them, which is returned, would add too much."""
    largest = 0.0
    for value in values:
        largest = max(largest, abs(value)) if np.isfinite(value) else largest
    for row in range(min(len(values), len(utility)) if largest * abs(factor) <= _LARGEST else 0):
        utility[row] += factor * values[row] if np.isfinite(values[row]) else 0
    return largest


DeclaredRule = Filter | Boost | Pin | AtMost | Diversify
"""The rules that JSON can hold."""
