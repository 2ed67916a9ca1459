"""What an algorithm reads apart from its source files, so that no cached result outlives a change to that."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from rankstream.features.compiler.planner import check_graph
from rankstream.models.text.built_ins import ModelBlob
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.loader import Code

Reference = str | os.PathLike[str] | Algorithm

_watching: list[set[str]] = []
_read: dict[str, set[str]] = {}


@cache
def _watch_opens() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if _watching and event == "open" and not isinstance(arguments[0], int):
            _watching[-1].add(os.path.abspath(os.fsdecode(arguments[0])))

    sys.addaudithook(note)  # Python cannot remove one.


@contextmanager
def _files_read() -> Iterator[set[str]]:
    """Gives a set that afterwards has the files that were opened or imported meanwhile, apart from installed ones."""
    _watch_opens()
    opened, found, before = set[str](), set[str](), set(sys.modules)
    _watching.append(opened)
    try:
        yield found
    finally:
        _watching.pop()
    imported = (getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in sys.modules.keys() - before)
    ignored = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[2]), "/proc/", "/sys/")
    paths = {*filter(None, imported), *(path for path in opened if "__pycache__" not in path)}
    found.update(path for path in paths if not path.startswith(ignored) and os.path.isfile(path))


def _digest(root: Path, sources: Iterable[bytes], files: Iterable[str]) -> str:
    """A digest of these files, and of the variables and files that the sources name in quotes."""
    text = b"\n".join(sources).decode(errors="replace")
    quoted = {"".join(pair) for pair in re.findall(r'"([^"\n]{1,200})"|\'([^\'\n]{1,200})\'', text)}
    digest = hashlib.sha256(repr([(name, os.environ[name]) for name in sorted(quoted & os.environ.keys())]).encode())
    named = (os.path.abspath(os.path.join(folder, name)) for name in quoted for folder in (root, "."))
    for path in sorted(filter(os.path.isfile, {*files, *named})):
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def code_with_surroundings(reference: Reference) -> Code:
    """A snapshot of an algorithm, with a hash of what it reads apart from its source files."""
    with _files_read() as read:
        code = Code.of(reference)
    # A module is run once, so a second call sees it read nothing.
    others = _read.setdefault(code.digest, read - {source.path for source in code.sources.values()})
    models = (Path(op.source) for op in check_graph(code.load().graph).blob_ops if isinstance(op, ModelBlob))
    others = others | {str(file) for folder in models for file in folder.rglob("*")}
    texts = [source.text for source in code.sources.values()]
    return msgspec.structs.replace(code, surroundings=_digest(Path(code.root), texts, others))
