"""The commands `collect` and `forget`."""

import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from rankstream.cli.options import (
    Json,
    with_settings,
)
from rankstream.cli.output import print_json, print_table, printable
from rankstream.options.values import duration_ms

if TYPE_CHECKING:
    from rankstream.stream.settings import Settings


_WINDOW_MS = 3_600_000


@with_settings("brokers", "prefix", "kafka")
def collect(
    settings: "Settings",
    data: Annotated[Path, Option("--data", "--output", "-o", metavar="DIR", help="The data directory to add to.")],
    window: Annotated[
        list[str] | None,
        Option(
            metavar="[EVENT=]DURATION",
            help="How long after a response its feedback is a label: 1h by default. order=7d sets it for one event.",
        ),
    ] = None,
    flush: Annotated[bool, Option("--flush", help="Also write the examples whose window is still open.")] = False,
    every: Annotated[str | None, Option(metavar="DURATION", help="Go on collecting, at this interval.")] = None,
    algorithm: Annotated[
        str | None,
        Option(metavar="NAME", help="Keep only this algorithm's examples. By default it keeps all."),
    ] = None,
    json: Json = False,
) -> None:
    """Join requests, responses, audits and feedback into examples, going on from where it last stopped.

    Example: rankstream collect --data data/shop --window 30m --window order=7d --every 5m
    """
    from functools import partial

    from rankstream.features.errors import Unavailable
    from rankstream.offline.learning import collector
    from rankstream.ranking.messages.feedback import Windows
    from rankstream.stream.kafka.cluster import Kafka
    from rankstream.stream.live.forgotten import read_forgotten
    from rankstream.stream.tools.learning_topics import read_new

    pairs = (part.rpartition("=") for entry in window or () for part in entry.split(","))
    lengths = {event.strip().casefold(): duration_ms(length.strip(), "--window") or 0 for event, _, length in pairs}
    windows, every_ms = Windows(lengths.pop("", _WINDOW_MS), lengths), duration_ms(every, "--every")
    if flush and every:
        raise BadParameter("it would lose the feedback that comes after each round", param_hint="--flush with --every")
    kafka, stopping = Kafka(settings), threading.Event()
    read = partial(read_new, kafka)
    if every:
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    while True:
        try:
            counts = collector.collect(
                data, read, windows, algorithm=algorithm, flush=flush, forgotten=read_forgotten(kafka)
            )
            if json:
                print_json(counts)
            else:
                print_table((f"collected into {data}", "count"), ((name, f"{n:,}") for name, n in counts.items()))
                sys.stdout.flush()
        except Unavailable as error:
            if not every:
                raise
            print(f"warning: {printable(str(error))}", file=sys.stderr)
        if every_ms is None or stopping.wait(every_ms / 1000):
            return


@with_settings("brokers", "redis", "prefix", "kafka")
def forget(
    settings: "Settings",
    who: Annotated[str, Argument(metavar="FIELD=VALUE", help="A shared field or a feedback key, such as user=u-17.")],
    data: Annotated[
        list[Path] | None, Option(metavar="DIR", help="A data directory to delete the user's examples from.")
    ] = None,
    no_log: Annotated[bool, Option("--no-log", help="There is no data directory: delete only live data.")] = False,
    no_kafka: Annotated[bool, Option("--no-kafka", help="The servers run with --no-kafka.")] = False,
    json: Json = False,
) -> None:
    """Delete one user's counters and rows of live tables, and their examples and audits.

    Example: rankstream forget user=u-17 --data data/shop
    """
    from rankstream.features.errors import RankstreamError
    from rankstream.offline.learning import erasure
    from rankstream.stream.kafka.cluster import Kafka
    from rankstream.stream.stores.stores import Stores
    from rankstream.stream.tools.forgetting import Forgetting

    field, _, value = who.partition("=")
    if not (field and value):
        raise BadParameter("use FIELD=VALUE, such as user=u-17", param_hint="FIELD=VALUE")
    live = Forgetting(Stores(settings).cache, field, value)
    live.delete_from_redis(has_kafka=not no_kafka)
    if not no_kafka:
        live.delete_from_kafka(Kafka(settings))
    counts = live.counts
    for folder in data or ():
        keys = {
            name: user_keys.among(erasure.collected_keys(folder, name)) | live.spellings.get(name, set())
            for name, user_keys in live.user_keys.items()
        }
        counts.update(erasure.forget(folder, field, value, keys, live.key_names))
    if json:
        print_json(counts)
    else:
        print_table(("deleted", "count"), counts.items())
    if live.unreached:
        raise RankstreamError(
            f"live table {live.unreached[0]!r} has a key with {value!r}, and no worker has said whether that is a "
            f"{field}, so its rows are not deleted; start a worker and run this again, or drop the table"
        )
    if not no_kafka and live.may_have_missed_events(Kafka(settings)):
        raise RankstreamError(
            f"no worker has said which keys of counters hold a {field}, so the user's events may be left; start a "
            "worker and run this again"
        )
    if not (data or no_log):
        raise RankstreamError(
            "their examples and audits are not deleted; name each data directory with --data, or give --no-log if "
            "there is none"
        )
    if not counts.total():
        print(f"warning: nothing has {who!r}; check the field's name, and --data", file=sys.stderr)
