"""Arguments and options that several commands share."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from rankstream.cli.config import read_defaults

if TYPE_CHECKING:
    from rankstream.offline.data.log import Log

Algo = Annotated[str, Argument(metavar="ALGO", help="The algorithm, as file.py, file.py:name or module:name.")]
PackageFile = Annotated[Path, Argument(metavar="PKG", help="A package, from `train` or `pack`.")]
Requests = Annotated[
    Path, Argument(metavar="[FILE]", help="A file with one JSON request on each line, or - for standard input.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a hyperparameter: model.depth=4, 'features.*_share=false'."),
]

PackageOption = Annotated[Path, Option(metavar="PKG", help="A package, from `train` or `pack`.")]
MaybePackage = Annotated[Path | None, Option("--parameters", metavar="PKG", help="A package, from `train` or `pack`.")]
Data = Annotated[
    str, Option(metavar="DIR|URL", help="The data directory, which holds the examples, tables/ and blobs/.")
]
MaybeData = Annotated[str | None, Option("--data", metavar="DIR|URL", help="A data directory, instead of FILE.")]
LogFile = Annotated[
    str | None, Argument(metavar="[FILE]", help="A file with one JSON request on each line, or - for standard input.")
]
Since = Annotated[str | None, Option(metavar="TIME", help="Use only the examples from this time on.")]
Until = Annotated[
    str | None,
    Option(metavar="TIME", help="Use only the examples before this time, in Unix milliseconds or ISO 8601 (UTC)."),
]
Processes = Annotated[
    int | None, Option(min=1, help="The number of processes to work in. By default there is one for each CPU.")
]
Cluster = Annotated[str | None, Option(metavar="ADDRESS", help="Work on this Dask scheduler's workers instead.")]
SageMaker = Annotated[
    bool, Option("--sagemaker", help="Run as a SageMaker job, with RANKSTREAM_SAGEMAKER_ROLE, _IMAGE and _URL.")
]

Brokers = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="The Kafka brokers. By default they are RANKSTREAM_BROKERS, or 127.0.0.1:9092."),
]
Redis = Annotated[
    str | None,
    Option(
        metavar="URL",
        help="The Redis server. By default it is RANKSTREAM_REDIS, or redis://127.0.0.1:6379. With "
        "`none`, workers read --packages.",
    ),
]
Packages = Annotated[
    str | None,
    Option(
        metavar="DIR|URL",
        help="The package store, such as s3://bucket/path. By default it is RANKSTREAM_PACKAGES, or a local folder.",
    ),
]
Prefix = Annotated[
    str | None, Option(help="The prefix of the topics and the Redis keys. By default it is RANKSTREAM_PREFIX, or rank.")
]
KafkaProperties = Annotated[
    list[str] | None,
    Option(
        "--kafka",
        metavar="NAME=VALUE",
        help="A librdkafka property. It can also be a variable, such as RANKSTREAM_KAFKA_SASL_PASSWORD.",
    ),
]
Topics = Annotated[
    list[str] | None,
    Option(
        "--topic",
        metavar="ROLE=NAME",
        help="A topic's own name, as in tables.stock=erp.stock. The variable is RANKSTREAM_TOPIC.",
    ),
]
Wait = Annotated[float, Option("--timeout", metavar="SECONDS", min=0, help="How long to wait for the workers.")]


SchemaRegistry = Annotated[
    str | None,
    Option(
        metavar="URL", help="Read Avro, Protobuf and JSON Schema messages. The variable is RANKSTREAM_SCHEMA_REGISTRY."
    ),
]
TokenProvider = Annotated[
    str | None,
    Option(
        metavar="FILE.py:NAME", help="A function that gives OAuth tokens. The variable is RANKSTREAM_TOKEN_PROVIDER."
    ),
]
CreateTopics = Annotated[
    bool | None,
    Option(
        "--create-topics/--no-create-topics",
        help="Whether to create missing topics, which is the default. The variable is RANKSTREAM_CREATE_TOPICS.",
    ),
]
Config = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        envvar="RANKSTREAM_CONFIG",
        is_eager=True,
        callback=read_defaults,
        help="A TOML file with options. A flag or a variable overrides it.",
    ),
]
_WITH_BROKERS = {
    "topic": Topics,
    "schema_registry": SchemaRegistry,
    "token_provider": TokenProvider,
    "create_topics": CreateTopics,
}


def with_settings(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A decorator that replaces a command's parameter `settings` with these cluster options, or with all of them."""
    known = {"brokers": Brokers, "redis": Redis, "packages": Packages, "prefix": Prefix, "kafka": KafkaProperties}
    chosen: dict[str, Any] = {name: known[name] for name in names or known}
    chosen |= (_WITH_BROKERS if "brokers" in chosen else {}) | {"config": Config}
    options = [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind) for name, kind in chosen.items()]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**given: Any) -> None:
            from rankstream.stream.settings import Settings

            command(settings=Settings.resolve(**{option.name: given.pop(option.name) for option in options}), **given)

        kept = [parameter for parameter in signature(command).parameters.values() if parameter.name != "settings"]
        run.__signature__ = Signature([*kept, *options])  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*kept, *options)}
        return run

    return decorate


@contextmanager
def one_log(file: str | None, data: str | None) -> Iterator["Log"]:
    """The requests of FILE, if there is one, and the tables of `data`."""
    from rankstream.offline.data.log import Log
    from rankstream.offline.data.remote import local_copy

    if not (file or data):
        raise BadParameter("give a file of requests, or a data directory", param_hint="FILE or --data")
    with ExitStack() as stack:
        if file == "-":  # A log is read more than once.
            copy = stack.enter_context(tempfile.NamedTemporaryFile(suffix="-stdin"))
            shutil.copyfileobj(sys.stdin.buffer, copy)
            copy.flush()
            file = copy.name
        paths = [stack.enter_context(local_copy(place)) for place in (file, data) if place]
        yield Log(*paths)
