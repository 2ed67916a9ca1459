"""The making up of requests from a sample of logged ones, so that a package holds nobody's request.

Shared fields, lists and actions are mixed between requests. A value stays if it describes an action, or if
several people have it. Any other text, and every id of a person, is replaced.
"""

import random
import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, timedelta
from enum import IntEnum
from typing import Any

import msgspec

from rankstream.features.columns.types import ANY, DataType, field_types
from rankstream.ranking.goldens.records import Inputs

_COMMON = 3
"""A value is common if this many people have it, and a word if this many values do."""
_ADDED_ACTIONS = 8
_PERSON = re.compile(
    r"(.*[._])?(user|visitor|customer|session|member|shopper|buyer|reader|viewer|listener|player|patient|guest|person"
    r"|subscriber|account|cookie|e_?mail|phone|ip|uid)([._]?(id|uuid|key|name|address|number|hash|token))?s?"
)
_WORD = re.compile(r"[^\W\d_]+|\d+")
_ALPHABETS = (string.digits, "abcdef", "ABCDEF", string.ascii_lowercase[6:], string.ascii_uppercase[6:])

Path = tuple[str, ...]


class Likeness(IntEnum):
    """How near a made-up request stays to a real one. Feature code that parses a field may need a higher one."""

    LOW = 0
    SAME_FORM = 1
    """A replaced value keeps its length and its punctuation, and the shared fields come from one request."""
    SAME_VALUES = 2
    """Only the ids of people are replaced."""


