"""The flags that a class of options gives a command, and the spelling of arguments as flags in messages."""

import dataclasses
import json
import re
import shlex
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from rankstream.options.fields import REQUIRED, Flag, flags_of

_FLAG_NAMES: dict[str, str] = {}
"""The flag of each argument of the Python API."""
_ARGUMENT = re.compile(r"`(\w+)=([^`]*)`")


def with_flags(options: Any, *only: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """A decorator that replaces a command's parameter `arguments` with the flags of a class of options, or some.

    The command gets them as keywords for the function of the Python API.
    """
    flags = {name: flag for name, flag in flags_of(options).items() if name in only or not only}
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    _FLAG_NAMES.update({name: _names(name, flag)[0] for name, flag in flags.items() if not flag.is_positional})

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**given: Any) -> None:
            texts = {name: given.pop(name) for name in flags}
            arguments = {
                name: _value(name, flags[name], text)
                for name, text in texts.items()
                if text is not None or defaults[name] is REQUIRED
            }
            command(arguments=arguments, **given)

        own = [parameter for parameter in signature(command).parameters.values() if parameter.name != "arguments"]
        added = [_parameter(name, flag, defaults[name]) for name, flag in flags.items()]
        parameters = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in (*added, *own)]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def flag_name(argument: str) -> str:
    """The flag for an argument of the Python API."""
    return _FLAG_NAMES.get(argument, "--" + argument.strip("-").replace("_", "-"))


def with_flag_names(message: str) -> str:
    """A message in which each argument of the Python API, such as `force=True`, is spelt as its flag."""
    return _ARGUMENT.sub(lambda found: _as_flag(found[1], found[2]) if found[1] in _FLAG_NAMES else found[0], message)


def _as_flag(argument: str, value: str) -> str:
    flag = _FLAG_NAMES[argument]
    if value in ("", "True"):
        return flag
    try:
        entries = json.loads(value).items()
    except (ValueError, AttributeError):
        return f"{flag} " + re.sub(r'[{}"]', "", value).replace(": ", "=")
    pairs = (f"{key}={setting if isinstance(setting, str) else json.dumps(setting)}" for key, setting in entries)
    return " ".join(f"{flag} {shlex.quote(pair)}" for pair in pairs)


def _names(name: str, flag: Flag) -> tuple[str, ...]:
    return flag.names or ("--" + name.replace("_", "-"),)


def _parameter(name: str, flag: Flag, default: Any) -> Parameter:
    if flag.is_positional:
        spelling = Argument(metavar=flag.metavar, help=flag.help)
    else:
        limits: dict[str, Any] = {"min": flag.least, "max": flag.most}
        spelling = Option(*_names(name, flag), metavar=flag.metavar, help=flag.help, envvar=flag.variable, **limits)
    is_optional_argument = flag.is_positional and (flag.metavar or "").startswith("[")
    if default is REQUIRED and not is_optional_argument:
        return Parameter(name, Parameter.KEYWORD_ONLY, annotation=Annotated[flag.kind, spelling])
    if isinstance(default, str | int | float):
        return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[flag.kind, spelling])
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[flag.kind | None, spelling])


def _value(name: str, flag: Flag, text: Any) -> Any:
    try:
        return flag.parse(text) if flag.parse else text
    except ValueError as error:
        raise BadParameter(str(error), param_hint=_names(name, flag)[0]) from None
