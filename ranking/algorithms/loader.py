"""The loader of a user's code. Only a command line or a caller names it: no message or package ever does."""

import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
import threading
import traceback
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import msgspec

from rankstream.features.errors import RankstreamError, suggest
from rankstream.ranking.algorithms.algorithm import Algorithm
from rankstream.ranking.algorithms.snapshot_imports import PrivatePackage, SnapshotFinder, SourceFile, file_of

_lock = threading.RLock()
_loaded: list[tuple["Code", dict[str, ModuleType]]] = []

_loaded_apart: dict[tuple[str, str, str], ModuleType] = {}

Reference = str | os.PathLike[str] | Algorithm
"""An algorithm, or `file.py`, `file.py:name` or `module:name`."""


class Code(msgspec.Struct, frozen=True):
    """A snapshot of an algorithm's source files, which loads the same in any process, whatever is edited later.

    It holds the algorithm's file and the modules that this imports, apart from installed libraries. Two snapshots may
    both have a `helpers.py`, and each gets its own.
    """

    root: str
    """The folder that its imports start from."""
    place: str
    """The file or the module, as it was named."""
    name: str
    """The algorithm's variable, or empty for the only one."""
    module: str
    sources: dict[str, SourceFile]
    """The files, by the names of their modules."""
    surroundings: str = ""
    """A hash of the other files and the variables that it reads, where a cache needs one."""
    is_apart: bool = False
    """Whether it gets modules that no other snapshot's can replace."""

    is_portable: ClassVar[bool] = True
    """Whether another process can load it."""

    @staticmethod
    def of(reference: Reference) -> "Code":
        """A snapshot of `file.py`, `file.py:name` or `module:name`, which is imported to find its files."""
        if isinstance(reference, Algorithm):
            return _InMemory("", str(reference), "", uuid.uuid4().hex, {}, algorithm=reference)
        reference = os.fspath(reference)
        if reference.endswith(".zip"):
            raise RankstreamError(f"{reference} is a package, where the algorithm (file.py) is expected")
        place, colon, name = reference.rpartition(":")
        if not (colon and name.isidentifier()):
            place, name = reference, ""
        code = Code(os.getcwd(), place, name, place, {})
        if place.endswith(".py") or os.sep in place:
            path = Path(place).absolute()
            if not path.is_file():
                raise RankstreamError(f"{place} is not a file; an algorithm is file.py, file.py:name or module:name")
            # Many algorithms are called algorithm.py, so the module is named for its path and content.
            source = SourceFile(str(path), path.read_bytes())
            module = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path) + source.text).hexdigest()[:12]}"
            code = Code(str(path.parent), place, name, module, {module: source})
        with _lock:
            return code._completed()

    @property
    def digest(self) -> str:
        """A hash of the sources' text, which does not depend on where they are."""
        texts = sorted(source.text for source in self.sources.values())
        return hashlib.sha256(msgspec.msgpack.encode((Path(self.place).name, self.name, texts))).hexdigest()

    def load(self) -> Algorithm:
        """The algorithm, after its graph has been checked."""
        with _lock:
            module = self._private_module() if self.is_apart else self._shared_module()
        algorithm = self._find(module)
        algorithm.hyperparameters()
        return algorithm

    def _shared_module(self) -> ModuleType:
        modules = next((modules for code, modules in _loaded if code._is_like(self)), None)
        if modules is None:
            _unload(code for code, _ in _loaded if code.conflict_with(self))
            modules = self._import()
        sys.modules.update(modules)
        return modules[self.module]

    def _private_module(self) -> ModuleType:
        key = (self.root, self.module, self.digest)
        if key not in _loaded_apart:
            _loaded_apart[key] = self._run(PrivatePackage(self.root, self.sources).module)
        return _loaded_apart[key]

    def may_clash_with(self, other: "Code") -> bool:
        """Whether the two could get each other's modules, as they load or from an `import` in a function."""
        if self.module == self.place or not self.sources or self.root == other.root:
            return False
        names = {file.stem for file in Path(self.root).glob("*.py")} - {Path(self.place).stem}
        return bool(self.conflict_with(other)) or any(map(other._file_of, names))

    def conflict_with(self, other: "Code") -> str | None:
        """The name of a module that the two have different files for, if there is one."""
        return next((name for name, source in self.sources.items() if other.sources.get(name, source) != source), None)

    def _is_like(self, other: "Code") -> bool:
        return (self.module, self.sources) == (other.module, other.sources)

    def _completed(self) -> "Code":
        """The snapshot with the modules that it imports."""
        edited = [code for code, _ in _loaded if not all(source.is_current for source in code.sources.values())]
        for code, _ in _loaded:
            if (code.root, code.module) == (self.root, self.module) and code not in edited:
                return msgspec.structs.replace(self, sources=code.sources)
        others = (code for code, _ in _loaded if code.root != self.root)
        _unload([*edited, *(code for code in others if any(map(self._file_of, code.sources)))])
        _loaded[:] = [entry for entry in _loaded if entry[0] not in edited]
        before = set(sys.modules)
        try:
            self._import()
        except BaseException:
            for name in filter(self._file_of, sys.modules.keys() - before):  # Or another folder's code would get them.
                del sys.modules[name]
            raise
        installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
        for name, module in list(sys.modules.items()):
            file = str(getattr(module, "__dict__", {}).get("__file__"))
            is_users = file.endswith(".py") and not file.startswith(installed) and name.split(".")[0] != "rankstream"
            if is_users and (file == self._file_of(name) if name in before else os.path.isfile(file)):
                self.sources.setdefault(name, SourceFile(file, Path(file).read_bytes()))
                _loaded[-1][1][name] = module
        return self

    def _file_of(self, module: str) -> str | None:
        return file_of(self.root, module)

    def _import(self) -> dict[str, ModuleType]:
        # A file's neighbours come before installed modules, and the working folder after them.
        others = [entry for entry in sys.path if entry != self.root]
        if self.module != self.place or others == sys.path:
            sys.path[:] = [*others, self.root] if self.module == self.place else [self.root, *others]
        self._run(importlib.import_module)
        modules = {name: sys.modules[name] for name in (self.module, *self.sources) if name in sys.modules}
        _loaded.append((self, modules))
        return modules

    def _run(self, import_module: Callable[[str], ModuleType]) -> ModuleType:
        finder = SnapshotFinder(self.sources)
        sys.meta_path.insert(0, finder)
        try:
            return import_module(self.module)
        except RankstreamError:
            raise
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
            where = f"{os.path.basename(frames[0].filename)}:{frames[0].lineno}: " if frames else ""
            raise RankstreamError(f"cannot load {self.place}: {where}{type(error).__name__}: {error}") from error
        finally:
            sys.meta_path.remove(finder)

    def _find(self, module: ModuleType) -> Algorithm:
        found = {name: value for name, value in vars(module).items() if isinstance(value, Algorithm)}
        if self.name:
            if self.name not in found:
                raise RankstreamError(f"{self.place} has no Algorithm named {self.name!r}; {suggest(self.name, found)}")
            return found[self.name]
        used = {other for algorithm in found.values() for other in algorithm.uses}
        found = {name: algorithm for name, algorithm in found.items() if algorithm not in used}
        if not found:
            raise RankstreamError(f"{self.place} defines no Algorithm")
        if len(set(found.values())) > 1:
            raise RankstreamError(f"{self.place} defines several algorithms; add :NAME, one of {', '.join(found)}")
        return next(iter(found.values()))


class _InMemory(Code, frozen=True):
    """An algorithm that has no file, such as one from a notebook's cell. Only this process can run it."""

    algorithm: Any = None
    is_portable: ClassVar[bool] = False

    @property
    def digest(self) -> str:
        return self.module

    def load(self) -> Algorithm:
        self.algorithm.hyperparameters()
        return self.algorithm  # type: ignore[no-any-return]


def load_algorithm(reference: Reference) -> Algorithm:
    """The algorithm in `file.py`, `file.py:name` or `module:name`. The name may be left out where there is one."""
    return Code.of(reference).load()


def load_together(codes: Sequence[Code]) -> list[Algorithm]:
    """The algorithms of a process that runs them side by side, each with its own modules."""
    return [code.load() for code in kept_apart(codes)]


def kept_apart(codes: Sequence[Code]) -> list[Code]:
    """The snapshots, such that none gets the modules of another."""
    return [msgspec.structs.replace(code, is_apart=any(map(code.may_clash_with, codes))) for code in codes]


def _unload(codes: Iterable[Code]) -> None:
    for name in {name for code in codes for name in code.sources}:
        sys.modules.pop(name, None)
