"""The learning demo: no model at first, then rounds of serving, collecting and retraining."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rankstream.api.retrainer import retrain
from rankstream.demo.simulator import Shop
from rankstream.offline.learning.collector import collect
from rankstream.ranking.messages.feedback import Windows
from rankstream.stream.client import Client
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.settings import Settings
from rankstream.stream.tools.learning_topics import read_new

ALGORITHM = "rankstream.demo.shop.learning"
CANDIDATES, SHOWN = 20, 5
_WINDOW_MS = 3_600_000


class Round(NamedTuple):
    """The result of one round of serving and retraining."""

    parameters: str | None
    click_rate: float
    published: bool


def learn(shop: Shop, settings: Settings, folder: Path, rounds: int, visits: int) -> Iterator[Round]:
    """Serve, collect and retrain for some rounds. A worker must be serving `ALGORITHM`."""
    shop.write_catalogue(folder)
    read = partial(read_new, Kafka(settings))
    with closing(Client(settings.brokers, prefix=settings.prefix)) as client:
        for number in range(1, rounds + 1):
            parameters, clicks = _serve_shoppers(client, [shop.example(CANDIDATES, 20) for _ in range(visits)])
            published = None
            if number < rounds:
                collect(folder, read, Windows(_WINDOW_MS), flush=True)
                published = retrain(ALGORITHM, folder, processes=1, settings=settings).published
            yield Round(parameters, clicks / (visits * SHOWN), published is not None)


def _serve_shoppers(client: Client, visits: list[dict[str, Any]]) -> tuple[str | None, int]:
    """A shopper clicks whatever is shown of what they would like."""
    likes = [{outcome["action"] for outcome in visit.pop("outcomes")} for visit in visits]
    responses = [client.result(sent, 120) for sent in [client.submit(visit | {"top_k": SHOWN}) for visit in visits]]
    clicks = [
        {"request": visit["id"], "action": entry.id, "event": "click", "timestamp": visit["timestamp"] + 500}
        for visit, liked, response in zip(visits, likes, responses, strict=True)
        for entry in response.ranking
        if entry.id in liked
    ]
    client.feedback(*clicks)
    return responses[-1].parameters, len(clicks)