class Recombiner:
    """A maker of requests.

    `catalogue` holds the keys and cells that describe actions, and `users` who made each request.
    """

    def __init__(
        self,
        sample: Sequence[Inputs],
        types: Mapping[str, DataType],
        catalogue: Iterable[Any],
        users: Sequence[int] = (),
    ) -> None:
        self._sample, self._types, self._random = sample, types, random.Random(0)
        self._likeness = Likeness.LOW
        self._replaced: dict[Any, Any] = {}
        self._counts = _count_people(sample, users or range(len(sample)))
        self._numbers: dict[Path, list[float]] = defaultdict(list)
        self._words = Counter[tuple[Path, str]]()
        for path, value in sorted(self._counts, key=repr):
            if isinstance(value, str):
                self._words.update((path, word) for word in set(_WORD.findall(value.casefold())))
            else:
                self._numbers[path].append(value)
        described = (leaf for inputs in sample for leaf in _leaves(inputs["action"], ()))
        self._public = {str(value) for path, value in described if not _names_person(path)}
        self._public |= {str(value) for cell in catalogue for _, value in _leaves(cell, ()) if type(value) is not float}
        self._public_words = {word for text in self._public for word in _WORD.findall(text.casefold())}

    def like(self, inputs: Inputs, likeness: Likeness) -> Inputs:
        """A request with these actions among others, and at most some of these shared fields."""
        self._likeness, self._replaced = likeness, {}
        others = [other for other in self._sample if other is not inputs] or [inputs]
        made: Inputs = {name: value for name, value in inputs.items() if name != "counters"}
        made["action"] = self._actions(inputs["action"], self._random.choice(others)["action"])
        if "shared" in inputs:
            donor = self._random.choice(others)
            made["shared"] = self._shared(
                (inputs if not likeness or self._random.random() < 0.5 else donor)["shared"],
                [other["shared"] for other in others],
                (),
                self._types["shared"],
            )
        if inputs.get("timestamp") is not None:
            made["timestamp"] = inputs["timestamp"] + self._random.randrange(1, 600_000)
        return made

    def _actions(self, actions: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        ids = {action.get("id") for action in actions} - {None}
        added = [action for action in others if action.get("id") not in ids][:_ADDED_ACTIONS]
        mixed = [*actions, *added]
        self._random.shuffle(mixed)
        return [self._without_people(action, (), self._types["action"].item or ANY) for action in mixed]

    def _without_people(self, value: Any, path: Path, declared: DataType) -> Any:
        if isinstance(value, dict):
            return {name: self._without_people(value[name], (*path, name), _field(declared, name)) for name in value}
        if not _names_person(path):
            return value
        if isinstance(value, list | tuple):
            return [self._without_people(item, path, declared.item or ANY) for item in value]
        return self._scalar(value, path, declared)

    def _shared(self, value: Any, others: Sequence[Any], path: Path, declared: DataType) -> Any:
        """`others` are what other requests have in this place."""
        if isinstance(value, dict):
            names, fields = list(value), {}
            # One field at least is another request's.
            foreign = self._random.choice(names) if len(names) > 1 else None
            for name in names:
                theirs = [other[name] for other in others if isinstance(other, dict) and name in other]
                swaps = theirs and not self._likeness and (name == foreign or self._random.random() < 0.5)
                inner = self._random.choice(theirs) if swaps else value[name]
                key = name if declared.kind == "struct" else self._scalar(name, path, ANY)
                fields[key] = self._shared(inner, theirs, (*path, name), _field(declared, name))
            return fields
        if isinstance(value, list | tuple):
            return self._list(
                value, [other for other in others if isinstance(other, list | tuple) and other], path, declared
            )
        return self._scalar(value, path, declared)

    def _list(self, items: Sequence[Any], others: Sequence[Any], path: Path, declared: DataType) -> list[Any]:
        """Of the same length, with most items from the same position of other lists."""
        mixed = []
        for position, item in enumerate(items):
            theirs = [other[position % len(other)] for other in self._random.sample(others, min(3, len(others)))]
            chosen = self._random.choice([item, *theirs]) if position or not theirs else theirs[0]
            mixed.append(self._shared(chosen, theirs, path, declared.item or ANY))
        return mixed

    def _scalar(self, value: Any, path: Path, declared: DataType) -> Any:
        if value is None or isinstance(value, bool) or value == "":
            return value
        is_person = _names_person(path)
        is_id = is_person or bool(path and re.search(r"(^id|_id|Id|ID)$", path[-1]))
        is_common = self._counts[path, value] >= _COMMON and not is_id
        if not is_person and (is_common or str(value) in self._public or self._likeness == Likeness.SAME_VALUES):
            return value
        if (path, value) not in self._replaced:
            replacements = (made for made in self._replacements(value, path, is_id) if fits(made, declared))
            self._replaced[path, value] = next(replacements, value)  # None fits an enum, which names nobody.
        return self._replaced[path, value]

    def _replacements(self, value: Any, path: Path, is_id: bool) -> Iterator[Any]:
        if not isinstance(value, str):
            if is_id and not self._likeness:
                yield self._random.randrange(2**30, 2**31)
            between = (value + self._random.choice(self._numbers[path] or [value])) / 2
            yield int(between) + is_id if isinstance(value, int) else between * self._random.uniform(0.99, 1.01)
            yield int(between)
            return
        with suppress(ValueError, OverflowError):
            day = date.fromisoformat(value[:10]) - timedelta(self._random.randrange(1, 400))
            yield from [f"{day}{value[10:]}"] * (value[4:8:3] == "--")
        if not self._likeness and (is_id or not (value.isalpha() or " " in value)):
            yield f"made-up-{self._random.randrange(10**9)}"
        for _ in range(20):
            yield _WORD.sub(lambda word: self._word(word[0], path, is_id), value)

    def _word(self, word: str, path: Path, is_id: bool) -> str:
        is_common = self._words[path, word.casefold()] >= _COMMON
        if (is_common and not (is_id and word.isdigit())) or (not is_id and word.casefold() in self._public_words):
            return word
        alphabets = (
            next((alphabet for alphabet in _ALPHABETS if letter in alphabet), string.ascii_lowercase) for letter in word
        )
        return "".join(
            self._random.choice(alphabet.replace(letter, "")) for letter, alphabet in zip(word, alphabets, strict=True)
        )


def _count_people(sample: Sequence[Inputs], users: Sequence[int]) -> Counter[tuple[Path, Any]]:
    """At least how many have each shared value. One that keeps coming with the same other value may be one person's."""
    requests, columns = defaultdict(set), defaultdict[Path, dict[int, Any]](dict)
    for number, inputs in enumerate(sample):
        for path, value in _leaves(inputs.get("shared"), ()):
            requests[path, value].add(number)
            columns[path].setdefault(number, value)
    kinds, counts = Counter(path for path, _ in requests), Counter[tuple[Path, Any]]()
    for (path, value), numbers in requests.items():
        varied = (
            column for other, column in columns.items() if other != path and kinds[other] > kinds[path] / 2 + _COMMON
        )
        companions = ({column.get(number, (number,)) for number in numbers} for column in varied)
        counts[path, value] = min(map(len, [{users[number] for number in numbers}, *companions]))
    return counts


def fits(value: Any, declared: DataType) -> bool:
    """Whether a value is valid for a type."""
    try:
        msgspec.convert(value, declared.annotation)
    except msgspec.ValidationError:
        return False
    return True


def _field(declared: DataType, name: str) -> DataType:
    return field_types(declared.owner).get(name, ANY) if declared.kind == "struct" else ANY


def _names_person(path: Path) -> bool:
    return bool(_PERSON.fullmatch(".".join(map(str, path)).lower()))


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Each string and number, with the names that lead to it."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, (*path, name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, path)
    elif isinstance(value, str | int | float) and not isinstance(value, bool):
        yield path, value
