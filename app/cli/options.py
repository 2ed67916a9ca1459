"""Arguments and options that several commands share."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

Algo = Annotated[str, Argument(metavar="ALGO", help="file.py, file.py:name or module:name")]
PackageFile = Annotated[Path, Argument(metavar="PKG", help="A package, from `train` or `pack`.")]
Requests = Annotated[Path, Argument(metavar="[FILE]", help="One JSON request a line; - is standard input.")]
Output = Annotated[Path, Option("--output", "-o", metavar="PKG", help="The package to write.")]
Label = Annotated[str | None, Option(help="A readable name for the package. By default, the time.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a hyperparameter: model.depth=4, 'features.*_share=false'."),
]

Brokers = Annotated[str | None, Option(metavar="HOST:PORT", help="RANKSTREAM_BROKERS, or 127.0.0.1:9092.")]
Redis = Annotated[
    str | None,
    Option(metavar="URL", help="RANKSTREAM_REDIS, or redis://127.0.0.1:6379. With none, workers read --packages."),
]
Packages = Annotated[
    str | None,
    Option(
        metavar="DIR|URL",
        help="The package store, such as s3://bucket/path: RANKSTREAM_PACKAGES, or one in your data folder.",
    ),
]
Prefix = Annotated[str | None, Option(help="Of the topics and the Redis keys: RANKSTREAM_PREFIX, or rank.")]
KafkaProperties = Annotated[
    list[str] | None,
    Option("--kafka", metavar="NAME=VALUE", help="A librdkafka property. Also as RANKSTREAM_KAFKA_SASL_PASSWORD etc."),
]
Wait = Annotated[float, Option("--timeout", metavar="SECONDS", min=0, help="How long to wait for the workers.")]


def milliseconds(time: str | None, option: str) -> int | None:
    from rankstream.models.codec import to_milliseconds

    if time is None:
        return None
    if time.isdecimal() and len(time) != len("20261230"):
        return to_milliseconds(int(time), option)
    try:
        moment = datetime.fromisoformat(time)
    except ValueError:
        raise BadParameter("use Unix milliseconds, 2026-12-30 or 2026-12-30T08:00Z", param_hint=option) from None
    return to_milliseconds(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
