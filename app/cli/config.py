"""The defaults that a command's options get from its table in the TOML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from typer import Context

_CLUSTER = ("brokers", "redis", "packages", "prefix", "schema-registry", "token-provider", "create-topics")


def read_defaults(context: Context, path: Path | None) -> Path | None:
    """Check the table of every command in the file, and give this command's options their defaults."""
    if path:
        from rankstream.stream.config_file import read_config

        defaults = _checked(path, "", read_config(path).commands, context.find_root().command)
        for name in context.command_path.removeprefix(context.find_root().command_path).split():
            defaults = defaults.get(name, {})
        context.default_map = defaults
    return path


def _checked(path: Path, place: str, table: Mapping[str, Any], command: Any) -> dict[str, Any]:
    """A table's values by the names of their parameters. The table of a group of commands holds one for each."""
    from rankstream.features.errors import RankstreamError, suggest
    from rankstream.stream.config_file import as_flag_value

    commands = {name: inner for name, inner in getattr(command, "commands", {}).items() if _reads_config(inner)}
    flags = ((flag[2:], option) for option in command.params for flag in option.opts if flag.startswith("--"))
    options = {name: option for name, option in flags if name not in (*_CLUSTER, "kafka", "topic", "config")}
    defaults: dict[str, Any] = {}
    for name, value in table.items():
        if name in commands and isinstance(value, dict):
            defaults[name] = _checked(path, f"{place}{name}.", value, commands[name])
        elif name in options and not commands and not isinstance(value, dict):
            values = list(map(as_flag_value, value if isinstance(value, list) else [value]))
            if len(values) != 1 and not options[name].multiple:
                raise RankstreamError(f"{path}: {place}{name} takes one value, and not a list")
            defaults[options[name].name] = list(map(str, values)) if options[name].multiple else str(values[0])
        else:
            known = [*commands, "kafka", "registry", "topics"] if not place else commands or options
            advice = "put it before the first table" if name in _CLUSTER else suggest(name, known)
            raise RankstreamError(f"{path} has the unknown key {place + name!r}; {advice}")
    return defaults


def _reads_config(command: Any) -> bool:
    inner = getattr(command, "commands", {}).values()
    return any(option.name == "config" for option in command.params) or any(map(_reads_config, inner))
