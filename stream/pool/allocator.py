"""The settings of the C library's allocator in a worker and in its pool processes."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc keep a batch's memory for the next batch, and give larger blocks back to the system at once.

    By default it adapts both limits. A batch's audits then get new pages each time, or else the arrays that a cache
    has outgrown stay resident.
    """
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        library.mallopt(_M_TRIM_THRESHOLD, 16 * 2**20)
