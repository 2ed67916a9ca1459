"""Built-ins on text."""

from dataclasses import dataclass

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Objects
from rankstream.features.columns.types import DataType, data_type
from rankstream.features.graph.functions import PlainCall
from rankstream.features.graph.nodes import Node, Op, apply
from rankstream.features.transforms.words import split_words


def tokens(text: Node) -> Node:
    """A string's words, in lower case: for a text feature, or as a probe or a gallery.

    Text in a script without spaces gives each pair of neighbouring characters.

    >>> values(tokens(film.title))
    [('big', 'sleep'), ('up',)]
    """
    return apply(PlainCall(split_words, "tokens"), text, apply(_Revision()))


@dataclass(frozen=True)
class _Revision(Op):
    def result_type(self, *inputs: DataType) -> DataType:
        return data_type(int)

    def run(self, arguments: Arguments) -> Column:
        return Objects([arguments.frame.constants.revision])
