"""What a team would write without rankstream: the same 47 features and model file, bytes in and bytes out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import catboost
import msgpack
import numpy as np
import pandas
import redis

ATTRIBUTES = ("brand", "category", "colour", "material")
BEHAVIOURS = ("clicked", "carted", "ordered")
NAN = float("nan")
MISSING = "\\N"
WORD = re.compile(r"\w+")

Item = Mapping[str, Any]


class Plain:
    """One Redis MGET, each history's attributes gathered once, then features row by row."""

    key_prefix = "item"

    def __init__(self, model_file: str, redis_url: str) -> None:
        self.model = catboost.CatBoost().load_model(model_file)
        self.item_numbers = ["price", *(name for name in self.model.feature_names_ if name.endswith("_rate"))]
        self.redis = redis.Redis.from_url(redis_url)

    def answer(self, value: bytes) -> bytes:
        request = msgpack.unpackb(value)
        shared, actions = request["shared"], request["actions"]
        ids = [action["id"] for action in actions]
        items = self.lookup(list({*ids, *(item for name in BEHAVIOURS for item in shared[name])}))
        scores = (1 / (1 + np.exp(-self.predict(shared, actions, items)))).tolist()
        order = sorted(range(len(ids)), key=scores.__getitem__, reverse=True)
        ranking = [{"id": ids[position], "score": scores[position]} for position in order]
        return bytes(msgpack.packb({"id": request["id"], "status": "ok", "ranking": ranking}))

    def lookup(self, ids: list[str]) -> Mapping[str, Item]:
        rows: Any = self.redis.mget([f"{self.key_prefix}:{item}" for item in ids])
        return {item: msgpack.unpackb(row) for item, row in zip(ids, rows, strict=True) if row}

    def predict(self, shared: Item, actions: Sequence[Item], items: Mapping[str, Item]) -> Any:
        context = self.context(shared, items)
        rows = []
        for action in actions:
            item = items.get(action["id"], {})
            rows.append(self.numbers(shared, action, item, context) + self.categories(shared, item))
        return self.model.predict(rows, "RawFormulaVal", thread_count=1)

    def context(self, shared: Item, items: Mapping[str, Item]) -> tuple[list[Any], float]:
        histories = []
        for name in BEHAVIOURS:
            known = [items[item] for item in shared[name] if item in items]
            histories.append((len(shared[name]), [(a, [item[a] for item in known]) for a in ATTRIBUTES]))
        prices = [items[item]["price"] for item in shared["clicked"] if item in items]
        return histories, sum(prices) / len(prices) if prices else NAN

    def numbers(self, shared: Item, action: Item, item: Item, context: tuple[list[Any], float]) -> list[Any]:
        histories, usual_price = context
        row = [action["relevance"], shared["hour"], *[item.get(name, NAN) for name in self.item_numbers]]
        for length, galleries in histories:
            row.append(length)
            for attribute, gallery in galleries:
                if gallery and item:
                    count = gallery.count(item[attribute])
                    row += (count, count / len(gallery))
                else:
                    row += (NAN, NAN)
        row.append(item.get("price", NAN) / usual_price)
        return row

    def categories(self, shared: Item, item: Item) -> list[Any]:
        own = [item.get("brand", MISSING), item.get("category", MISSING), item.get("colour", MISSING)]
        return [shared["region"], shared["device"], *own]


class Tuned(Plain):
    """The table in a dict, and CatBoost's fastest input form."""

    def __init__(self, model_file: str, redis_url: str, catalogue: Mapping[str, Item]) -> None:
        super().__init__(model_file, redis_url)
        self.catalogue = {
            key: {name: value.encode() if name in ATTRIBUTES else value for name, value in item.items()}
            for key, item in catalogue.items()
        }

    def lookup(self, ids: list[str]) -> Mapping[str, Item]:
        return self.catalogue

    def predict(self, shared: Item, actions: Sequence[Item], items: Mapping[str, Item]) -> Any:
        data = catboost.FeaturesData(*self.arrays(shared, actions))
        return self.model.predict(data, "RawFormulaVal", thread_count=1)

    def arrays(self, shared: Item, actions: Sequence[Item]) -> tuple[Any, Any]:
        context = self.context(shared, self.catalogue)
        encoded = {"region": shared["region"].encode(), "device": shared["device"].encode()}
        numbers, categories = [], []
        for action in actions:
            item = self.catalogue.get(action["id"], {})
            numbers.append(self.numbers(shared, action, item, context))
            categories.append(self.categories(encoded, item))
        return np.array(numbers, np.float32, order="F"), np.array(categories, object)


class Pandas(Plain):
    """A DataFrame a request, and features by `apply`."""

    def predict(self, shared: Item, actions: Sequence[Item], items: Mapping[str, Item]) -> Any:
        context = self.context(shared, items)
        frame = pandas.DataFrame([{**action, **items.get(action["id"], {})} for action in actions])

        def features(row: Any) -> list[Any]:
            item = row.to_dict()
            return self.numbers(shared, item, item, context) + self.categories(shared, item)

        table = frame.apply(features, axis=1, result_type="expand")
        table.columns = self.model.feature_names_
        return self.model.predict(table, "RawFormulaVal", thread_count=1)


class PlainWithContent(Plain):
    """`plain` for `content_algorithm`. A vector is float32 bytes in the item's row, and cosines are one product."""

    key_prefix = "content"

    def predict(self, shared: Item, actions: Sequence[Item], items: Mapping[str, Item]) -> Any:
        context = self.context(shared, items)
        vectors = np.array([np.frombuffer(items[action["id"]]["vector"], np.float32) for action in actions])
        cosines = [NAN] * len(actions)
        if clicked := [np.frombuffer(items[item]["vector"], np.float32) for item in shared["clicked"]]:
            taste, own = np.mean(clicked, axis=0, dtype=float).astype(np.float32).astype(float), vectors.astype(float)
            cosines = (own @ taste / (np.linalg.norm(own, axis=1) * np.linalg.norm(taste))).tolist()
        rows = []
        for action, vector, cosine in zip(actions, vectors, cosines, strict=True):
            item = items[action["id"]]
            title = " ".join(WORD.findall(item["title"].lower()))
            rows.append(
                [*self.numbers(shared, action, item, context), cosine, 0, *self.categories(shared, item), title, vector]
            )
        pool = catboost.Pool(
            rows,
            cat_features=self.model.get_cat_feature_indices(),
            text_features=self.model.get_text_feature_indices(),
            embedding_features=self.model.get_embedding_feature_indices(),
            thread_count=1,
        )
        return self.model.predict(pool, "RawFormulaVal", thread_count=1)
