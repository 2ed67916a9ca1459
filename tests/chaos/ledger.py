"""Upserts and clicks for the soak, with the time at which Kafka confirmed each, and the checks that rest on that."""

import time
from bisect import bisect_left
from collections import defaultdict

import msgpack

from rankstream import RankstreamError
from rankstream.stream.live.table_view import TableProgress, stored_row, table_facts
from rankstream.stream.live.views import Shards
from rankstream.stream.tools.tables import table_views

MAX_STALENESS_S = 8
LIVE_CODE = """from rankstream import Count
from rankstream.policies import Filter
stamp = graph.table("stamps", live=True, number=int)[graph.action.id].number
clicks = graph.counter("clicks", window="1d", n=Count("like"))[graph.action.id].n
graph.numerical("stamp", stamp)
graph.numerical("clicks", clicks)
algorithm = """
LIVE_OPTIONS = "policies=[Filter(drop=value < 0, on_failure='keep') for value in (stamp, clicks)], model="
"""The model's scores do not depend on either value, and the rules drop nothing, but an `ok` response needs both."""


class Ledger:
    """Each key's stamp counts its upserts, so a stamp tells how old it is, as a count of clicks does."""

    def __init__(self, cluster, request):
        self._cluster, self._request = cluster, request
        self.rows, self.upserts = {}, 0
        self._confirmed = {feature: defaultdict(list) for feature in ("stamp", "clicks")}

    def click(self, number):
        """Every third request gets a click."""
        action = self._request(number)["actions"][0]["id"]
        return None if number % 3 else {"request": number, "action": action, "event": "like"}

    def send(self, number):
        """What goes with one request. Every other click is delivered twice."""
        if click := self.click(number):
            self._cluster.send(
                click, topic="feedback", flush=False, on_delivery=self._noting("clicks", click["action"])
            )
            self._cluster.send(*[click] * (number % 2), topic="feedback", flush=False)
        if number % 4 == 0:
            key = self._request(number)["actions"][1]["id"]
            self._upsert(key, {"number": self.rows.get(key, {"number": 0})["number"] + 1}, self._noting("stamp", key))
        elif number % 20 == 1:
            key = f"spare {number % 340}"
            self._upsert(key, None if key in self.rows else {"number": number}, None)

    def _upsert(self, key, row, on_delivery):
        self.rows.pop(key, None)
        self.rows |= {key: row} if row else {}
        self.upserts += 1
        value, topic = row and msgpack.packb(row), self._cluster.topic("tables.stamps")
        self._cluster.producer.produce(topic, value, key, on_delivery=on_delivery)

    def _noting(self, feature, key):
        return lambda error, _: self._confirmed[feature][key].append(time.time())

    def staleness_s(self, audit):
        """How long before its request Kafka had confirmed the first change that an audit does not show."""
        asked_s, staleness_s = audit["timestamp"] / 1000, 0.0
        for feature, confirmed in self._confirmed.items():
            for action, value in zip(audit["actions"], audit["features"][feature], strict=True):
                if (seen := int(value or 0)) < bisect_left(confirmed[action], asked_s):
                    staleness_s = max(staleness_s, asked_s - confirmed[action][seen])
        return staleness_s

    def wrong_rows(self):
        """The number of keys on which Redis and the topic differ."""
        try:
            view = table_views(self._cluster.stores)["stamps"]
            surplus = abs(table_facts(Shards(view, TableProgress).progress).rows - len(self.rows))
            return surplus + sum(stored_row(view, key) != row for key, row in self.rows.items())
        except (KeyError, RankstreamError):
            return len(self.rows)
