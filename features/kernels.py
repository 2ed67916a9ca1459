"""Kernels: functions over arrays that Numba compiles to machine code, and the cache that keeps that code.

A kernel is ordinary Python with annotations from this module, and lives beside the code that calls it. Numba is
imported only when one is first needed. Nothing checks a kernel's indexes, unless `NUMBA_BOUNDSCHECK=1` is set as it is
in the tests, so its caller must check them.
"""

import functools
import inspect
import os
import stat
import tempfile
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Array = NDArray[Any]

Out = Annotated[T, "out"]
"""An array that the kernel writes to. Every array of a kernel is contiguous, in C order."""
Flags = Annotated[Array, np.bool_, 1]
FlagMatrix = Annotated[Array, np.bool_, 2]
Bytes = Annotated[Array, np.uint8, 1]
ByteMatrix = Annotated[Array, np.uint8, 2]
Integers = Annotated[Array, np.int64, 1]
IntegerMatrix = Annotated[Array, np.int64, 2]
Hashes = Annotated[Array, np.uint64, 1]
Singles = Annotated[Array, np.float32, 1]
SingleMatrix = Annotated[Array, np.float32, 2]
Doubles = Annotated[Array, np.float64, 1]
DoubleMatrix = Annotated[Array, np.float64, 2]

_lock = threading.RLock()
_uncompiled: dict[Callable[..., Any], Any] = {}
_subroutines: dict[Callable[..., Any], dict[str, Any]] = {}
_intrinsics: list[Callable[..., Any]] = []
_registered: set[Callable[..., Any]] = set()


def kernel(function: F) -> F:
    """A decorator that compiles a function at its first call, or else in `load_kernels`."""

    def first_call(*arguments: Any) -> Any:
        _compile(function)
        return entry(*arguments)

    entry = _uncompiled[function] = functools.update_wrapper(functools.partial(first_call), function)
    return cast(F, entry)


def subroutine(function: F) -> F:
    """A decorator for a function that kernels call. It makes no array, so it need not count references to any."""
    _subroutines[function] = {"_nrt": False, "forceinline": True}
    return function


def allocating_subroutine(function: F) -> F:
    """A decorator for a subroutine that makes arrays of its own."""
    _subroutines[function] = {}
    return function


def summing_subroutine(function: F) -> F:
    """A decorator for a subroutine that may add its floats in any order, so that it can use vector instructions."""
    _subroutines[subroutine(function)]["fastmath"] = {"reassoc", "contract"}
    return function


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's decorator of that name, put off until Numba is imported. Only its own module can call the function."""
    _intrinsics.append(function)
    return function


def load_kernels() -> None:
    """Compile every kernel that has been imported, or load it from the cache, so that no request waits for one."""
    import filelock

    for function in list(_uncompiled):
        with suppress(filelock.Timeout):  # Processes that start together share the work.
            _compile(function, wait_s=0)
    for function in list(_uncompiled):
        _compile(function)


def _compile(function: Callable[..., Any], wait_s: float = -1) -> None:
    import filelock
    import numba.extending

    with _lock:
        if function not in _uncompiled:
            return
        while _intrinsics:
            lowered = _intrinsics.pop()
            lowered.__globals__[lowered.__name__] = numba.extending.intrinsic(lowered)
        for added in _subroutines.keys() - _registered:
            numba.extending.register_jitable(error_model="numpy", **_subroutines[added])(added)
            _registered.add(added)
        types = tuple(
            _numba_type(parameter.annotation)
            for parameter in inspect.signature(function, eval_str=True).parameters.values()
        )
        folder, users_folder = _cache_folder(bool(numba.config.BOUNDSCHECK)), numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder / _imported_source(function))
        try:
            # Of the processes that start together, one compiles and the others load its result.
            with filelock.FileLock(folder / f"{function.__name__}.lock", wait_s):
                compiled = numba.njit(cache=True, error_model="numpy", no_cfunc_wrapper=True)(function)
                with suppress(OSError):  # On a full disk it is compiled, and only not saved.
                    compiled.compile(types)
                compiled.disable_compile()
        finally:
            numba.config.CACHE_DIR = users_folder
        # From now on the `partial`, which is written in C, calls the machine code directly.
        entry = _uncompiled.pop(function)
        entry.__setstate__((compiled, (), {}, vars(entry)))


def _imported_source(function: Callable[..., Any]) -> str:
    """A checksum of the files whose subroutines a kernel's file imports. Numba watches only the kernel's own."""
    known = filter(_subroutines.__contains__, filter(inspect.isfunction, function.__globals__.values()))
    files = sorted({inspect.getfile(other) for other in known if other.__module__ != function.__module__})
    return f"{zlib.crc32(b''.join(Path(file).read_bytes() for file in files)):08x}"


def _numba_type(annotation: Any) -> Any:
    import numba

    if not get_args(annotation):
        return numba.typeof(annotation())
    _, dtype, dimensions, *is_out = get_args(annotation)
    return numba.types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C", readonly=not is_out)


@functools.cache
def _cache_folder(checks_bounds: bool) -> Path:
    """The first place that can be written to. The cache holds code, so a folder in a shared place must be private."""
    import platformdirs

    name = "checked-kernels" if checks_bounds else "kernels"
    with suppress(OSError):
        folder = Path(os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_path("rankstream"), name)
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"rankstream-{os.getuid()}-{name}")
        folder.mkdir(0o700, exist_ok=True)
        if ((status := folder.lstat()).st_uid, status.st_mode) == (os.getuid(), stat.S_IFDIR | 0o700):
            return folder
    return Path(tempfile.mkdtemp(prefix="rankstream-"))
