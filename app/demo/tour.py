"""The demo: train, serve, send, reload."""

import os
import shlex
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rankstream import train
from rankstream.api.packer import pack
from rankstream.demo import learning_loop, services
from rankstream.demo.shop import algorithm as shop
from rankstream.demo.shop import live
from rankstream.demo.simulator import Shop
from rankstream.features.errors import RankstreamError
from rankstream.ranking.messages.responses import Response
from rankstream.stream.client import Client
from rankstream.stream.deployment.publisher import Publisher
from rankstream.stream.kafka.cluster import EmbeddedBroker, Kafka
from rankstream.stream.live.table_topic import TableTopic
from rankstream.stream.settings import Settings
from rankstream.stream.tools.tail import read_records

PrintTable = Callable[[Sequence[str], Iterable[Sequence[object]]], None]

_SHOWN = ("candidate_brand", "clicked_brand_match_count", "price", "price_ratio")
_ROUNDS, _VISITS = 5, 600
say = partial(print, flush=True)


def run_tour(keep: bool, print_table: PrintTable) -> None:
    """Train, serve, send, reload and change a live table. With `keep`, the servers then run until Ctrl-C."""
    with _own_world() as (stack, folder):
        # A live table needs Redis.
        module = live if shutil.which("redis-server") else shop
        say("1. Training on 2,000 simulated visits to a shop")
        simulator = Shop(items=5_000)
        simulator.write(folder, examples=2_000)
        first = train(module.algorithm, folder, folder / "first.zip", hyperparameters={"model.iterations": 200})
        quality = first.manifest.metrics["validation"]
        say(f"   NDCG@10 on held-out visits: {quality['ndcg@10']:.3f} (as shown: {quality['ndcg@10_input_order']:.3f})")

        say("\n2. Starting an embedded Kafka broker and a worker")
        settings = _start_servers(stack, folder)
        publisher = Publisher(settings)
        publisher.publish(first)
        if module is live:
            offers = [(row.pop("id"), row) for row in simulator.offers().to_pylist()]
            TableTopic(Kafka(settings), "offers").load(lambda: offers, False, lambda *counts: None)
        stack.enter_context(services.worker(module.__name__, settings, folder))
        client = stack.enter_context(Client(settings.brokers))

        say("\n3. Sending 100 requests of 100 candidates each")
        requests = [simulator.request() for _ in range(100)]
        response = [_ok(client.result(sent, 60)) for sent in list(map(client.submit, requests))][-1]
        say(f"   All answered, by package {response.parameters}. The last one's top five, with its audit:\n")
        print_table(*_top_five(response, settings))

        say("\n4. Publishing new parameters while the worker runs: no two of the top five may share a brand")
        rule = {"policies": [{"rule": "at-most", "count": 1, "of": "candidate_brand", "window": 5, "relax": True}]}
        publisher.publish(pack(module.algorithm, first, folder / "second.zip", hyperparameters=rule))
        response = _ok(client.rank(requests[-1], timeout_s=60))
        say(f"   The same request is now answered by package {response.parameters}:\n")
        print_table(*_top_five(response, settings))

        if module is live:
            print_table(*_top_five(_change_offers(client, requests[-1], response, dict(offers)), settings))
        _finish(keep, module.__name__, settings, folder)


def _change_offers(client: Client, request: dict[str, Any], before: Response, offers: dict[str, Any]) -> Response:
    first, second = (str(entry.id) for entry in before.ranking[:2])
    say(f"\n5. With no publish, {second} gets a tenth off its price, and {first} sells out")
    client.upsert("offers", second, offers[second] | {"price": round(offers[second]["price"] * 0.9, 2)})
    client.upsert("offers", first, offers[first] | {"units": 0})
    started = time.monotonic()
    while True:
        response = _ok(client.rank(request, timeout_s=60))
        if first not in [entry.id for entry in response.ranking]:
            break
        if time.monotonic() - started > 60:
            raise RankstreamError(f"{first} is still ranked, a minute after it sold out")
    say("   The same request again:\n")
    return response


def run_learning(keep: bool) -> None:
    """Start with no model, and learn from simulated clicks. With `keep`, the servers then run until Ctrl-C."""
    with _own_world() as (stack, folder):
        say("1. Starting an embedded Kafka broker, and a worker that has no model")
        settings, simulator = _start_servers(stack, folder), Shop(items=1_000)
        stack.enter_context(services.worker(learning_loop.ALGORITHM, settings, folder))
        shown = f"{learning_loop.SHOWN} of {learning_loop.CANDIDATES} candidates"
        say(f"\n2. Each round, {_VISITS} simulated shoppers see {shown}.")
        say("   Then their clicks are collected, a model is trained, and it is published if the backtest allows.\n")
        say(f"   round  {'package':16}  click rate")
        for number, done in enumerate(learning_loop.learn(simulator, settings, folder, _ROUNDS, _VISITS), 1):
            bar = "#" * round(300 * done.click_rate)
            say(f"   {number:<5}  {done.parameters or 'none':16}  {done.click_rate:5.1%} {bar}")
        simulator.write_requests(folder)
        _finish(keep, learning_loop.ALGORITHM, settings, folder)


@contextmanager
def _own_world() -> Iterator[tuple[ExitStack, Path]]:
    # The user's settings are for their real cluster.
    for name in [name for name in os.environ if name.startswith("RANKSTREAM_")]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        stack.enter_context(services.compiling_kernels())
        yield stack, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rankstream-")))


def _start_servers(stack: ExitStack, folder: Path) -> Settings:
    broker = EmbeddedBroker()
    stack.callback(lambda: broker)  # It lives for as long as something refers to it.
    redis = stack.enter_context(services.redis_server(folder))
    if redis:
        say("   The worker reads its parameters from redis-server.")
    else:
        say("   redis-server is not on PATH, so the worker reads its parameters from the package file.")
    return Settings.resolve(broker.address, redis or "none", str(folder / "packages"))


def _finish(keep: bool, algorithm: str, settings: Settings, folder: Path) -> None:
    if not keep:
        say("\nDone. `rankstream demo --keep` leaves it running, with a page that looks into the rankings.")
        return
    from rankstream.ui.server import serve  # Only a demo that is kept needs the page.
    from rankstream.ui.site import open_site

    say("\nThe demo is running, until Ctrl-C. In another terminal:\n")
    for name, value in services.variables(settings).items():
        say(f"  export {name}={shlex.quote(value)}")
    say(f"  rankstream send {shlex.quote(str(folder / 'requests.jsonl'))}")
    say(
        "  rankstream tail audits -n 1\n  rankstream status"
        + "\n  rankstream table list" * (algorithm == live.__name__)
    )
    with open_site([algorithm], (), None, ("catalogue.brand", "catalogue.category"), settings, live=True) as site:
        serve(site, 0, lambda address: say(f"\nLook into the rankings at {address}"))


def _ok(response: Response) -> Response:
    if response.error:
        raise RankstreamError(f"request {response.id} is {response.status}: {response.error.message}")
    return response


def _top_five(response: Response, settings: Settings) -> tuple[Sequence[str], list[list[Any]]]:
    audits = read_records(settings, "audits", from_beginning=True, follow=True)
    audit = next(audit for audit in audits if audit["attempt"] == response.attempt)
    rows = []
    for entry in response.ranking[:5]:
        values = [entry.score, *(audit["features"][name][audit["actions"].index(entry.id)] for name in _SHOWN)]
        rows.append([f"   {entry.id}", *(round(value, 3) if isinstance(value, float) else value for value in values)])
    return ("   action", "score", *_SHOWN), rows
