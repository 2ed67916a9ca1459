"""The built-in that takes the end of a history."""

from dataclasses import dataclass
from typing import Any

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Objects
from rankstream.features.columns.types import STRING, DataType, list_of
from rankstream.features.columns.values import to_texts
from rankstream.features.errors import GraphError
from rankstream.features.graph.nodes import Node, Op, apply, caller, require


def latest(history: Node, count: int, *, newest_first: bool = False) -> Node:
    """The last `count` ids of a list that is oldest first, as text. A single id stands for a list of one.

    >>> values(latest(graph.shared.seen, 3, newest_first=True))
    [('b', 'b', 'a'), ('b', 'b', 'a')]
    """
    if count < 1:
        raise GraphError(f"{caller()}: latest needs a count of at least 1")
    return apply(_Latest(count, newest_first), history)


@dataclass(frozen=True)
class _Latest(Op):
    count: int
    newest_first: bool

    def result_type(self, *inputs: DataType) -> DataType:
        require("a history", inputs[0].item or inputs[0], ("str", "int"), "an id or a list of ids")
        return list_of(STRING)

    def run(self, arguments: Arguments) -> Column:
        return Objects(list(map(self._of, arguments.objects(0))))

    def _of(self, history: Any) -> tuple[str, ...]:
        ids = to_texts(history[-self.count :] if isinstance(history, tuple | list) else [history])
        present = [action for action in ids if action is not None]
        return tuple(reversed(present) if self.newest_first else present)
