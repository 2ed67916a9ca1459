"""An algorithm's source files, in a form that another process or machine can load."""

import hashlib
import os
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import msgspec

from rankstream.models import frozen_code
from rankstream.models.algorithms.algorithm import Algorithm
from rankstream.models.algorithms.loader import load_algorithm, split_reference
from rankstream.offline.backtest.fingerprint import files_read, surroundings


class _Loaded(NamedTuple):
    root: Path
    algorithm: Algorithm
    modules: dict[str, ModuleType]
    files: tuple[tuple[str, bytes], ...] = ()


_loaded: dict[str, _Loaded] = {}
_read: dict[str, set[str]] = {}
_loading = threading.Lock()


class Code(msgspec.Struct, frozen=True):
    """The algorithm's file, and the modules in its folder that were imported. Installed libraries stay behind.

    Two versions may both have a `helpers.py`, and a Dask worker outlives an edit. Each gets its own modules.
    """

    root: str
    place: str
    """A file in `root`, or a module."""
    name: str
    files: tuple[tuple[str, bytes], ...]
    surroundings: str = ""
    """A digest of the other files and the variables that it reads."""

    @staticmethod
    def of(reference: str | os.PathLike[str]) -> "Code":
        place, name, is_file = split_reference(os.fspath(reference))
        root = Path(place).absolute().parent if is_file else Path.cwd()
        with _loading:
            _make_room(root, [one for one in _loaded.values() if one.root != root or not _has(root, one.files)])
            with files_read() as read:
                loaded = _load(root, os.fspath(reference))
            helpers = (module for key, module in loaded.modules.items() if _is_imported(key, module, root))
            files = {str(Path(path).relative_to(root)): text for path, text in frozen_code.capture(helpers).items()}
            if is_file:
                place = Path(place).name
                files[place] = (root / place).read_bytes()
            code = Code(str(root), place, name, tuple(sorted(files.items())))
            _loaded[code.digest] = loaded._replace(files=code.files)
            # A module is run once, so a second call sees it read nothing.
            others = _read.setdefault(code.digest, read - {str(root / name) for name in files})
        return msgspec.structs.replace(code, surroundings=surroundings(root, files.values(), others))

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode((self.place, self.name, self.files))).hexdigest()

    def load(self) -> Algorithm:
        """From the original files if they are here and unchanged, and otherwise from a copy."""
        with _loading:
            known = _loaded.get(self.digest)
            root = (
                known.root if known else Path(self.root if _has(Path(self.root), self.files) else _unpacked(self).name)
            )
            _make_room(root, [other for other in _loaded.values() if other is not known])
            if known is None:
                place = root / self.place if self.place in dict(self.files) else self.place
                loaded = _load(root, f"{place}:{self.name}".removesuffix(":"))
                known = _loaded[self.digest] = loaded._replace(files=self.files)
            sys.modules.update(known.modules)
        return known.algorithm


def _has(root: Path, files: tuple[tuple[str, bytes], ...]) -> bool:
    return all((root / name).is_file() and (root / name).read_bytes() == content for name, content in files)


def _make_room(root: Path, others: list[_Loaded]) -> None:
    for other in others:
        for name, module in other.modules.items():
            if sys.modules.get(name) is module and (root / Path(str(module.__file__)).relative_to(other.root)).exists():
                del sys.modules[name]


def _load(root: Path, reference: str) -> _Loaded:
    before, file = set(sys.modules), Path(split_reference(reference)[0]).name

    def is_own(name: str, module: object) -> bool:
        return name not in before or (name != "__main__" and Path(_file(module)).name == file)

    sys.path[:] = [str(root), *(entry for entry in sys.path if entry != str(root))]
    algorithm = load_algorithm(reference)
    modules = {
        name: module
        for name, module in list(sys.modules.items())
        if _is_imported(name, module, root) or (Path(_file(module)).parent == root and is_own(name, module))
    }
    return _Loaded(root, algorithm, modules)


def _file(module: object) -> str:
    return str(getattr(module, "__dict__", {}).get("__file__"))


def _is_imported(name: str, module: object, root: Path) -> bool:
    """Whether `import name` finds this module from `root`."""
    place = os.path.join(root, *name.split("."))
    return _file(module) in (f"{place}.py", os.path.join(place, "__init__.py"))


@cache
def _unpacked(code: Code) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="rankstream-")
    for name, content in code.files:
        path = Path(folder.name, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return folder
