"""What an algorithm depends on apart from its source files, so that no cached result outlives a change to that.

Whatever it reads as it loads ends up in the values of its modules. What it reads later, its source names.
"""

import hashlib
import io
import os
import pickle
import re
import sys
import uuid
from collections.abc import Collection
from pathlib import Path
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import msgspec

from rankstream.features.compiler.planner import check_graph
from rankstream.models.text.built_ins import ModelBlob
from rankstream.ranking.algorithms.loader import Code, Reference

_QUOTED = re.compile(r""""([^"\n]{1,200})"|'([^'\n]{1,200})'""")
_loaded_values: dict[str, bytes] = {}
"""The checksum of each snapshot's values as they were first, by its digest. Caches change them later."""


def code_with_surroundings(reference: Reference) -> Code:
    """A snapshot of an algorithm, with a hash of what it depends on apart from its source files."""
    code = Code.of(reference)
    algorithm = code.load()
    if code.digest not in _loaded_values:
        _loaded_values[code.digest] = _values_checksum(code)
    digest = hashlib.sha256(_loaded_values[code.digest])

    text = b"\n".join(source.text for source in code.sources.values()).decode(errors="replace")
    quoted = {"".join(pair) for pair in _QUOTED.findall(text)}
    digest.update(repr([(name, os.environ[name]) for name in sorted(quoted & os.environ.keys())]).encode())
    files = {os.path.abspath(os.path.join(folder, name)) for name in quoted for folder in (code.root, ".")}
    for op in check_graph(algorithm.graph).blob_ops:
        if isinstance(op, ModelBlob):
            files.update(map(str, Path(op.source).rglob("*")))
    for path in sorted(filter(os.path.isfile, files)):
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return msgspec.structs.replace(code, surroundings=digest.hexdigest())


def _values_checksum(code: Code) -> bytes:
    """A checksum of the modules' values. If one of them cannot be written down, no other checksum is the same."""
    content = io.BytesIO()
    values = [_own_values(sys.modules[name]) for name in sorted(code.sources) if name in sys.modules]
    try:
        _ValueWriter(content, code.sources.keys()).dump(values)
    except Exception:  # An object's own `__reduce__` may raise anything.
        return uuid.uuid4().bytes
    return hashlib.sha256(content.getbuffer()).digest()


def _own_values(holder: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(holder).items() if not name.startswith("__")}


class _ValueWriter(pickle.Pickler):
    """A writer of values that is only for their checksum: nothing ever reads its result. Code goes by its name."""

    def __init__(self, file: io.BytesIO, own_modules: Collection[str]) -> None:
        super().__init__(file)
        self._own_modules = own_modules

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return str, ("module",)
        if isinstance(value, MappingProxyType):
            return dict, (dict(value),)
        is_code = callable(value) and hasattr(value, "__qualname__")
        if not is_code or value in (str, dict, list):
            return NotImplemented
        if getattr(value, "__module__", None) not in self._own_modules:
            return str, (value.__qualname__,)
        return list, (), None, iter([value.__qualname__, _state_of(value)])


def _state_of(code: Any) -> Any:
    """The values that a user's function or class holds."""
    if isinstance(code, FunctionType):
        return code.__defaults__, code.__kwdefaults__, [cell.cell_contents for cell in code.__closure__ or ()]
    plain = {name: value for name, value in _own_values(code).items() if not hasattr(type(value), "__get__")}
    return plain, getattr(code, "__struct_defaults__", ())
