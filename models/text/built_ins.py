"""The built-ins that run a text model at request time. Training puts the model into the package."""

import hashlib
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import numpy as np

from rankstream.features.columns.frame import Arguments
from rankstream.features.columns.layouts import Column, Numbers, Vectors
from rankstream.features.columns.types import FLOAT, DataType
from rankstream.features.errors import BadValue
from rankstream.features.graph.functions import CallFailed
from rankstream.features.graph.nodes import Node, Op, apply, require
from rankstream.features.graph.sources import Blob
from rankstream.models.text.transformer import Bundle, Transformer

SENTENCE_MODEL, CROSS_ENCODER = "Xenova/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
MAX_PAIRS = 200
"""The most actions of one request that a cross-encoder judges."""
_KEPT_RESULTS = 20_000


def sentence_embedding(text: Node, *, model: str = SENTENCE_MODEL) -> Node:
    """A text's vector, of length 1, from a sentence model in ONNX. A blank text has none.

    `model` is a folder, or a name on the Hugging Face Hub. A batch's texts run together, and each process remembers the
    latest 20,000.
    """
    return apply(_Embedding(), text, _blob(model))


def cross_encoder(query: Node, text: Node, *, model: str = CROSS_ENCODER) -> Node:
    """A cross-encoder's logit for a query and a text, which is missing where either is blank.

    It takes milliseconds for each action, so give the algorithm a `first_stage`. It refuses more than 200 actions.
    """
    return apply(_Judgement(), query, text, _blob(model))


@dataclass(frozen=True)
class ModelBlob(Blob):
    """An op that gives a loaded text model."""

    source: str


class _Loaded:
    """A model with its latest results. Packages that hold the same model share it, so a swap loses nothing."""

    def __init__(self, content: bytes) -> None:
        self.transformer = Transformer(msgspec.msgpack.decode(content, type=Bundle))
        self.results: dict[Hashable, Any] = {}

    def remembered(self, inputs: Sequence[Any], compute: Callable[[list[Any]], Sequence[Any]]) -> list[Any]:
        """The result for each input that is not `None`. It computes the new ones in one call."""
        keys = {given: hashlib.blake2b(ascii(given).encode(), digest_size=16).digest() for given in inputs if given}
        found = {given: self.results.pop(key) for given, key in keys.items() if key in self.results}
        new = [given for given in keys if given not in found]
        if new:
            found.update(zip(new, compute(new), strict=True))
        self.results.update((keys[given], result) for given, result in found.items())
        while len(self.results) > _KEPT_RESULTS:
            del self.results[next(iter(self.results))]
        return list(map(found.get, inputs))


_loaded: WeakValueDictionary[bytes, _Loaded] = WeakValueDictionary()


def _load(content: bytes) -> _Loaded:
    digest = hashlib.sha256(content).digest()
    return _loaded.get(digest) or _loaded.setdefault(digest, _Loaded(content))


def forget_results() -> None:
    """Empty what every loaded model remembers, so that a timing pays for its texts as new requests would."""
    for model in _loaded.values():
        model.results.clear()


def _blob(model: str) -> Node:
    return apply(ModelBlob("model." + re.sub(r"[^\w.-]+", "-", model).strip(".-"), _load, model))


def _texts(arguments: Arguments, position: int) -> list[str | None]:
    texts = arguments.objects(position)
    for text in texts:
        if not isinstance(text, str | None):
            raise BadValue(text, "a string")
    return [text and (text.strip() or None) for text in texts]


@dataclass(frozen=True)
class _Embedding(Op):
    is_costly, tolerance = True, 1e-4

    def result_type(self, *inputs: DataType) -> DataType:
        require("sentence_embedding", inputs[0], ("str",), "a string")
        return DataType("embedding")

    def run(self, arguments: Arguments) -> Column:
        (model,) = arguments.column(1).objects()
        # One more text gives the size of the vectors, even where all the others are blank.
        *vectors, sample = model.remembered([*_texts(arguments, 0), "size"], model.transformer.embed)
        blank = np.full_like(sample, np.nan)
        return Vectors(np.array([blank if v is None else v for v in vectors], np.float32).reshape(-1, len(sample)))


@dataclass(frozen=True)
class _Judgement(Op):
    tolerance = 1e-3

    def result_type(self, *inputs: DataType) -> DataType:
        for given in inputs[:2]:
            require("cross_encoder", given, ("str",), "strings")
        return FLOAT

    def run(self, arguments: Arguments) -> Column:
        most = max((len(request.actions) for request in arguments.frame.requests), default=0)
        if most > MAX_PAIRS:
            raise CallFailed(
                f"a cross-encoder would judge {most:,} actions, and its limit is {MAX_PAIRS}; set first_stage.score "
                "to a cheap model, and first_stage.top to the number that it passes"
            )
        (model,) = arguments.column(2).objects()
        pairs = [pair if all(pair) else None for pair in zip(_texts(arguments, 0), _texts(arguments, 1), strict=True)]
        return Numbers(np.array(model.remembered(pairs, model.transformer.judge), np.float64))
