"""Commands that run a worker and talk to one."""

import os
import sys
import threading
from itertools import islice
from pathlib import Path
from queue import Queue
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Exit, Option

from rankstream.cli.options import Json, Requests, with_settings
from rankstream.cli.output import print_json, print_table, printable, progress, warn_of_unknown_fields

if TYPE_CHECKING:
    from concurrent.futures import Future

    from rankstream.ranking.messages.responses import Response
    from rankstream.stream.settings import Settings

_REQUESTS_IN_FLIGHT = 256


@with_settings()
def serve(
    settings: "Settings",
    algos: Annotated[
        list[str], Argument(metavar="ALGO...", help="The algorithm, as file.py, file.py:name or module:name.")
    ],
    processes: Annotated[
        int | None,
        Option(
            min=0,
            envvar="RANKSTREAM_PROCESSES",
            help="The number of pool processes. By default there is one for each CPU. With 0, the worker itself ranks.",
        ),
    ] = None,
    http: Annotated[
        str | None,
        Option(
            metavar="[HOST:]PORT",
            envvar="RANKSTREAM_HTTP",
            help="Also answer HTTP on this port. A host other than loopback needs RANKSTREAM_HTTP_TOKEN.",
        ),
    ] = None,
    no_kafka: Annotated[
        bool, Option("--no-kafka", help="Answer only HTTP, with the packages that --parameters names.")
    ] = False,
    parameters: Annotated[
        list[Path] | None,
        Option(metavar="PKG", help="A package to serve with --no-kafka. It is loaded again when its file is replaced."),
    ] = None,
    audit_file: Annotated[
        Path | None, Option(metavar="FILE", help="The file that gets the audits, with --no-kafka.")
    ] = None,
    timeout_ms: Annotated[
        float | None,
        Option(
            min=1,
            envvar="RANKSTREAM_TIMEOUT_MS",
            help="Answer a request as degraded once it has waited for this many milliseconds.",
        ),
    ] = None,
    audit_rate: Annotated[
        float, Option(min=0, max=1, envvar="RANKSTREAM_AUDIT_RATE", help="The share of requests that is audited.")
    ] = 1.0,
    cache_mb: Annotated[
        float,
        Option(
            min=1,
            envvar="RANKSTREAM_CACHE_MB",
            help="The megabytes that each pool process may use to cache table rows.",
        ),
    ] = 256,
    stall_timeout: Annotated[
        float,
        Option(
            metavar="SECONDS",
            min=0.1,
            envvar="RANKSTREAM_STALL_TIMEOUT",
            help="Replace a pool process that spends more than this many seconds on one batch.",
        ),
    ] = 10,
    progress_timeout: Annotated[
        float,
        Option(
            metavar="SECONDS",
            min=1,
            envvar="RANKSTREAM_PROGRESS_TIMEOUT",
            help="Exit if one request holds its partition back this long.",
        ),
    ] = 300,
    max_staleness: Annotated[
        float,
        Option(
            metavar="SECONDS",
            min=2,
            envvar="RANKSTREAM_MAX_STALENESS",
            help="Requests are degraded if they read a live table or a counter that is further behind.",
        ),
    ] = 30,
    log_format: Annotated[
        Literal["json", "text"] | None,
        Option(
            envvar="RANKSTREAM_LOG_FORMAT",
            help="The format of the log. By default it is text on a terminal, and JSON elsewhere.",
        ),
    ] = None,
    group: Annotated[
        str | None, Option(envvar="RANKSTREAM_GROUP", help="The consumer group. By default PREFIX.workers.")
    ] = None,
    partitions: Annotated[
        int,
        Option(
            min=1, envvar="RANKSTREAM_PARTITIONS", help="The number of partitions of each topic that has to be created."
        ),
    ] = 8,
    audit_compression: Annotated[
        Literal["lz4", "zstd", "snappy", "gzip", "none"] | None,
        Option(envvar="RANKSTREAM_AUDIT_COMPRESSION", help="The codec of the audits. By default it is lz4."),
    ] = None,
    schema_audits: Annotated[
        bool,
        Option(
            "--schema-audits",
            envvar="RANKSTREAM_SCHEMA_AUDITS",
            help="Write the audit of an Avro or Protobuf request in that format too. It costs more CPU.",
        ),
    ] = False,
    tracing: Annotated[
        bool,
        Option(
            "--tracing", envvar="RANKSTREAM_TRACING", help="Export OpenTelemetry spans, as the OTEL_* variables say."
        ),
    ] = False,
) -> None:
    """Run a worker: answer requests from Kafka and HTTP with each algorithm's published package.

    Example: rankstream serve algorithm.py --processes 4
    """
    from rankstream.ranking.algorithms.loader import Code
    from rankstream.stream import worker
    from rankstream.stream.http.server import TOKEN_VARIABLE, parse_address
    from rankstream.stream.pool.protocol import ProcessConfig
    from rankstream.stream.settings import WorkerOptions
    from rankstream.stream.telemetry import logs

    if no_kafka and not (http and parameters):
        raise BadParameter("it needs --http and --parameters", param_hint="--no-kafka")
    if (parameters or audit_file) and not no_kafka:
        raise BadParameter(
            "they go with --no-kafka; with Kafka, `publish` the package", param_hint="--parameters, --audit-file"
        )
    log_format = log_format or ("text" if sys.stderr.isatty() else "json")
    logs.configure(log_format)
    address = parse_address(http) if http else None
    config = ProcessConfig(
        codes=tuple(map(Code.of, algos)),
        settings=settings,
        audit_rate=0 if no_kafka and not audit_file else audit_rate,
        cache_mb=cache_mb,
        timeout_ms=timeout_ms,
        log_format=log_format,
    )
    options = WorkerOptions(
        processes=processes,
        group=group,
        partitions=partitions,
        stall_timeout_s=stall_timeout,
        progress_timeout_s=progress_timeout,
        http=address,
        token=os.environ.get(TOKEN_VARIABLE),
        max_staleness_s=max_staleness,
        audit_compression=audit_compression,
        schema_audits=schema_audits,
        tracing=tracing,
    )
    if no_kafka:
        worker.serve_files(config, options, parameters or (), audit_file)
    else:
        worker.serve(config, options)


