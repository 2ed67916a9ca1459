"""The command line's spellings of lists and mappings."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any


def comma_separated(entries: Iterable[str] | None) -> list[str]:
    """The names of an option that may be repeated, and may list several with commas."""
    return [name.strip() for entry in entries or () for name in entry.split(",") if name.strip()]


def named_files(entries: list[str] | None) -> dict[str, Path]:
    """The files by name, from `NAME=FILE` or from a file that is named as its member."""
    pairs = (entry.partition("=") for entry in entries or ())
    return {name if file else Path(name).name.partition(".")[0]: Path(file or name) for name, _, file in pairs}


def names(text: str) -> list[str]:
    """The names in `A,B,...`."""
    return comma_separated([text])


def assignments(entries: Iterable[str] | None) -> dict[str, Any]:
    """The hyperparameters that some `KEY=VALUE` pairs set."""
    from rankstream.ranking.algorithms.hyperparameters import parse_assignments

    return parse_assignments(entries or ())


def named_assignments(entries: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The hyperparameters of each `'KEY=VALUE ...'`, under its own text."""
    return {text: assignments(text.split() if text.count("=") > 1 else [text]) for text in entries}


def allowed_drops(entries: Iterable[str]) -> dict[str, float]:
    """The drop that each `EVENT[=DROP]` allows."""
    advice = "use EVENT, or EVENT=DROP with a drop of 0 or more, such as order=0.01"
    parts = [entry.partition("=") for entry in comma_separated(entries)]
    try:
        drops = {event: float(drop or 0) for event, _, drop in parts}
    except ValueError:
        raise ValueError(advice) from None
    if not all(drop >= 0 for drop in drops.values()):
        raise ValueError(advice)
    return drops


def files_by_name(entries: Iterable[str]) -> dict[str, list[str]]:
    """The files that some `NAME=FILE` pairs give for each name."""
    files: dict[str, list[str]] = {}
    for name, _, file in (entry.partition("=") for entry in entries):
        if not file:
            raise ValueError("use NAME=FILE")
        files.setdefault(name, []).append(file)
    return files


def file_by_name(entries: Iterable[str]) -> dict[str, str]:
    """The same, where a name has one file."""
    return {name: files[-1] for name, files in files_by_name(entries).items()}


def numbers_by_event(entries: Iterable[str]) -> dict[str, float]:
    """The number of each `EVENT=NUMBER`."""
    try:
        return {event.strip(): float(number) for event, _, number in (entry.rpartition("=") for entry in entries)}
    except ValueError:
        raise ValueError("use EVENT=NUMBER, such as Exact=3") from None
