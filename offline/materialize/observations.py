"""The events of a log that a derived table is learnt from, as arrays."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rankstream.features.columns.actions import id_text
from rankstream.features.columns.layouts import Vocabulary, bounds_of
from rankstream.features.columns.types import Array, Index
from rankstream.features.compiler.outputs import KeyPart
from rankstream.features.counting import event_time_ms
from rankstream.features.graph.tables import SourceTable
from rankstream.features.runtime.batch import FeatureBatch, key_texts
from rankstream.offline.data.logged import Logged

Observation = tuple[str, Sequence[str], int, int]
"""An event's action, its contexts, its time, and its example's clock."""


class Observations(NamedTuple):
    """Some events. An event's contexts are its user, its group, or the actions before it, oldest first."""

    words: Array
    """The text of each code, in alphabetical order."""
    actions: Index
    times_ms: Index
    clocks: Index
    contexts: Index
    context_counts: Index

    def where(self, is_kept: Array) -> "Observations":
        """Some of the events."""
        actions, times_ms, clocks = (values[is_kept] for values in (self.actions, self.times_ms, self.clocks))
        contexts = self.contexts[is_kept.repeat(self.context_counts)]
        return Observations(self.words, actions, times_ms, clocks, contexts, self.context_counts[is_kept])

    @property
    def paired_actions(self) -> Index:
        """The action of each of the `contexts`."""
        return self.actions.repeat(self.context_counts)

    @property
    def distances(self) -> Index:
        """How many steps before its action each of the `contexts` is."""
        return bounds_of(self.context_counts)[1:].repeat(self.context_counts) - np.arange(len(self.contexts))


def observed(logged: Logged, event: str, contexts: Sequence[Sequence[str]]) -> Iterator[Observation]:
    """An example's outcomes of one event. `contexts` has those of each of its actions."""
    example = logged.example
    for position, outcomes in logged.outcomes.items():
        for outcome in (outcome for outcome in outcomes if outcome.event.casefold() == event):
            time_ms = event_time_ms(None if example.timestamp is None else outcome.timestamp, logged.clock)
            yield id_text(example.actions[position].id), contexts[position], time_ms, logged.clock


def observed_by_key(table: SourceTable, batch: Sequence[Logged], keys: FeatureBatch) -> Iterator[Observation]:
    """Some examples' outcomes of a table's event. `keys` has the outputs of `key_outputs`."""
    (part,) = table.key_nodes
    output = KeyPart(table.name, part)
    values = keys.values(output)
    groups = key_texts(output, [None if type(value) is tuple else value for value in values])
    histories = (value if type(value) is tuple else () for value in values)
    contexts = [history if group is None else (group,) for history, group in zip(histories, groups, strict=True)]
    for logged, start in zip(batch, keys.frame.bounds, strict=False):
        yield from observed(logged, table.event, contexts[start : start + len(logged.example.actions)])


class Gatherer:
    """The gatherer of some events into arrays."""

    def __init__(self) -> None:
        self._vocabulary, self._numbers, self._contexts = Vocabulary(), array("q"), array("q")

    def add(self, observations: Iterable[Observation]) -> None:
        """Add some events."""
        code_of = self._vocabulary.__getitem__
        for action, contexts, time_ms, clock in observations:
            self._numbers.extend((code_of(action), time_ms, clock, len(contexts)))
            self._contexts.extend(map(code_of, contexts))

    def observations(self) -> Observations:
        """All that was added, with codes that do not depend on the order of the log."""
        words, codes = np.unique(np.array(self._vocabulary.words[1:], object), return_inverse=True)
        actions, times_ms, clocks, context_counts = np.reshape(np.asarray(self._numbers), (-1, 4)).T
        contexts = codes[np.asarray(self._contexts) - 1]
        return Observations(words, codes[actions - 1], times_ms, clocks, contexts, context_counts)