@with_settings("brokers", "prefix", "kafka")
def send(
    settings: "Settings",
    file: Requests = Path("-"),
    timeout: Annotated[float, Option(metavar="SECONDS", min=0, help="How long to wait for each response.")] = 30,
) -> None:
    """Send requests to the workers, and print their responses in order, as JSON Lines.

    Exits with 1 if any request is invalid, cannot be scored or gets no response.

    Example: rankstream send requests.jsonl
    """
    from rankstream.features.errors import RankstreamError
    from rankstream.offline.data.files import read_lines
    from rankstream.ranking.messages.errors import InvalidMessage
    from rankstream.stream.client import Client, NoResponse

    sent: Queue[tuple[str, Future[Response] | Exception] | Exception | None] = Queue(_REQUESTS_IN_FLIGHT)

    def submit_all(client: Client) -> None:
        try:
            for place, line in read_lines(file):
                try:
                    sent.put((place, client.submit(line)))
                except InvalidMessage as error:
                    sent.put((place, error))
            sent.put(None)
        except Exception as error:
            sent.put(error)

    failed = False
    with Client(settings) as client:
        threading.Thread(target=submit_all, args=(client,), daemon=True).start()
        while item := sent.get():
            if isinstance(item, Exception):
                raise item
            place, pending = item
            try:
                if isinstance(pending, Exception):
                    raise pending
                response = client.result(pending, timeout)
                print_json(response)
                cause = response.error and response.error.message
            except NoResponse as error:
                raise NoResponse(f"{place}: {error}") from None
            except RankstreamError as error:
                cause = str(error)
            if cause:
                print(f"{place}: {printable(cause)}", file=sys.stderr)
                failed = True
        warn_of_unknown_fields(client.unknown_fields)
    raise Exit(failed)


@with_settings("brokers", "prefix", "kafka")
def tail(
    settings: "Settings",
    source: Annotated[
        str,
        Argument(metavar="TOPIC", help="A topic's role, such as responses, audits or dead-letters, or its full name."),
    ],
    follow: Annotated[bool, Option("--follow", "-f", help="Go on waiting for new messages.")] = False,
    new: Annotated[bool, Option("--new", help="Print only the messages from now on. It implies --follow.")] = False,
    limit: Annotated[int | None, Option("--limit", "-n", min=0, help="Stop after the first this many.")] = None,
) -> None:
    """Print a topic as JSON Lines, from its beginning to its end.

    Example: rankstream tail audits --new -n 1
    """
    from rankstream.stream.tools.tail import read_records

    for record in islice(read_records(settings, source, from_beginning=not new, follow=follow or new), limit):
        print_json(record)


@with_settings("brokers", "prefix", "kafka")
def load(
    settings: "Settings",
    file: Requests,
    rate: Annotated[
        float, Option(min=0.01, help="How many requests to send each second, whether or not the responses keep up.")
    ],
    duration: Annotated[
        float | None, Option(metavar="SECONDS", min=0, help="Repeat the file for this long. By default, once.")
    ] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", min=0, help="How long to wait for the last responses.")] = 30,
    json: Json = False,
) -> None:
    """Send requests at a fixed rate, and report latency, counted from when each was due to be sent.

    Each request gets a new id that starts with load-test-. Exits with 1 unless every response is ok.

    Example: rankstream load requests.jsonl --rate 500 --duration 30
    """
    from rankstream.offline.data.files import read_lines
    from rankstream.stream.tools.load_test import LoadTest, read_requests

    requests = read_requests(read_lines(file))
    count = len(requests) if duration is None else max(1, round(duration * rate))
    with LoadTest(settings) as test, progress() as report:
        result = test.run(requests, count, rate, timeout, lambda sent: report("sending", sent, count)).summary()
    if json:
        print_json(result)
    else:
        statuses = ", ".join(f"{number:,} {printable(status)}" for status, number in result.statuses.items())
        print(f"sent {result.sent:,} at {result.sent_per_s:,.1f} a second: {statuses}")
        print_table(("latency", "ms"), ((name, f"{ms:,.2f}") for name, ms in result.latency_ms.items()))
    raise Exit(result.statuses.keys() != {"ok"})
