"""The assignment of units to variants. A unit's bucket follows from its value and the experiment's name."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from rankstream.features.errors import RankstreamError
from rankstream.ranking.formats.codec import Document
from rankstream.ranking.formats.decoder import Decoder, load
from rankstream.ranking.messages.errors import InvalidMessage
from rankstream.ranking.messages.requests import Split
from rankstream.ranking.messages.states import BUCKETS, CONTROL, Experiment, Variant


def bucket_of(experiment: str, unit: str) -> int:
    """The bucket that a unit has in an experiment."""
    digest = hashlib.blake2b(f"{experiment}\0{unit}".encode(errors="surrogatepass"), digest_size=8, salt=b"experiment")
    return int.from_bytes(digest.digest()) % BUCKETS


def with_shares(variants: Sequence[Variant], percents: Mapping[str, float]) -> tuple[Variant, ...]:
    """The variants with new shares. One that grows keeps its units, and one that shrinks returns its newest."""
    held = {
        variant.name: [bucket for low, high in variant.buckets for bucket in range(low, high)] for variant in variants
    }
    sizes = {name: round(percent * BUCKETS / 100) for name, percent in percents.items()}
    for name, size in sizes.items():
        del held[name][size:]
    shadows = {variant.name for variant in variants if variant.shadow}
    for name, size in sizes.items():
        # A shadow answers nobody, so it may share anyone's units.
        taken = {
            bucket
            for other, buckets in held.items()
            if other == name or not {name, other} & shadows
            for bucket in buckets
        }
        held[name] += [bucket for bucket in range(BUCKETS) if bucket not in taken][: size - len(held[name])]
        if len(held[name]) < size:
            raise RankstreamError("the variants' shares add up to more than 100%")
    return tuple(replace(variant, buckets=_ranges(held[variant.name])) for variant in variants)


def _ranges(buckets: Sequence[int]) -> tuple[tuple[int, int], ...]:
    runs = ([bucket for _, bucket in run] for _, run in groupby(enumerate(buckets), lambda pair: pair[1] - pair[0]))
    return tuple((run[0], run[-1] + 1) for run in runs)


class Assigner:
    """One experiment's assignment. It reads the unit from the message, so the algorithm need not declare that field."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._path = experiment, ["shared", *experiment.by.split(".")]
        leaf: Any = str | int
        for name in reversed(self._path):
            leaf = msgspec.defstruct("Part", [("inner", leaf | None, msgspec.field(default=None, name=name))])
        self._decoder: Decoder[Any] = Decoder(leaf)
        shares = {variant.name: variant.percent for variant in experiment.variants if not variant.shadow}
        self.split = Split(experiment.name, experiment.by, {CONTROL: round(100 - sum(shares.values()), 2), **shares})

    def variants_of(self, request: Document) -> list[Variant] | None:
        """The variants that a request's unit is in, shadows too, or `None` if it names no unit."""
        try:
            unit = reduce(lambda part, _: part and part.inner, self._path, self._decoder.read(request))
        except InvalidMessage:
            return None
        if unit in (None, ""):
            return None
        bucket = bucket_of(self._experiment.name, str(unit))
        return [
            variant
            for variant in self._experiment.variants
            if any(low <= bucket < high for low, high in variant.buckets)
        ]

    def names_unit(self, value: bytes | None) -> bool:
        """Whether a message has the field that the experiment assigns by."""
        with suppress(InvalidMessage):
            return self.variants_of(load(value)) is not None
        return False
