"""An algorithm's source files, in a form that another process or machine can load."""

import hashlib
import os
import sys
import tempfile
from functools import cache
from pathlib import Path

import msgspec

from rankstream.models import frozen_code
from rankstream.models.algorithm import Algorithm
from rankstream.models.loading import load_algorithm, split_reference


class Code(msgspec.Struct, frozen=True):
    """The algorithm's file, and the modules in its folder that were imported. Installed libraries stay behind."""

    root: str
    place: str
    """A file in `root`, or a module."""
    name: str
    files: tuple[tuple[str, bytes], ...]

    @staticmethod
    def of(reference: str | os.PathLike[str]) -> "Code":
        load_algorithm(reference)
        place, name, is_file = split_reference(os.fspath(reference))
        root = Path(place).absolute().parent if is_file else Path.cwd()
        modules = (module for key, module in list(sys.modules.items()) if _is_imported(key, module, root))
        files = {Path(path): content for path, content in frozen_code.capture(modules).items()}
        if is_file:
            place = Path(place).name
            files[root / place] = (root / place).read_bytes()
        return Code(str(root), place, name, tuple(sorted((str(p.relative_to(root)), c) for p, c in files.items())))

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode((self.place, self.name, self.files))).hexdigest()

    @property
    def reference(self) -> str:
        """For `load_algorithm`: the original files if they are here and unchanged, and otherwise a copy."""
        root = Path(self.root)
        if not all((root / path).is_file() and (root / path).read_bytes() == content for path, content in self.files):
            root = Path(_unpacked(self).name)
        if self.place in dict(self.files):
            return f"{root / self.place}:{self.name}".removesuffix(":")
        if str(root) not in sys.path:
            sys.path.append(str(root))
        return f"{self.place}:{self.name}".removesuffix(":")

    def load(self) -> Algorithm:
        return load_algorithm(self.reference)


def _is_imported(name: str, module: object, root: Path) -> bool:
    """Whether `import name` finds this module from `root`."""
    file = getattr(module, "__dict__", {}).get("__file__")
    place = root.joinpath(*name.split("."))
    return file in (f"{place}.py", str(place / "__init__.py"))


@cache
def _unpacked(code: Code) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="rankstream-")
    for name, content in code.files:
        path = Path(folder.name, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return folder
