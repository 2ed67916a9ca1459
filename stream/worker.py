"""The two ways to put a server together: as a worker on Kafka, and on package files with HTTP alone."""

import dataclasses
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import uvloop
from msgspec.structs import replace

from rankstream.features.errors import RankstreamError
from rankstream.stream.deployment import heartbeats
from rankstream.stream.file_packages import FilePackages
from rankstream.stream.http.audit_file import AuditFile
from rankstream.stream.http.audit_sinks import FileSink, KafkaSink
from rankstream.stream.http.loss_counter import LossCounter
from rankstream.stream.http.server import TOKEN_VARIABLE, AccessControl
from rankstream.stream.http_transport import HttpTransport
from rankstream.stream.kafka.cluster import Kafka
from rankstream.stream.kafka.groups import position_group
from rankstream.stream.kafka.reader import check_readable
from rankstream.stream.live.live_data import LiveData, live_topics
from rankstream.stream.pool.protocol import ProcessConfig
from rankstream.stream.server import Server
from rankstream.stream.settings import HTTP_REQUESTS, HTTP_RESPONSES, TOPICS, WorkerOptions
from rankstream.stream.stores.stores import Stores

_VALUE_SHARE = 0.9
"""The share of Kafka's limit that a record's value may take. The rest is for its key, its headers and its batch."""


def serve(config: ProcessConfig, options: WorkerOptions) -> None:
    """Serve what is published, from Kafka and over HTTP if that is asked for, until SIGTERM or SIGINT."""

    async def run() -> None:
        await _on_kafka(config, options).run()

    uvloop.run(run())


def serve_files(config: ProcessConfig, options: WorkerOptions, files: Sequence[Path], audit_path: Path | None) -> None:
    """Serve some package files over HTTP, until SIGTERM or SIGINT. It raises if one is refused at the start."""

    async def run(folder: Path, audit_file: AuditFile | None) -> None:
        await _on_files(config, options, files, folder, audit_file).run()

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rankstream-"))
        audit_file = stack.enter_context(closing(AuditFile(audit_path))) if audit_path else None
        uvloop.run(run(Path(folder), audit_file))


def _on_kafka(config: ProcessConfig, options: WorkerOptions) -> Server:
    from rankstream.stream.agents import Agents
    from rankstream.stream.kafka_transport import KafkaTransport
    from rankstream.stream.topic_packages import TopicPackages

    settings, algorithms = config.settings, config.algorithms()
    stores, group = Stores(settings), options.group or settings.default_group
    others = heartbeats.read_heartbeats(stores.serving)
    heartbeats.check_group(others, group, {algorithm.name for algorithm in algorithms})
    kafka, live = Kafka(settings), LiveData(algorithms, stores, options.max_staleness_s)

    access = AccessControl(options.http[0], options.token) if options.http else None
    takes_http_requests = access is not None and bool(options.token or not access.needs_token)
    roles = (*TOPICS, HTTP_REQUESTS, HTTP_RESPONSES) if takes_http_requests else TOPICS
    _prepare_topics(kafka, roles, live_topics(algorithms), options.partitions)
    position_group(kafka, group, {other.group for other in others})
    written_topics = [settings.topic(role) for role in roles if role not in ("requests", "parameters")]
    limit = kafka.max_message_bytes(map(settings.topic, ("responses", "audits", "dead-letters")))
    max_bytes = int(limit * _VALUE_SHARE)

    server = Server(replace(config, max_audit_bytes=max_bytes), options, stores, live)
    agents = Agents(server.life.fail)
    transport = KafkaTransport(server, kafka, agents, max_bytes, written_topics)
    server.transports, server.packages = [transport], TopicPackages(server, kafka, agents, transport)
    if access:
        sink = KafkaSink(kafka, transport.producer, max_bytes, LossCounter(stores.serving, server.name))
        server.transports = [HttpTransport(server, access, sink), transport]
    live.connect(kafka, transport.producer, server.name, heartbeats.SilentWorkerWatch(stores.serving))
    return server


def _prepare_topics(kafka: Kafka, roles: Sequence[str], live_roles: Sequence[str], partitions: int) -> None:
    """Create the topics that are missing, and check that those to be read may be."""
    kafka.ensure_topics(map(kafka.settings.topic, dict.fromkeys([*roles, *live_roles])), partitions)
    for role in ("requests", "parameters", *live_roles):
        check_readable(kafka, kafka.settings.topic(role))


def _on_files(
    config: ProcessConfig, options: WorkerOptions, files: Sequence[Path], folder: Path, audit_file: AuditFile | None
) -> Server:
    assert options.http
    access = AccessControl(options.http[0], options.token)
    if access.needs_token and not options.token:
        raise RankstreamError(f"--http beyond loopback needs a bearer token in {TOKEN_VARIABLE}")
    settings = dataclasses.replace(config.settings, packages=str(folder))
    stores = Stores(settings)
    live = LiveData(config.algorithms(), stores, options.max_staleness_s)
    server = Server(replace(config, settings=settings, from_redis=False), options, stores, live)
    server.transports = [HttpTransport(server, access, FileSink(audit_file, live.stand_alone()))]
    server.packages = FilePackages(server, files, folder)
    return server
