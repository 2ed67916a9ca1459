"""The import of a snapshot's modules from memory, under their own names or apart from all other code."""

import builtins
import importlib.util
import os
import sys
import uuid
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple


class SourceFile(NamedTuple):
    """One module's file, as it was read."""

    path: str
    text: bytes

    @property
    def is_current(self) -> bool:
        """Whether the file on disk is still the same."""
        return os.path.isfile(self.path) and Path(self.path).read_bytes() == self.text


class SnapshotFinder:
    """An import hook that runs a snapshot's modules from memory, under the paths that they had."""

    def __init__(self, sources: Mapping[str, SourceFile]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """The spec of one of its modules."""
        source = self._sources.get(name)
        if source:
            return importlib.util.spec_from_file_location(name, source.path, loader=_Loader(name, source))
        if any(other.startswith(f"{name}.") for other in self._sources):  # It is a folder with no __init__.py.
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, source: SourceFile, own_builtins: dict[str, Any] | None = None) -> None:
        super().__init__(name, source.path)
        self._text, self._builtins = source.text, own_builtins

    def exec_module(self, module: ModuleType) -> None:
        if self._builtins:
            vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)


def file_of(root: str, module: str) -> str | None:
    """The file in a folder that `import module` would find."""
    stem = os.path.join(root, *module.split("."))
    return next(filter(os.path.isfile, (os.path.join(stem, "__init__.py"), f"{stem}.py")), None)


class PrivatePackage:
    """An import hook that makes a snapshot's folder a package of its own, so that two may both have a `common.py`.

    An `import` in one of its modules gets the folder's module, whenever it runs.
    """

    def __init__(self, root: str, sources: Mapping[str, SourceFile]) -> None:
        self._root, self._name = root, f"snapshot_{uuid.uuid4().hex[:8]}"
        self._sources = {name: source for name, source in sources.items() if Path(source.path).is_relative_to(root)}
        self._top_names = {name.partition(".")[0] for name in self._sources}
        self._builtins = vars(builtins) | {"__import__": self._import}
        sys.meta_path.insert(0, self)

    def module(self, name: str) -> ModuleType:
        """One of its modules, imported."""
        return importlib.import_module(f"{self._name}.{name}")

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """The spec of the package, or of a module or a folder in it."""
        package, _, inner = name.partition(".")
        if package != self._name:
            return None
        source, file = self._sources.get(inner), inner and file_of(self._root, inner)
        if file and not source:  # Only a function imports it.
            source = SourceFile(file, Path(file).read_bytes())
        if source:
            loader = _Loader(name, source, self._builtins)
            return importlib.util.spec_from_file_location(name, source.path, loader=loader)
        is_folder = os.path.isdir(os.path.join(self._root, *inner.split(".")))
        has_modules = any(other.startswith(f"{inner}.") for other in self._sources)
        return ModuleSpec(name, None, is_package=True) if is_folder or has_modules or not inner else None

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top_name = name.partition(".")[0]
        if level or not (top_name in self._top_names or file_of(self._root, top_name)):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._name}.{name}", globals, locals, fromlist)
        return module if fromlist else self.module(top_name)
