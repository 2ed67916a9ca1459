"""Imports the algorithm that a command line names. No message or package ever chooses the code."""

import hashlib
import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from rankstream.features.errors import RankstreamError, suggest
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.frozen_code import read_source

_folders: list[Path] = []
"""Where algorithm files were loaded from."""


def load_algorithm(reference: str | os.PathLike[str]) -> Algorithm:
    """`file.py`, `file.py:name` or `module:name`. The name may be left out where there is only one."""
    reference = os.fspath(reference)
    if reference.endswith(".zip"):
        raise RankstreamError(f"{reference} is a package, where the algorithm (file.py) is expected")
    place, name, is_file = split_reference(reference)
    try:
        module = _import_file(Path(place)) if is_file else _import(place)
    except RankstreamError:
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        where = f"{os.path.basename(frames[0].filename)}:{frames[0].lineno}: " if frames else ""
        raise RankstreamError(f"cannot load {place}: {where}{type(error).__name__}: {error}") from error
    found = {key: value for key, value in vars(module).items() if isinstance(value, Algorithm)}
    if name and name not in found:
        raise RankstreamError(f"{place} has no Algorithm named {name!r}; {suggest(name, found)}")
    if not found:
        raise RankstreamError(f"{place} defines no Algorithm")
    used = {other for algorithm in found.values() for other in algorithm.uses}
    found = {key: algorithm for key, algorithm in found.items() if name or algorithm not in used}
    if not name and len(set(found.values())) > 1:
        raise RankstreamError(f"{place} defines several algorithms; add :NAME, one of {', '.join(found)}")
    algorithm = found[name] if name else next(iter(found.values()))
    algorithm.hyperparameters()
    return algorithm


def split_reference(reference: str) -> tuple[str, str, bool]:
    """The file or module, the name (which may be empty), and whether it is a file."""
    place, colon, name = reference.rpartition(":")
    if not (colon and name.isidentifier()):
        place, name = reference, ""
    return place, name, place.endswith(".py") or os.sep in place


def _import(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    folder = path.absolute().parent
    try:
        source = read_source(folder / path.name)
    except (FileNotFoundError, IsADirectoryError):
        raise RankstreamError(f"{path} is not a file; an algorithm is file.py, file.py:name or module:name") from None
    _check_neighbours(folder)
    if folder not in _folders:
        _folders.append(folder)
        sys.path.insert(0, str(folder))
    # Many algorithms are called algorithm.py, so the module is named for its path and content.
    name = f"{path.stem}_{hashlib.sha256(bytes(folder) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(folder / path.name)
        try:
            exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _check_neighbours(folder: Path) -> None:
    """Python has one module of a name, so this folder's `features.py` would lose to another's."""
    for other in _folders:
        for entry in folder.iterdir() if other != folder else ():
            file = getattr(sys.modules.get(entry.name.removesuffix(".py")), "__file__", None)
            if file and Path(file).is_relative_to(other / entry.name):
                raise RankstreamError(
                    f"{entry} has the same module name as {other / entry.name}; "
                    "rename one, or make the folders packages and use module:name"
                )
