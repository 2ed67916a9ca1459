"""The user's source files as a worker first read them, so that a process that starts later runs the same code."""

import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

_sources: dict[str, bytes] = {}


def read_source(path: Path) -> bytes:
    frozen = _sources.get(str(path))
    return path.read_bytes() if frozen is None else frozen


def capture(modules: Iterable[ModuleType]) -> dict[str, bytes]:
    """By path. Installed libraries are left out."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    files = (Path(file) for module in modules if isinstance(file := getattr(module, "__file__", None), str))
    return {
        str(file): file.read_bytes()
        for file in files
        if file.suffix == ".py" and file.is_file() and not any(map(file.is_relative_to, installed))
    }


def restore(sources: Mapping[str, bytes]) -> None:
    _sources.update(sources)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(_sources[self.path], self.path, "exec", dont_inherit=True)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin in _sources:
            spec.loader = _Loader(name, spec.origin)
        return spec
