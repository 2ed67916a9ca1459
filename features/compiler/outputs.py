"""The names of a plan's outputs. A feature or a value goes by its own name, and anything else by a record."""

from msgspec import Struct


class Output(Struct, frozen=True):
    """The base of the outputs that the graph does not name. Its text is how a message names it."""


OutputName = str | Output


class KeyPart(Output, frozen=True):
    """One part of the key under which a log table or a counter counts an event."""

    table: str
    part: str

    def __str__(self) -> str:
        return f"the key {self.part!r} of {self.table!r}"


class ScoreTerm(Output, frozen=True):
    """A model's score or a value, as a term of what actions are ranked by."""

    name: str

    def __str__(self) -> str:
        return f"{self.name!r} in the score"


class FoundBy(Output, frozen=True):
    """What one source of candidates has found."""

    source: str

    def __str__(self) -> str:
        return f"the source {self.source!r}"


class Excluded(Output, frozen=True):
    """Some actions that are never candidates."""

    number: int

    def __str__(self) -> str:
        return "the `exclude` of the candidates"


class FirstStageScore(Output, frozen=True):
    """The score by which a first stage chooses actions."""

    def __str__(self) -> str:
        return "the first stage"


class RuleValue(Output, frozen=True):
    """One of the values that a rule reads, numbered from 1."""

    rule: str
    number: int

    def __str__(self) -> str:
        return f"{self.rule}, value {self.number}"


def describe_output(name: OutputName) -> str:
    """An output as a message names it."""
    return f"feature {name!r}" if isinstance(name, str) else str(name)
