"""The TOML file that holds options. A flag comes before a variable, and a variable before this file."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from rankstream.features.errors import RankstreamError, suggest

CONFIG_VARIABLE = "RANKSTREAM_CONFIG"
_PROPERTY_TABLES = ("kafka", "registry", "topics")


class ConfigFile(msgspec.Struct, frozen=True, rename="kebab"):
    """The settings of a cluster, and the options of each command in a table of that command's name."""

    brokers: str | None = None
    redis: str | None = None
    packages: str | None = None
    prefix: str | None = None
    schema_registry: str | None = None
    token_provider: str | None = None
    create_topics: bool | None = None
    kafka: dict[str, str] = {}
    registry: dict[str, str] = {}
    topics: dict[str, str] = {}
    commands: dict[str, dict[str, Any]] = {}


def read_config(path: str | os.PathLike[str] | None) -> ConfigFile:
    """The file at this path, or else the one that `RANKSTREAM_CONFIG` names, or else an empty one."""
    path = path or os.environ.get(CONFIG_VARIABLE)
    if not path:
        return ConfigFile()
    known = [name for name in ConfigFile.__struct_encode_fields__ if name != "commands"]
    try:
        given = tomllib.loads(Path(path).read_text("utf-8-sig"))
        commands = {name: given.pop(name) for name in list(given) if name not in known}
        for name in (name for name, table in commands.items() if not isinstance(table, dict)):
            raise RankstreamError(f"{path} has the unknown key {name!r}; {suggest(name, known)}")
        flat = {name: dict(_flat(given[name])) for name in _PROPERTY_TABLES if isinstance(given.get(name), dict)}
        return msgspec.convert(given | flat | {"commands": commands}, ConfigFile)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise RankstreamError(f"cannot read {path}: {error}") from None


def as_flag_value(value: Any) -> Any:
    """A TOML number or boolean as the text that a flag would be given. Anything else stays as it is."""
    if isinstance(value, float) and value.is_integer():  # Helm writes every number as a float.
        return str(int(value))
    return str(value).lower() if isinstance(value, int | float) else value


def _flat(table: Mapping[str, Any], start: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `sasl.username = ...` as a nested table, where a dotted name is meant."""
    for name, value in table.items():
        yield from (
            _flat(value, f"{start}{name}.") if isinstance(value, dict) else [(start + name, as_flag_value(value))]
        )
