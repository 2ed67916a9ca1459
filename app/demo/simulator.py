"""A seeded fashion shop: a catalogue, visits, and clicks that follow a known rule."""

import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow
import pyarrow.parquet

from rankstream.features.columns.types import Array, Floats, Index

ATTRIBUTES = {"brand": 500, "category": 40, "colour": 12, "material": 25}
RATES = tuple(
    f"{name}_rate"
    for name in "click cart order return view wishlist share review discount stock repeat".split()  # noqa: SIM905
)
REGIONS = ("north", "south", "east", "west", "centre", "islands")
DEVICES = ("phone", "desktop", "tablet")
START_MS = 1_767_225_600_000
"""2026-01-01. A visit follows every second."""


def _zipf(size: int, offset: float = 1, exponent: float = 1) -> Floats:
    """Cumulative weights."""
    weights = np.cumsum((np.arange(size) + offset) ** -float(exponent))
    return weights / weights[-1]  # type: ignore[no-any-return]


def position_bias(positions: int) -> Floats:
    """The chance that a visitor looks at each of the first positions."""
    return np.arange(1.0, positions + 1) ** -0.7


class Shop:
    """A simulated shop, with a catalogue and an endless series of visits."""

    def __init__(self, items: int = 50_000, seed: int = 0) -> None:
        self._random = random = np.random.default_rng(seed)
        self._ids = [f"sku-{number:06d}" for number in range(items)]
        self._popularity = _zipf(items, 20, 0.9)
        self._codes = {name: _zipf(size).searchsorted(random.random(items)) for name, size in ATTRIBUTES.items()}
        self.prices = random.lognormal(3.7, 0.6, items).round(2)
        self._rates = random.beta(2, 18, (len(RATES), items)).round(4)
        self._brand_appeal = random.normal(0, 0.5, ATTRIBUTES["brand"])
        self._category_appeal = random.normal(0, 0.5, (len(REGIONS), ATTRIBUTES["category"]))
        self._colour_appeal = random.normal(0, 0.3, (len(DEVICES), ATTRIBUTES["colour"]))
        self._visits = 0

    def catalogue(self) -> Any:
        """The catalogue, as an Arrow table."""
        columns: dict[str, Any] = {"id": self._ids}
        columns |= {name: [f"{name}-{code}" for code in codes.tolist()] for name, codes in self._codes.items()}
        return pyarrow.table(columns | {"price": self.prices} | dict(zip(RATES, self._rates, strict=True)))

    def request(self, actions: int = 100, history: int = 50) -> dict[str, Any]:
        """The request of the next visit. `history` is the most items that the visitor has clicked."""
        request = self.example(actions, history)
        del request["outcomes"]
        return request

    def example(self, actions: int = 100, history: int = 50) -> dict[str, Any]:
        """The request of the next visit, with its clicks. This visitor looks at every action."""
        request, chances = self.visit(actions, history)
        clicked = np.flatnonzero(self._random.random(actions) < list(chances.values()))
        return request | {"outcomes": [{"action": request["actions"][at]["id"], "event": "click"} for at in clicked]}

    def clicks(self, chances: dict[str, float], ranking: Sequence[str]) -> list[dict[str, str]]:
        """The outcomes of a visit whose visitor looks at the lower positions less often, as `position_bias` says."""
        seen = position_bias(len(ranking)) * [chances[action] for action in ranking]
        clicked = np.flatnonzero(self._random.random(len(seen)) < seen).tolist()
        return [{"action": ranking[at], "event": "click"} for at in clicked]

    def visit(self, actions: int = 100, history: int = 50) -> tuple[dict[str, Any], dict[str, float]]:
        """The request of the next visit, and the chance of a click on each action that is looked at."""
        random = self._random
        self._visits += 1
        region, device = random.integers(len(REGIONS)), random.integers(len(DEVICES))
        limits = {"clicked": history, "carted": history // 5, "ordered": history // 5}
        histories = {name: self._draw(random.integers(limit + 1)) for name, limit in limits.items()}
        shown, relevance = self._draw_distinct(actions), random.random(actions).round(3)
        chances = self._click_chances(shown, relevance, histories, int(region), int(device))
        request = {
            "id": f"visit-{self._visits}",
            "timestamp": START_MS + 1000 * self._visits,
            "shared": {
                "user": f"user-{random.integers(1_000_000)}",
                "region": REGIONS[region],
                "device": DEVICES[device],
                "hour": int(random.integers(24)),
                **{name: [self._ids[item] for item in items] for name, items in histories.items()},
            },
            "actions": [
                {"id": self._ids[item], "relevance": score}
                for item, score in zip(shown.tolist(), relevance.tolist(), strict=True)
            ],
        }
        return request, dict(zip(map(self._ids.__getitem__, shown.tolist()), chances.tolist(), strict=True))

    def write(self, folder: Path, examples: int, actions: int = 20) -> None:
        """Write a data directory, and some later visits as `requests.jsonl`."""
        self.write_catalogue(folder)
        with gzip.open(folder / "examples.jsonl.gz", "wb", compresslevel=1) as file:
            file.writelines(msgspec.json.encode(self.example(actions)) + b"\n" for _ in range(examples))
        self.write_requests(folder, actions)

    def write_requests(self, folder: Path, actions: int = 20) -> None:
        """Write the next visits as `requests.jsonl`."""
        requests = [self.request(actions) for _ in range(10)]
        (folder / "requests.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(requests))

    def write_catalogue(self, folder: Path) -> None:
        """Write the catalogue into a data directory, and its prices and stock as a table of their own."""
        (folder / "tables").mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(self.catalogue(), folder / "tables" / "catalogue.parquet")
        pyarrow.parquet.write_table(self.offers(), folder / "tables" / "offers.parquet")

    def offers(self) -> Any:
        """Each item's price and the units in stock, as an Arrow table."""
        return self.catalogue().select(["id", "price"]).append_column("units", pyarrow.array([10] * len(self._ids)))

    def _draw(self, count: int | np.integer[Any]) -> Index:
        return self._popularity.searchsorted(self._random.random(count))

    def _draw_distinct(self, count: int) -> Index:
        items: dict[int, None] = {}
        while len(items) < min(count, len(self._ids)):
            items.update(dict.fromkeys(self._draw(2 * count).tolist()))
        return np.array(list(items)[:count], np.intp)

    def _click_chances(
        self, shown: Index, relevance: Floats, histories: dict[str, Index], region: int, device: int
    ) -> Array:
        def matches(attribute: str, history: str) -> Floats:
            codes = self._codes[attribute]
            counts = np.bincount(codes[histories[history]], minlength=ATTRIBUTES[attribute])
            return np.log1p(counts[codes[shown]])

        clicked = histories["clicked"]
        usual_price = self.prices[clicked].mean() if len(clicked) else self.prices[shown]
        logits = (
            -4.2
            + 1.2 * relevance
            + 7.0 * self._rates[0, shown]
            - 3.0 * self._rates[3, shown]
            + 0.7 * matches("brand", "clicked")
            + 0.6 * matches("category", "carted")
            + 0.4 * matches("colour", "ordered")
            - 0.8 * np.abs(np.log(self.prices[shown] / usual_price))
            + self._brand_appeal[self._codes["brand"][shown]]
            + self._category_appeal[region, self._codes["category"][shown]]
            + self._colour_appeal[device, self._codes["colour"][shown]]
        )
        return 1 / (1 + np.exp(-logits))  # type: ignore[no-any-return]
